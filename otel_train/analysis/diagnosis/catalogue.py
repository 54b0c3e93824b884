"""Draws a run's findings: from its checks, and from each role's ledger."""

from dataclasses import replace
from functools import partial

from otel_train import names
from otel_train.analysis.diagnosis import attributes, changes, excess, hotspots, levels, outside, stalls
from otel_train.analysis.diagnosis.books import Books
from otel_train.analysis.diagnosis.checks import all as checks
from otel_train.analysis.diagnosis.explainers import (
    contention,
    host_bound,
    idle,
    long_tail,
    more_work,
    padding,
    recompiles,
    settings,
    slow_modules,
    stages,
)
from otel_train.analysis.diagnosis.finding import FAULTS, MAX_STEPS, STOPS, Finding
from otel_train.analysis.model.ledger import Ledger, ledgers_of
from otel_train.analysis.model.run import RecordedRun
from otel_train.phases import phase_named

_FIRST = (*FAULTS, "nan", "leak", "memory")
# Each claims what it finds, so one that says more of a cause comes before one that says less.
_IN_ORDER = (
    contention.find,
    recompiles.find,
    more_work.of_steps,
    excess.find,
    stages.find,
    slow_modules.on_slow_paths,
    settings.find,
    changes.lone_and_lasting,
    levels.with_own_kinds,
    slow_modules.find,
    hotspots.find,
    host_bound.find,
    long_tail.find,
    padding.find,
    levels.slow_phases,
    changes.recurring,
)


def findings(run: RecordedRun, ledgers: list[Ledger] | None = None) -> list[Finding]:
    """Return the findings, most serious first. A rank's fault comes before what it causes, which is often larger."""
    found, of_roles = checks.find(run), []
    for ledger in ledgers_of(run) if ledgers is None else ledgers:
        books = Books(run, ledger)
        of_roles += [attributes.mentioned(ledger.run, finding) for find in _IN_ORDER for finding in find(books)]
    found += _once_each(of_roles) if len(run.views) > 1 else stalls.added_to(of_roles, run)
    found += [*idle.find(run), *outside.find(run)]
    # Steps that teach nothing are not worth speeding up.
    first = (*_FIRST, "truncation") if any(finding.kind == "no_signal" for finding in found) else _FIRST
    return sorted((_placed(run, finding) for finding in found), key=partial(_seriousness, first))


def _once_each(found: list[Finding]) -> list[Finding]:
    """Drop a caller's finding where a role that it calls has the same one. One that names a function stands."""
    kept: dict[object, Finding] = {}
    for finding in sorted(found, key=lambda finding: (finding.code is None, finding.role == names.DRIVER)):
        if finding.kind in ("slow_step", "slowdown", "drift"):
            key: object = finding.kind, finding.step
        elif finding.rank is None and finding.phase is not None and not phase_named(finding.phase).is_catch_all:
            key = finding.phase, finding.target
        else:
            key = id(finding)
        first = kept.setdefault(key, finding)
        if first.role == finding.role and first is not finding and "long_tail" not in (first.kind, finding.kind):
            kept[id(finding)] = finding
    return list(kept.values())


def _placed(run: RecordedRun, finding: Finding) -> Finding:
    """Return the finding with its launch, its steps, and its role in front of its summary."""
    role = f"Role `{finding.role}`: " if finding.role and finding.kind not in ("idle", *STOPS) else ""
    steps = finding.steps[:MAX_STEPS] or ([] if finding.step is None else [finding.step])
    return replace(finding, summary=role + finding.summary, launch=finding.launch or run.launch.id or None, steps=steps)


def _seriousness(first: tuple[str, ...], finding: Finding) -> tuple[int, float]:
    return first.index(finding.kind) if finding.kind in first else len(first), -(finding.seconds or 0)
