"""The chart of step time by phase, which has a column for each step with detail or for a few together."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from otel_train.analysis.diagnosis.finding import duration
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.report import step_order
from otel_train.record.breakdown import Part
from otel_train.views.page.scale import ceiling

_MAX_COLUMNS = 150


class Column(NamedTuple):
    """One step, or the mean of several."""

    steps: list[JobStep]
    seconds: float
    phases: list[tuple[str, float]]

    @property
    def slowest(self) -> JobStep:
        return max(self.steps, key=lambda step: step.seconds)

    @property
    def is_set_apart(self) -> bool:
        return all(step.warm_up or step.profiled or step.failed for step in self.steps)

    @property
    def words(self) -> str:
        """Return all the column's figures as a sentence."""
        phases = ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in self.phases)
        if len(self.steps) == 1:
            return f"Step {self.slowest.number}, {duration(self.seconds)}: {phases}."
        return (
            f"Steps {self.steps[0].number} to {self.steps[-1].number}, {duration(self.seconds)} each: {phases}. "
            f"The slowest is step {self.slowest.number}, with {duration(self.slowest.seconds)}."
        )


class Chart(NamedTuple):
    """The columns, the seconds at the top of the chart, and the phases in its key."""

    columns: list[Column]
    top: float
    phases: list[str]


def chart_of(run: RecordedRun) -> Chart:
    size = math.ceil(len(run.steps) / _MAX_COLUMNS) or 1
    columns = [_column(run.steps[at : at + size]) for at in range(0, len(run.steps), size)]
    ordinary = [column for column in columns if not column.is_set_apart] or columns
    phases = {phase for column in columns for phase, _ in column.phases}
    return Chart(columns, 1.1 * ceiling(column.seconds for column in ordinary) or 1, sorted(phases, key=_order))


def _column(steps: list[JobStep]) -> Column:
    phases: defaultdict[str, float] = defaultdict(float)
    for step in steps:
        for part, seconds in step.parts.items():
            phases[part.phase] += seconds / len(steps)
    in_order = [(phase, phases[phase]) for phase in sorted(phases, key=_order)]
    return Column(steps, fmean(step.seconds for step in steps), in_order)


def _order(phase: str) -> tuple[float, str]:
    return step_order(Part(phase))
