"""Gives the figures that OTEL_TRAIN_LOG adds to a log call which the trainer is making anyway."""

import heapq
import re
from collections.abc import Iterable

from msgspec.structs import replace

from otel_train.integrations.trainers import trackers
from otel_train.phases import phase_named
from otel_train.record.rows import FIGURES, row_of
from otel_train.record.summary import RankStep
from otel_train.tracing.recorder import Recorder

_MAX_SHARES = 24


class TrainerLog:
    """Gives each log call the figures of the steps that have finished since the one before."""

    def __init__(self) -> None:
        self._logged = 0  # The start of the last step that a call has had.
        self._has_named_run = False

    def name_run(self, recorder: Recorder, loggers: Iterable[object]) -> None:
        """Give the trackers our run's id. Call it after a log call, by which time the trainer has opened them."""
        if recorder.settings.log and not self._has_named_run and (process := recorder.session.process) is not None:
            self._has_named_run = True
            trackers.tag(process.run, loggers)

    def figures(self, recorder: Recorder) -> dict[str, float]:
        if not recorder.settings.log:
            return {}
        steps = [step for step in recorder.session.background.finished_steps() if step.start > self._logged]
        self._logged = steps[-1].start if steps else self._logged
        steps = [step for step in steps if step.training == recorder.steps.trainings.current]
        steps = [own for own in map(_training_only, steps) if own.seconds > 0]
        if not steps:
            return {}
        row = row_of(steps)
        figures = {"step_seconds": row["seconds"], "tokens_per_second": row["tokens_per_second"], "mfu": row["mfu"]}
        for phase in heapq.nlargest(_MAX_SHARES, row.keys() - FIGURES, key=row.__getitem__):
            name = re.sub(r"[^\w-]+", "_", phase)  # MLflow raises at most other characters.
            figures[f"share/{name}"] = figures.get(f"share/{name}", 0.0) + row[phase] / row["seconds"]
        return {f"otel_train/{name}": value for name, value in sorted(figures.items()) if value is not None}


def _training_only(step: RankStep) -> RankStep:
    """Return the step without evaluation, saving and the like, which would make the figures jump now and then."""
    parts = {part: seconds for part, seconds in step.parts.items() if not phase_named(part.phase).is_non_training}
    seconds = step.seconds - (sum(step.parts.values()) - sum(parts.values()))
    return replace(step, parts=parts, seconds=seconds, total=replace(step.total, seconds=seconds))
