"""A row for each of a run's steps."""

import math
from collections.abc import Iterator

import numpy as np

from otel_train.analysis.model.run import JobStep, RecordedRun, known_only_from
from otel_train.analysis.model.step_history import StepHistory
from otel_train.analysis.report import step_order
from otel_train.record import history
from otel_train.record.rows import FIGURES, Row, column_of, row_of

_OF_HISTORY = {
    "seconds": history.SECONDS,
    "start": history.START,
    "completion_length": history.LENGTH,
    "reward_mean": history.REWARD,
    "host_memory_bytes": history.HOST_MEMORY,
    "device_memory_bytes": history.DEVICE_MEMORY,
}


def rows(*runs: RecordedRun) -> list[Row]:
    """Return a row for each step of these runs, in order and all with the same keys.

    A phase that a step lacks took 0 s, unless the step has no detail.
    """
    trainings = [
        (n, training) for run in runs for n, training in enumerate(run.trainings, 1) if run.chosen in (None, training)
    ]
    parts = {part for _, training in trainings for step in training.steps for part in step.parts}
    parts.update(part for _, training in trainings for attempt in training.attempts for part in attempt.parts)
    phases = [column_of(part) for part in sorted(parts, key=step_order)]
    unknown = dict.fromkeys((*FIGURES, *phases))
    found: list[Row] = []
    for number, training in trainings:
        blank: Row = unknown | {"launch": training.launch.id, "training": number, "warm_up": False}
        own = [blank | row for attempt in training.attempts for row in _without_spans(attempt, training.steps)]
        for step in training.steps:
            row = row_of(list(step.ranks.values()), list(step.served.values())) | {"warm_up": step.warm_up}
            if step.lacks_detail:
                own.append(blank | {key: row[key] for key in FIGURES if key in row})
            else:
                own.append(blank | dict.fromkeys(phases, 0.0) | row)
        is_mixed = len(own) > len(training.steps)
        found += sorted(own, key=lambda row: row["start"]) if is_mixed else own
    return found


def _without_spans(attempt: StepHistory, steps: list[JobStep]) -> Iterator[Row]:
    """Yield rows for the steps that only the step history knows. They have the lead rank's figures.

    Steps of which it has only a total get none.
    """
    kept = attempt.where(known_only_from(attempt, steps) & (attempt.counts == 1))
    columns = {key: kept[source] for key, source in _OF_HISTORY.items()}
    columns |= {column_of(part): np.where(kept.lacks_detail, np.nan, seconds) for part, seconds in kept.parts.items()}
    for number, *values in zip(kept[history.STEP].tolist(), *(c.tolist() for c in columns.values()), strict=True):
        known = {key: value for key, value in zip(columns, values, strict=True) if not math.isnan(value)}
        yield {"step": int(number)} | {key: math.nan if math.isinf(value) else value for key, value in known.items()}
