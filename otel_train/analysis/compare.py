"""Two runs side by side, with each difference set against the noise between steps."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis.checks import stops
from otel_train.analysis.model.cycles import alike
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reasons import TOKENS, Difference, Growth, differences, functions_grown, tokens_a_step
from otel_train.analysis.report import step_order
from otel_train.analysis.side_by_side import (
    LedgerPair,
    MemoryPair,
    ModulePair,
    ledger_pairs,
    memory_pairs,
    module_pairs,
)
from otel_train.phases import phase_named
from otel_train.record.breakdown import Part

MIN_STEPS = 3
# Two runs of one program differ by more than their steps' scatter shows, so smaller changes are noise too.
_FLOOR = 0.02
_TRIMMED = 0.1
_WITNESS = 0.005  # The share of a step from which a phase is asked whether it moved with the rest.
_LEAST_WITNESSES = 3


@dataclass
class Change:
    """The seconds that something takes in one run, set against those in the other."""

    before: float
    after: float
    change: float | None  # As a fraction of `before`.
    noise: float  # A difference smaller than this could be chance.
    significant: bool


@dataclass
class Row:
    """The change in one phase, or in the whole step."""

    name: str
    per_step: Change
    per_token: Change | None


@dataclass
class Comparison:
    """All that is said of two runs. Its fields are the keys of `compare --json`."""

    before: str
    after: str
    step: Row
    phases: list[Row]
    # How each run's last launch crashed or hung, if it did.
    before_stops: list[str]
    after_stops: list[str]
    functions: list[Growth]
    differences: list[Difference]
    moved_alike: bool  # Whether every phase changed by about the same factor, on the same work.
    ledger: list[LedgerPair]
    modules: list[ModulePair]
    memory: list[MemoryPair]

    @property
    def verdict(self) -> Change:
        """Return the change by the token where there are tokens, so that a larger batch is no regression."""
        return self.step.per_token or self.step.per_step


def stops_of(run: RecordedRun) -> list[str]:
    return [finding.summary for launch in run.launches[-1:] for finding in stops.of_launch(run, launch)]


def compare(before: RecordedRun, after: RecordedRun) -> Comparison:
    for run in (before, after):
        if len(run.steady) < MIN_STEPS:
            raise RecordError(
                f"Run {run.id} has {len(run.steady)} step(s) after warm-up. Telling a change from noise takes "
                f"at least {MIN_STEPS}. {' '.join(stops_of(run))}".rstrip()
            )
    parts = {part for run in (before, after) for step in run.steady for part in step.parts}
    rows = {part: _row(before, after, part) for part in sorted(parts, key=step_order)}
    step, found = _row(before, after, None), differences(before, after)
    is_same_work = all(difference.name != TOKENS for difference in found)
    moved_alike = is_same_work and _moved_alike(step.per_step, rows)
    functions = [
        growth
        for part, row in rows.items()
        if not moved_alike and row.per_step.significant and (excess := row.per_step.after - row.per_step.before) > 0
        for growth in functions_grown(before, after, part, excess)
    ]
    return Comparison(
        before.id,
        after.id,
        step,
        list(rows.values()),
        stops_of(before),
        stops_of(after),
        sorted(functions, key=lambda growth: -growth.seconds),
        found,
        moved_alike,
        ledger_pairs(before, after),
        module_pairs(before, after),
        memory_pairs(before, after),
    )


def _moved_alike(step: Change, rows: dict[Part, Row]) -> bool:
    """Return whether each phase moved the same way as the step, by between half and twice as much.

    A setting of the model's moves its passes together too, so some phase that is not the model's work must agree.
    """
    if not step.significant or not step.before or not step.after:
        return False
    witnesses = {
        part: row.per_step
        for part, row in rows.items()
        if max(row.per_step.before / step.before, row.per_step.after / step.after) >= _WITNESS
        and part.phase != names.WAIT
        and not phase_named(part.phase).is_ours
    }
    if len(witnesses) < _LEAST_WITNESSES or all(phase_named(part.phase).runs_model for part in witnesses):
        return False
    whole = math.log(step.after / step.before)
    return all(
        one.before > 0 and one.after > 0 and 0.5 <= math.log(one.after / one.before) / whole <= 2
        for one in witnesses.values()
    )


def _row(before: RecordedRun, after: RecordedRun, part: Part | None) -> Row:
    runs = before, after
    times = [_estimate(run, part) for run in runs]
    per_step = _change(times, [run.step_seconds for run in runs])
    tokens = [tokens_a_step(run) for run in runs]
    per_token = None
    if all(tokens):
        # Where a step's time goes with its tokens, batches of uneven length are no noise in the time for a token.
        by_tokens = [_estimate(run, part, tokens=n) for run, n in zip(runs, tokens, strict=True)]
        surer = min(times, by_tokens, key=lambda pair: sum(error for _, error in pair))
        scaled = [(mean / n, error / n) for (mean, error), n in zip(surer, tokens, strict=True)]
        per_token = _change(scaled, [run.step_seconds / n for run, n in zip(runs, tokens, strict=True)])
    return Row(part.name if part else names.ROOT, per_step, per_token)


def _estimate(run: RecordedRun, part: Part | None, tokens: float | None = None) -> tuple[float, float]:
    """Return the mean seconds a step of a part or of the whole, and the half-width of their 99% interval.

    Steps with the same phases are averaged apart, with the extremes pulled in, so that neither one stray step nor a
    checkpoint at every tenth passes for noise or for a change. Given a mean step's `tokens`, each step's time is first
    moved to what it would be with that many, at the run's mean pace.
    """

    def spent(step: JobStep) -> float:
        return step.seconds if part is None else step.parts.get(part, 0.0)

    pace = fmean(map(spent, run.steady)) / tokens if tokens else 0.0
    mean = variance = 0.0
    for steps in alike(run.steady):
        seconds = [spent(step) + (pace * (tokens - step.tokens) if tokens else 0.0) for step in steps]
        ordered, n = np.sort(seconds), len(seconds)
        cut = math.ceil(_TRIMMED * n) if n >= 5 else 0
        values, weight = np.clip(ordered, ordered[cut], ordered[-cut - 1]), n / len(run.steady)
        mean += weight * float(values.mean())
        if n > 1:
            # Student's t at 99%, to within a few percent from 3 degrees of freedom.
            t = 2.576 + 4.9 / (n - 1) + 14 / (n - 1) ** 2
            variance += (weight * t * n / (n - 2 * cut)) ** 2 * float(values.var(ddof=1)) / n
    return mean, math.sqrt(variance)


def _change(estimates: list[tuple[float, float]], wholes: list[float]) -> Change:
    (before, before_error), (after, after_error) = estimates
    noise = max(math.hypot(before_error, after_error), _FLOOR * min(wholes))
    return Change(before, after, after / before - 1 if before else None, noise, abs(after - before) > noise)
