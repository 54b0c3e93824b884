"""The points of the page's plots. Each is one step, or in a long job a stretch of steps, which opens its slowest."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.record.history import SECONDS, START, STEP, TRAINING
from otel_train.views.page.steps import Steps

MAX_POINTS = 5000

_WITHOUT_DETAIL = "It has no detail: only its length was kept, to save time. OTEL_TRAIN_BUDGET=off keeps every step's."
_NOT_READ = (
    "It has no detail here. Older spans go when the record is at its cap, and only the latest are read of a long run. "
    "If they are still there, adding --step {step} to the command shows them."
)
_SAMPLED = "It has no detail. Of the steps from here to the next point, only totals and a sample are kept."


class Point(NamedTuple):
    """Some rows of one attempt's history. Its times are seconds by the wall clock."""

    attempt: StepHistory
    start: float
    end: float
    first_step: int
    last_step: int
    mean: float
    slowest: int  # The index of that row.
    step: JobStep | None  # That of the slowest row, if it has spans.

    @property
    def longest(self) -> float:
        return float(self.attempt[SECONDS][self.slowest])

    def id_among(self, steps: Steps, run: RecordedRun) -> str:
        """Return the id that opens the point's slowest step."""
        if self.step is not None:
            return steps.id_of(self.step)
        attempt, row = self.attempt, self.slowest
        if attempt.process.run != run.id:
            reason = f"It has no detail here, as it is of run {attempt.process.run}. That run's page has it."
        else:
            reason = (
                _SAMPLED if attempt.counts[row] > 1 else _WITHOUT_DETAIL if attempt.lacks_detail[row] else _NOT_READ
            )
        start = float(attempt[START][row])
        return steps.id_without_spans(start, int(attempt[STEP][row]), start, self.longest, reason)


def points_of(run: RecordedRun) -> list[Point]:
    """Return the points of the whole job, oldest first."""
    numbered: defaultdict[tuple[str, str, int], list[JobStep]] = defaultdict(list)
    for step in run.steps:
        for rank in list(step.ranks.values())[:1]:
            numbered[rank.process.run, rank.process.attempt, step.number].append(step)
    size = sum(map(len, run.job.attempts)) // (MAX_POINTS + 1) + 1
    return [point for attempt in run.job.attempts if len(attempt) for point in _of_attempt(attempt, size, numbered)]


def _of_attempt(
    attempt: StepHistory, size: int, numbered: dict[tuple[str, str, int], list[JobStep]]
) -> Iterator[Point]:
    numbers, starts, totals, counts = attempt[STEP], attempt[START], attempt.totals[SECONDS], attempt.counts
    for first in range(0, len(attempt), size):
        rows = np.arange(first, min(first + size, len(attempt)))
        last, slowest = rows[-1], int(rows[np.argmax(attempt[SECONDS][rows])])
        candidates = numbered.get((attempt.process.run, attempt.process.attempt, int(numbers[slowest])), [])
        yield Point(
            attempt,
            float(starts[first]),
            float(starts[last] + totals[last]),
            int(numbers[first]),
            int(numbers[last] + counts[last] - 1),
            float(totals[rows].sum() / counts[rows].sum()),
            slowest,
            next((step for step in candidates if counts[slowest] == 1 and _is_row(step, attempt, slowest)), None),
        )


def _is_row(step: JobStep, attempt: StepHistory, row: int) -> bool:
    """Return whether a step with the row's number is that very step. Several trainings may each have the number."""
    if (own := step.ranks.get(attempt.process)) is not None:
        return bool(abs(own.start / 1e9 - attempt[START][row]) < 1e-3)
    return any(rank.training == attempt[TRAINING][row] for rank in step.ranks.values())


def figures_at(starts: Array, histories: list[StepHistory], column: str, *, highest: bool) -> list[float | None]:
    """Return the mean or highest figure of the points that have these starts, or None where no step has the figure."""
    times, values = (np.concatenate([history[key] for history in histories]) for key in (START, column))
    is_known = np.isfinite(values)
    middles = times + np.concatenate([history[SECONDS] for history in histories]) / 2  # Ranks start a little apart.
    at = np.maximum(np.searchsorted(starts, middles[is_known], side="right") - 1, 0)
    counts, result = np.bincount(at, minlength=len(starts)), np.zeros(len(starts))
    (np.maximum if highest else np.add).at(result, at, values[is_known])
    result = result if highest else result / np.maximum(counts, 1)
    return [float(value) if count else None for value, count in zip(result, counts, strict=True)]
