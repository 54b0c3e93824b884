"""Metrics of every step.

They are summed here rather than by the SDK's meters, whose exemplars draw from the user's `random` and whose
gauges vanish between two steps that are far apart.
"""

import os
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.resources import Resource

from otel_train import names
from otel_train.clock import clock
from otel_train.export.finished import Finished
from otel_train.export.otlp.points import BOUNDS, GAUGES, Labels, Reading, Snapshot
from otel_train.phases import NON_TRAINING, phase_named
from otel_train.record import history, stacks
from otel_train.record.breakdown import Part, is_evaluation, part_of
from otel_train.record.host_bound import Calibration, HostBound
from otel_train.record.scores import Scores
from otel_train.record.spans import Attributes, SpanData
from otel_train.record.state import RankState
from otel_train.record.summary import RankStep

MAX_PARTS = 32  # Distinct (phase, target) labels. Later ones are summed under (other).
MAX_FUNCTIONS = 16
_FUNCTION_SHARE = 0.03  # A function gets a series once it has this share of the steps' self time.
# Quantiles are of the last minute's steps, within these bounds.
_MINUTE, _FEWEST, _MOST = 60e9, 20, 1000

# What is read off a single span, and is no sum over the step: from its attribute to a metric and its kind.
_OF_RANK: dict[str, tuple[str, str | None]] = {
    names.MFU: (names.MFU_GAUGE, None),
    names.MEMORY_ALLOCATED: (names.MEMORY, "allocated"),
    names.MEMORY_PEAK: (names.MEMORY, "peak"),
    names.MEMORY_RESERVED: (names.MEMORY, "reserved"),
    names.MEMORY_LIMIT: (names.MEMORY, "limit"),
    names.UTILIZATION: (names.UTILIZATION_GAUGE, None),
    names.POWER_WATTS: (names.POWER_GAUGE, None),
    names.HOST_MEMORY: (names.HOST_MEMORY_GAUGE, "process"),
    names.WORKER_MEMORY: (names.HOST_MEMORY_GAUGE, "workers"),
}
_OF_PHASE: dict[str, dict[str, tuple[str, str | None]]] = {
    names.GENERATE: {
        names.BYTES_PER_SECOND: (names.BANDWIDTH, None),
        names.SECONDS_PER_TOKEN: (names.TOKEN_LATENCY, None),
        names.SHORTEST: (names.COMPLETION_LENGTH, "min"),
        names.MEDIAN_LENGTH: (names.COMPLETION_LENGTH, "median"),
        names.LONGEST: (names.COMPLETION_LENGTH, "max"),
        names.TRUNCATED: (names.TRUNCATED_GAUGE, None),
    },
    names.WEIGHT_SYNC: {names.SYNC_BYTES: (names.SYNCED, None)},
}


def _kind(kind: str | None) -> Labels:
    return ((names.KIND, kind),) if kind else ()


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum, self.min, self.max = 0.0, float("inf"), 0.0
        # Each bucket keeps its newest, since a point that is waiting to be sent gives way to the next.
        self.examples: dict[int, tuple[float, SpanData]] = {}

    def add(self, seconds: float, example: SpanData | None) -> None:
        bucket = bisect_left(self.bounds, seconds)
        self.counts[bucket] += 1
        self.sum += seconds
        if not self.min <= seconds <= self.max:
            self.min, self.max = min(self.min, seconds), max(self.max, seconds)
        if example is not None:
            self.examples[bucket] = seconds, example

    def add_many(self, seconds: NDArray[np.float64]) -> None:
        added = np.bincount(np.searchsorted(self.bounds, seconds), minlength=len(self.counts))
        self.counts = (added + self.counts).tolist()
        self.sum += float(seconds.sum())
        self.min, self.max = float(seconds.min(initial=self.min)), float(seconds.max(initial=self.max))

    def exemplars(self) -> tuple[Exemplar, ...]:
        """Return each bucket's newest example by rising value, which is how Prometheus files them."""
        examples = (self.examples[bucket] for bucket in sorted(self.examples))
        return tuple(Exemplar({}, seconds, span.end, span.span_id, span.trace_id) for seconds, span in examples)


class _Recent:
    """The latest steps, for exact quantiles. A histogram's are far off for steady steps, which share one bucket."""

    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=_MOST)
        self._seconds: deque[float] = deque(maxlen=_MOST)

    def add_many(self, starts: Iterable[float], seconds: Iterable[float]) -> None:
        self._starts += starts
        self._seconds += seconds

    def quantiles(self) -> Iterator[tuple[str, float]]:
        while len(self._starts) > _FEWEST and self._starts[0] < self._starts[-1] - _MINUTE:
            self._starts.popleft()
            self._seconds.popleft()
        return zip(("median", "p95"), np.quantile(self._seconds, (0.5, 0.95)), strict=True)


