"""Turns metrics into OTLP points, which depend on what the server has been told already."""

import os
from itertools import groupby
from typing import Any, NamedTuple

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource

from otel_train import names
from otel_train.export.otlp.request import SCOPE
from otel_train.faults import warn_once

BOUNDS = {
    names.STEP_DURATION: tuple(float(f"{2 ** (n / 2):.3g}") for n in range(-18, 25)),  # 2 ms to 68 min
    names.PHASE_DURATION: tuple(float(f"{2**n:.3g}") for n in range(-10, 12)),  # 1 ms to 34 min
}
COUNTERS = {
    names.TOKEN_COUNT: "{token}",
    names.FLOP_COUNT: "{flop}",
    names.RANK_TIME: "s",
    names.FUNCTION_TIME: "s",
    names.ERROR_COUNT: "{error}",
    names.RETRIES: "{retry}",
    names.SYNCED: "By",
    names.DROPPED: "{span}",
    names.OVERHEAD: "s",
}
GAUGES = {
    # Backends disagree on how a unit of "1" changes the name, so ratios have none.
    **dict.fromkeys((names.MFU_GAUGE, names.GOODPUT, names.TRUNCATED_GAUGE, names.RUN_INFO), ""),
    **dict.fromkeys((names.STEP_LATENCY, names.PHASE_LATENCY, names.TOKEN_LATENCY), "s"),
    **dict.fromkeys((names.PROGRESS_AGE, names.PROGRESS_LIMIT), "s"),
    **dict.fromkeys((names.MEMORY, names.HOST_MEMORY_GAUGE), "By"),
    **dict.fromkeys((names.HOST_BOUND, names.UTILIZATION_GAUGE, names.THROTTLED_GAUGE), ""),
    names.REWARD_GAUGE: "",
    names.POWER_GAUGE: "W",
    names.BANDWIDTH: "By/s",
    names.COMPLETION_LENGTH: "{token}",
}
_TEMPORALITY = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"

Labels = tuple[tuple[str, str], ...]


class Reading(NamedTuple):
    """One series at one moment. It was still zero at `born`."""

    name: str
    labels: Labels
    born: int
    time: int
    value: float  # For a histogram, the sum.
    counts: tuple[int, ...] = ()
    extremes: tuple[Any, Any] = (None, None)
    exemplars: tuple[Exemplar, ...] = ()

    def zero(self) -> "Reading":
        return Reading(self.name, self.labels, self.born, self.born, 0.0, (0,) * len(self.counts))

    def since(self, earlier: "Reading") -> "Reading":
        counts = tuple(now - then for now, then in zip(self.counts, earlier.counts, strict=True))
        new = tuple(exemplar for exemplar in self.exemplars if exemplar not in earlier.exemplars)
        return Reading(
            self.name, self.labels, earlier.time, self.time, self.value - earlier.value, counts, exemplars=new
        )


class Snapshot(NamedTuple):
    """All of a process's series. They are cumulative, so one stands for all before it."""

    resource: Resource
    readings: list[Reading]


class Points:
    """One request's metrics. With `earlier`, sums are sent as the change from those."""

    def __init__(self, snapshot: Snapshot, earlier: dict[tuple[str, Labels], Reading] | None = None) -> None:
        self._resource, self.readings = snapshot
        self._earlier = earlier

    def __len__(self) -> int:
        return len(self.readings)

    def halves(self) -> list["Points"]:
        middle = len(self) // 2
        parts = (self.readings[:middle], self.readings[middle:]) if middle else ()
        return [Points(Snapshot(self._resource, part), self._earlier) for part in parts]

    def for_exporter(self) -> sdk.MetricsData:
        metrics = [self._metric(name, list(found)) for name, found in groupby(self.readings, lambda r: r.name)]
        return sdk.MetricsData([sdk.ResourceMetrics(self._resource, [sdk.ScopeMetrics(SCOPE, metrics, "")], "")])

    def _metric(self, name: str, readings: list[Reading]) -> sdk.Metric:
        if name in GAUGES:
            return sdk.Metric(name, "", GAUGES[name], sdk.Gauge(list(map(_number, readings))))
        temporality = sdk.AggregationTemporality.CUMULATIVE
        if self._earlier is not None:
            temporality = sdk.AggregationTemporality.DELTA
            readings = [now.since(self._earlier.get((name, now.labels)) or now.zero()) for now in readings]
        if name in BOUNDS:
            return sdk.Metric(name, "", "s", sdk.Histogram(list(map(_histogram, readings)), temporality))
        return sdk.Metric(name, "", COUNTERS[name], sdk.Sum(list(map(_number, readings)), temporality, True))


def _number(reading: Reading) -> sdk.NumberDataPoint:
    return sdk.NumberDataPoint(dict(reading.labels), reading.born, reading.time, float(reading.value))


def _histogram(reading: Reading) -> sdk.HistogramDataPoint:
    name, labels, born, time, total, counts, (low, high), exemplars = reading
    return sdk.HistogramDataPoint(
        dict(labels), born, time, sum(counts), total, counts, BOUNDS[name], low, high, exemplars
    )


class SentPoints:
    """The last reading of each series that the server has answered for."""

    def __init__(self) -> None:
        self._told: dict[tuple[str, Labels], Reading] = {}
        preference = os.environ.get(_TEMPORALITY, "").strip().lower() or "cumulative"
        if preference not in ("cumulative", "delta", "lowmemory"):
            warn_once(_TEMPORALITY, f"{_TEMPORALITY} must be cumulative, delta or lowmemory. Using cumulative.")
        self._sends_deltas = preference in ("delta", "lowmemory")

    def requests(self, snapshot: Snapshot) -> list[Points]:
        """Return the requests that bring the server up to date with this snapshot.

        A new cumulative sum is first sent as zero: a rate needs two points, and a short run or a lone error would give
        one.
        """
        if self._sends_deltas:
            return [Points(snapshot, self._told.copy())]
        new = [r for r in snapshot.readings if r.name not in GAUGES and (r.name, r.labels) not in self._told]
        zeros = Points(Snapshot(snapshot.resource, [reading.zero() for reading in new]))
        return [zeros, Points(snapshot)] if new else [Points(snapshot)]

    def settle(self, points: Points) -> None:
        self._told.update(((reading.name, reading.labels), reading) for reading in points.readings)
