"""Extends the ledger of the measured steps to the whole job, so that it adds up to the job's wall clock."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from otel_train import names
from otel_train.analysis.model.job import REDONE, USEFUL, Job
from otel_train.analysis.model.ledger import LEVEL, OUTSIDE, Ledger
from otel_train.analysis.model.remote_calls import IDLE
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.analysis.model.step_table import NO_PHASE
from otel_train.phases import NON_TRAINING, phase_named
from otel_train.record.breakdown import Part
from otel_train.record.history import PROFILED, SECONDS, SET_APART, START, STEP

WARM_UP = "warm_up"
_PHASE_OF = {phase_named(name).activity: name for name in NON_TRAINING}


@dataclass(frozen=True)
class Line:
    """An entry's seconds over the whole job. Its fields are keys of `report --json`."""

    pattern: str
    rank: int | None
    phase: str | None
    target: str | None
    seconds: float


class _Key(NamedTuple):
    pattern: str
    part: Part
    rank: int | None = None


_Lines = Iterator[tuple[_Key, float]]


def whole_job(job: Job, ledgers: Sequence[Ledger]) -> list[Line]:
    """Return the lines, largest first. The first of the ledgers is of the role that leads the steps."""
    sums: defaultdict[_Key, float] = defaultdict(float)
    for account, seconds in job.between_steps.items():
        sums[_outside(account)] += seconds
    for index in range(len(job.attempts)):
        for key, seconds in _of_attempt(job, index, ledgers):
            sums[key] += seconds
    lines = [
        Line(key.pattern, key.rank, key.part.phase or None, key.part.target, s) for key, s in sums.items() if s > 0
    ]
    return sorted(lines, key=lambda line: -line.seconds)


def _of_attempt(job: Job, index: int, ledgers: Sequence[Ledger]) -> _Lines:
    """Yield the time of one attempt's steps. It goes by the lead rank's clock, so a ledger's lines are scaled to it."""
    attempt, accounts = job.attempts[index], dict(job.accounts_of_steps(index))
    is_measured = np.isin(attempt[START], ledgers[0].table.covered if ledgers else [])
    is_measured &= accounts[REDONE] <= 0  # That is so whichever of the job's launches is measured.
    useful = accounts.pop(USEFUL) * ~is_measured
    yield from ((_outside(account), float(seconds @ ~is_measured)) for account, seconds in accounts.items())

    # The rest of the measured training, unless a range of its steps was chosen, is like the steps that were measured.
    in_training = np.concatenate([[], *(own[START] for ledger in ledgers[:1] for own in ledger.run.measured.attempts)])
    is_beside = np.isin(attempt[START], in_training) & is_measured.any()
    is_cold = (np.diff(attempt[STEP], prepend=np.inf) <= 0) | (attempt[SET_APART] == PROFILED)
    usual = np.where(is_beside, _first_of_a_cycle(ledgers[0]) if is_beside.any() else 0.0, job.usual_step)
    surplus = np.maximum(useful - usual, 0.0) * is_cold
    yield _outside(WARM_UP), float(surplus.sum())
    useful -= surplus
    if is_measured.any():
        lines = list(_with_callees(ledgers[0], ledgers[1:]))
        yield from _scaled(lines, float(attempt.totals[SECONDS] @ is_measured))
        yield from _scaled([line for line in lines if line[0].pattern == LEVEL], float(useful @ is_beside))
    yield from _as_the_lead_spent(attempt, useful * ~is_beside)


def _first_of_a_cycle(ledger: Ledger) -> float:
    """Return the usual length of a step that is like a training's first, which may lead a cycle."""
    steady = ledger.run.steady
    return median([step.seconds for step in steady if step.leads_cycle] or [step.seconds for step in steady])


def _outside(account: str) -> _Key:
    return _Key(LEVEL, NO_PHASE) if account == USEFUL else _Key(OUTSIDE, Part(_PHASE_OF.get(account, account)))


def _scaled(lines: list[tuple[_Key, float]], seconds: float) -> _Lines:
    whole = sum(own for _, own in lines)
    return ((key, own * seconds / whole) for key, own in lines if whole)


def _lines_of(ledger: Ledger) -> _Lines:
    for entry in ledger.entries():
        yield (
            _Key(entry.pattern, entry.part, entry.process.rank if entry.process else None),
            ledger.table.total(entry.seconds),
        )


def _with_callees(caller: Ledger, others: Sequence[Ledger]) -> _Lines:
    """Yield the caller's lines, with each wait for a remote call replaced by the parts of the role that serves it."""
    for key, seconds in _lines_of(caller):
        call = Part(names.CALL_SPAN, key.part.target)
        callee = next((other for other in others if key.part.target and call in other.table.parts), None)
        if key.part.phase == names.WAIT and callee and any(s for k, s in _lines_of(callee) if k.part != IDLE):
            yield from _scaled([line for line in _lines_of(callee) if line[0].part != IDLE], seconds)
        else:
            yield key, seconds


def _as_the_lead_spent(attempt: StepHistory, useful: Array) -> _Lines:
    """Yield these seconds of each step as levels of its own parts. They are of other trainings and launches."""
    parts = (
        {part: s for part, s in attempt.parts.items() if not phase_named(part.phase).is_non_training}
        if useful.any()
        else {}
    )
    whole = sum(parts.values(), np.zeros(len(attempt)))
    scale = np.divide(useful, whole, out=np.zeros(len(attempt)), where=whole > 0)
    yield from ((_Key(LEVEL, part), float(seconds @ scale)) for part, seconds in parts.items())
    yield _Key(LEVEL, NO_PHASE), float(useful @ (whole <= 0))
