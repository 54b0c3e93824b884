"""The whole job's course, as data for the page's plots."""

from typing import Any

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis.finding import STOPS, Finding
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.record import history
from otel_train.record.history import START, STEP
from otel_train.views.page.points import Point, figures_at
from otel_train.views.page.scale import ceiling
from otel_train.views.page.steps import Steps

_MAX_MARKS = 300  # Of one kind.
_MEMORY = {"host": history.HOST_MEMORY, "workers": history.WORKER_MEMORY, "device": history.DEVICE_MEMORY}

_Series = dict[str, list[float | None]]


def plots(run: RecordedRun, points: list[Point], findings: list[Finding], steps: Steps) -> dict[str, Any] | None:
    if len(points) < 2:
        return None
    attempts, origin = [attempt for attempt in run.job.attempts if len(attempt)], points[0].start
    everyone = [*attempts, *(history for launch in run.launches for history in launch.histories if len(history))]
    starts = np.maximum.accumulate([point.start for point in points])  # Two launches' hosts may differ in their clocks.
    ends = starts + [point.end - point.start for point in points]

    pace: _Series = {"took": [point.mean for point in points]}
    if any(point.first_step != point.last_step for point in points):
        pace = {"mean": pace["took"], "slowest": [point.longest for point in points]}
    memory = {name: figures_at(starts, everyone, column, highest=True) for name, column in _MEMORY.items()}
    length, reward = (figures_at(starts, everyone, key, highest=False) for key in (history.LENGTH, history.REWARD))
    charts = [
        _chart("plot-pace", "Step time", "seconds", pace),
        _chart("plot-memory", "Memory, on the fullest rank", "bytes", memory),
        _chart("plot-length", "Completion length", "number", {"mean tokens": length}),
        _chart("plot-reward", "Reward", "number", {"mean reward": reward}),
    ]
    return {
        "starts": (starts - origin).round(6).tolist(),
        "ends": (ends - origin).round(6).tolist(),
        "breaks": [at for at in range(1, len(points)) if points[at].attempt is not points[at - 1].attempt],
        "firsts": [point.first_step for point in points],
        "lasts": [point.last_step for point in points],
        "ids": [point.id_among(steps, run) for point in points],
        "charts": [chart for chart in charts if chart["series"]],
        "marks": {kind: _thinned(times - origin) for kind, times in _marks(attempts, findings).items() if len(times)},
    }


def _chart(name: str, title: str, unit: str, series: _Series) -> dict[str, Any]:
    """Return a chart with those of its series that have any figure."""
    known = [
        (label, [None if value is None else float(f"{value:.5g}") for value in values])
        for label, values in series.items()
        if set(values) != {None}
    ]
    top = max((ceiling(values) for _, values in known), default=0.0)
    return {"id": name, "title": title, "unit": unit, "series": known, "ceiling": top}


def _marks(attempts: list[StepHistory], findings: list[Finding]) -> dict[str, Array]:
    evaluations = [attempt[START][attempt.seconds_in(names.EVAL) > 0] for attempt in attempts]
    evaluations += [
        np.array([span.start for span in attempt.outside_spans if span.phase == names.EVAL]) for attempt in attempts
    ]
    found = [np.array([])]
    for finding in (finding for finding in findings if finding.step is not None):
        for attempt in (attempt for attempt in attempts if attempt.process.launch == (finding.launch or "")):
            is_named = np.isin(attempt[STEP], finding.steps)
            found.append(attempt[START][is_named] if is_named.any() else attempt[START][-1:][: finding.kind in STOPS])
    restarts = np.array([attempt[START][0] for attempt in attempts[1:]])
    return {"restart": restarts, "evaluation": np.concatenate(evaluations), "finding": np.concatenate(found)}


def _thinned(times: Array) -> list[float]:
    return [round(float(time), 3) for time in np.unique(times)[:: len(times) // _MAX_MARKS + 1]]