class Metrics:
    """The running sums of one process."""

    def __init__(self, resource: Attributes) -> None:
        interval = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
        self._interval = int(interval) / 1000 if interval.isdigit() else 10.0
        # A dashboard's filter can offer only the values that are there.
        self._resource = Resource({names.ROLE: names.TRAINER, names.PIPELINE_STAGE: 0, **resource})
        self._launched = resource.get(names.PROCESS_START)
        self._collected, self._collected_at = clock.seconds(), clock.wall_nanoseconds()
        self._labels: dict[Part, Labels] = {}
        self._histograms: defaultdict[str, dict[Labels, _Histogram]] = defaultdict(dict)
        self._values: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
        self._born: dict[tuple[str, Labels], int] = {}
        self._recent: defaultdict[tuple[str, Labels], _Recent] = defaultdict(_Recent)
        self._minor_functions: Counter[Labels] = Counter()  # Their milliseconds, until they have earned a series.
        self._training: int | None = None
        self._useful = 0.0
        self._on_device: deque[RankStep] = deque(maxlen=_FEWEST)  # The latest steps that events have timed.
        self._with_modules: deque[RankStep] = deque(maxlen=5)

    def observe(self, finished: Finished, *, is_example: bool) -> None:
        if finished.steps_without_detail is not None:
            self._observe_without_detail(finished.steps_without_detail)
        if finished.step is None:
            return
        rank, breakdown, summary = finished.step
        example = rank if is_example else None
        if finished.step.is_whole:
            self._histogram(names.STEP_DURATION, ()).add(summary.seconds, example)
            self._note_pace(summary)
        if summary.lacks_detail:
            return
        for part, seconds in summary.parts.items():
            self._histogram(names.PHASE_DURATION, self._labels_of(part)).add(seconds, example)
        self._count(summary, rank)
        self._count_functions(summary)
        self._take(rank, _OF_RANK)
        if summary.memory.retries is not None:  # The allocator has summed them already.
            self._values[names.RETRIES][()] = summary.memory.retries
        self._note_device(summary)
        if summary.scores is not None:
            self._note_scores(summary.scores)
        if name := rank.attributes.get(names.RUN_NAME):
            self._values[names.RUN_INFO] = {((names.RUN_NAME, str(name)),): 1}
        for span, part in breakdown.booked:
            phase = span.phase
            if phase in _OF_PHASE and not is_evaluation(span, part):
                self._take(span, _OF_PHASE[phase])
            if span.error is not None or phase == names.REWARD:
                self._add(names.ERROR_COUNT, self._labels_of(part_of(span)), span.error is not None)

    def _observe_without_detail(self, steps: history.Columns) -> None:
        starts, seconds = steps[history.START] * 1e9, steps[history.SECONDS]
        self._histogram(names.STEP_DURATION, ()).add_many(seconds)
        self._recent[names.STEP_LATENCY, ()].add_many(starts.tolist(), seconds.tolist())
        self._useful += float(seconds.sum())

    def _note_pace(self, step: RankStep) -> None:
        """Add the step to goodput and the quantiles. As in the report, those leave out first and profiled steps."""
        if step.crash is None:
            self._useful += sum(seconds for part, seconds in step.parts.items() if part.phase not in NON_TRAINING)
        if step.training != self._training:
            self._training = step.training
            self._recent.clear()
        elif not step.profiled and step.crash is None:
            self._recent[names.STEP_LATENCY, ()].add_many([step.start], [step.seconds])
            for part, seconds in step.parts.items():
                if phase_named(part.phase).is_rollout:
                    self._recent[names.PHASE_LATENCY, self._labels_of(part)].add_many([step.start], [seconds])

    def _note_device(self, step: RankStep) -> None:
        if step.caught_up is not None and not step.profiled:
            self._on_device.append(step)
            if step.modules is not None:
                self._with_modules.append(step)
        if step.sensors is not None:
            throttled = self._values[names.THROTTLED_GAUGE]
            throttled.update(dict.fromkeys(throttled, 0) | dict.fromkeys(map(_kind, step.sensors.throttled), 1))

    def _note_scores(self, by_function: dict[str | None, Scores]) -> None:
        series = self._values[names.REWARD_GAUGE]
        for target, scores in by_function.items():
            figures = {"weight": scores.weight, "mean": scores.mean, "std": scores.std, "none": scores.none_share}
            for kind, value in figures.items():
                labels = self._labels_of(Part(names.REWARD, target)) + _kind(kind)
                if value is None:
                    series.pop(labels, None)
                else:
                    series[labels] = value

    def _count(self, step: RankStep, rank: SpanData) -> None:
        """Add the step's time, tokens and FLOPs to the counters. An unknown figure starts no series at zero."""
        self._add(names.RANK_TIME, _kind("own"), step.self_seconds)
        self._add(names.RANK_TIME, _kind("wait"), step.waiting)
        generated = step.work_in(names.GENERATE)
        for kind, is_known, tokens in (
            ("real", names.REAL_TOKENS in rank.attributes, step.total.tokens),
            ("padding", names.PADDING_TOKENS in rank.attributes, step.total.padding),
            ("loss", names.LOSS_TOKENS in rank.attributes, step.total.loss_tokens),
            ("prompt", generated.prompt_tokens > 0, generated.prompt_tokens),
            ("completion", generated.tokens > 0, generated.tokens),
        ):
            if is_known:
                self._add(names.TOKEN_COUNT, _kind(kind), tokens)
        if step.total.has_flops:
            self._add(names.FLOP_COUNT, (), step.total.flops)

    def _count_functions(self, step: RankStep) -> None:
        if not step.stacks:
            return
        series, minor = self._values[names.FUNCTION_TIME], self._minor_functions
        least = max(100, 1e3 * _FUNCTION_SHARE * self._values[names.RANK_TIME][_kind("own")])
        for stack, seconds in stacks.unfold(step.stacks, step.parts):
            if not stack.frames or stack.kind not in (stacks.OWN, stacks.LINE, stacks.MODEL):
                continue
            labels = (names.PHASE, stack.part.phase), (names.CODE_FUNCTION, stack.frames[-1].function)
            if labels in series:
                series[labels] += seconds
            elif len(series) < MAX_FUNCTIONS and (labels in minor or len(minor) < 1000):
                minor[labels] += round(seconds * 1e3)
                if minor[labels] >= least:
                    series[labels] = minor.pop(labels) / 1e3

    def account(self, lost: dict[str, int], cost: float, state: RankState | None) -> None:
        self._values[names.DROPPED] = {_kind(reason): count for reason, count in lost.items()}
        self._values[names.OVERHEAD][()] = cost
        if state is not None:
            self._values[names.PROGRESS_AGE][()] = state.idle_seconds if state.threshold else 0.0
            self._values[names.PROGRESS_LIMIT][()] = state.threshold

    def _labels_of(self, part: Part) -> Labels:
        if part not in self._labels:
            if len(self._labels) >= MAX_PARTS - 1:
                return ((names.PHASE, "(other)"),)
            target = ((names.TARGET, part.target),) if part.target else ()
            self._labels[part] = ((names.PHASE, part.phase), *target)
        return self._labels[part]

    def _histogram(self, name: str, labels: Labels) -> _Histogram:
        series = self._histograms[name]
        if labels not in series:
            series[labels] = _Histogram(BOUNDS[name])
        return series[labels]

    def _take(self, span: SpanData, sources: dict[str, tuple[str, str | None]]) -> None:
        for key, (name, kind) in sources.items():
            if (value := span.number(key)) is not None:
                if name in GAUGES:
                    self._values[name][_kind(kind)] = value
                else:
                    self._add(name, _kind(kind), value)

    def _add(self, name: str, labels: Labels, value: float) -> None:
        self._values[name][labels] = self._values[name].get(labels, 0.0) + value

    def due(self) -> bool:
        return clock.seconds() - self._collected >= self._interval

    def collect(self) -> Snapshot:
        """Return every series as it stands now. A new one is dated from the collection before, when it was zero.

        Collections are stamped at least a millisecond apart, since Prometheus takes one point in each.
        """
        before, now = self._collected_at, max(clock.wall_nanoseconds(), self._collected_at + 1_000_000)
        self._collected, self._collected_at = clock.seconds(), now
        for (name, labels), recent in self._recent.items():
            self._values[name].update({labels + _kind(kind): seconds for kind, seconds in recent.quantiles()})
        if (share := HostBound(self._on_device, Calibration(self._with_modules)).share) is not None:
            self._values[names.HOST_BOUND][()] = share
        if self._useful and self._launched:
            self._values[names.GOODPUT][()] = min(self._useful * 1e9 / (now - self._launched), 1.0)

        def reading(name: str, labels: Labels, value: float) -> Reading:
            return Reading(name, labels, self._born.setdefault((name, labels), before), now, value)

        readings = [
            reading(name, labels, h.sum)._replace(
                counts=tuple(h.counts), extremes=(h.min, h.max), exemplars=h.exemplars()
            )
            for name, histograms in self._histograms.items()
            for labels, h in histograms.items()
        ]
        readings += [reading(name, *series) for name, values in self._values.items() for series in values.items()]
        return Snapshot(self._resource, readings)
