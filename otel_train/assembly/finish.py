"""Builds finished spans from stamped ones. It runs on the export thread, and never touches the device."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from otel_train import names
from otel_train.assembly import collectives
from otel_train.assembly.attribution import Attribution
from otel_train.assembly.device_queue import DeviceQueue
from otel_train.assembly.modules import ModuleTimes
from otel_train.assembly.pauses import Pauses
from otel_train.assembly.stalls import Stalls
from otel_train.assembly.thinning import keep_slowest
from otel_train.assembly.waits import merge_waits
from otel_train.counting import rates
from otel_train.devices.readback import Late, NotReadError
from otel_train.export.finished import Finished, FinishedStep
from otel_train.faults import contained, warn_once
from otel_train.monitor.sensors import DeviceSensors
from otel_train.monitor.stacks.sampler import Sampler
from otel_train.record import stacks, tables
from otel_train.record.breakdown import break_down
from otel_train.record.process import Process
from otel_train.record.spans import Attributes, Event, SpanData
from otel_train.record.summary import summarise
from otel_train.tape import values
from otel_train.tape.errors import Failure
from otel_train.tape.span import StampedSpan
from otel_train.tape.trace import MAX_SPANS, StampedTrace

# Readers place a span by these, so a user's attribute does not replace them.
_FILED_BY = (names.PHASE, names.STEP, names.RUN_ID)
_QUICK = 0.002
_LEAST_STALL = 0.0005
_AT_ONCE = 20_000_000  # A collection that begins this soon after a last step's last span is part of that step.


class Origin:
    """What all the traces of one process have in common."""

    def __init__(
        self,
        process: Process,
        resource: Attributes,
        epoch: int,
        links: Sequence[tuple[int, int]],
        sampler: Sampler | None,
        sensors: DeviceSensors,
        pauses: Pauses,
        stalls: Stalls,
    ) -> None:
        self.process = process
        self.epoch = epoch  # From the host's clock to the wall clock.
        self.links = links
        self.sampler = sampler
        self.sensors = sensors
        self.pauses = pauses
        self.stalls = stalls
        self.set_resource(resource)

    def set_resource(self, resource: Attributes) -> None:
        # The environment can hold bytes that are not UTF-8, and no encoder takes those.
        clean = {values.text(key): values.text(v) if type(v) is str else v for key, v in resource.items()}
        self._resources: dict[str | None, Attributes] = {None: clean}

    def resource(self, device_name: str | None = None) -> Attributes:
        if device_name not in self._resources:
            self._resources[device_name] = {**self._resources[None], names.DEVICE_NAME: device_name}
        return self._resources[device_name]


class PendingTrace:
    """A closed trace, or a span that outlived its trace, that has yet to be built."""

    def __init__(self, trace: StampedTrace, spans: Sequence[StampedSpan], origin: Origin) -> None:
        self._trace = trace
        self._spans = spans
        self._whole = spans is trace.spans
        self._origin = origin
        self._trace_id, self._parent_id = trace.ids
        self._queue: DeviceQueue | None = None  # It is known only of a step that events have timed.

    def ready(self) -> bool:
        """Return whether the device's times and values have arrived."""
        return self._trace.offset is not None

    def finish(self, *, provisional: bool = False) -> Finished:
        """Build the spans, with host times if the device's have not all arrived.

        Unless the result is `provisional`, this uses the trace up.
        """
        trace, offset = self._trace, self._trace.offset
        spans = [span for span in self._spans if self._is_due(span)]
        is_step = self._whole and trace.step is not None and bool(spans)
        for span in spans:
            span.exported = not provisional
        pauses = self._pauses(spans) if is_step else []
        self._queue = self._queue_of(spans) if is_step else None
        built = _without_quick_callbacks([self._build(span, offset) for span in (*spans, *pauses)])
        cost_of_timing = self._add_tables(built, spans, pauses) if is_step else {}
        built = merge_waits(built)
        finished = Finished(self._origin.resource(trace.device.name), built)
        if self._whole and built:
            built[0].links = () if is_step else self._origin.links
            if trace.dropped:
                built[0].attributes[names.DROPPED_SPANS] = finished.dropped = trace.dropped
                warn_once("spans", f"A step keeps up to {MAX_SPANS:,} spans. The rest are dropped and counted.")
        if is_step:
            if pauses and trace.ends_with_span:
                built[0].end = max(built[0].end, built[-1].end)
            built[0].attributes |= self._about_step(built)
            self._mark_stalls(built, spans, pauses, cost_of_timing)
            finished.step = self._sum_up(built, spans)
            if not provisional:
                self._add_stacks(finished.step, spans, pauses)
            if trace.has_overlapping_calls:
                finished.spans = keep_slowest(built, finished.step.summary)
            elif self._origin.process.rank == 0 and not trace.serves_remote_calls:
                built.append(self._step_span(built[0]))
        else:
            rates.add(built, trace.device.peaks)
        if self._whole and not provisional:
            for span in spans:
                span.measures = ()  # They may lead back to their span.
            trace.release()
        return finished

    def _is_due(self, span: StampedSpan) -> bool:
        """Return whether to build the span now. One that ended after its trace had closed is submitted separately."""
        is_late = self._whole and span.ended > self._trace.closed_at
        return bool(span.ended) and not span.exported and not is_late

    def _pauses(self, spans: list[StampedSpan]) -> list[StampedSpan]:
        """Return a span for each garbage collection in the step, under the span that it interrupted."""
        trace, pauses, found = self._trace, self._origin.pauses, []
        root = trace.root
        times = pauses.between(root.started, root.ended)
        if trace.ends_with_span:
            times += pauses.between(root.ended, min(root.ended + _AT_ONCE, trace.closed_at))[:1]
        for started, ended in times:
            pause = StampedSpan(names.GC)
            around = (span for span in reversed(spans) if span.thread is None and span.started <= started < span.ended)
            pause.parent, pause.span_id = next(around, root), hash((root.span_id, started)) % 2**64
            pause.started, pause.ended = started, ended
            found.append(pause)
        return found

    def _queue_of(self, spans: list[StampedSpan]) -> DeviceQueue | None:
        trace = self._trace
        if trace.device.timing != "events" or trace.offset is None or not (spans[0].start_mark and spans[0].end_mark):
            return None
        queue = DeviceQueue((mark for span in spans for mark in (span.start_mark, span.end_mark)), trace.offset)
        return queue if queue.stretches else None

    def _add_tables(
        self, built: list[SpanData], spans: list[StampedSpan], pauses: list[StampedSpan]
    ) -> Mapping[int, float]:
        """Put the step's tables on its root. Return the seconds that timing modules added to each span, by its id."""
        trace, queue, attributes, modules = self._trace, self._queue, built[0].attributes, None
        if trace.lacks_detail:
            return {}
        if trace.modules is not None and (queue is not None or trace.device.clock is None or trace.modules.why_not):
            modules = ModuleTimes(trace.modules, spans, pauses, queue, trace.offset or 0)
            attributes[names.MODULES] = tables.encode(modules.table(built[0].seconds))
        if queue is not None:
            rows = queue.by_part(built, [*spans, *pauses], modules.closer if modules else {})
            attributes[names.CAUGHT_UP] = tables.encode(rows)
        if trace.collectives is not None:
            attributes[names.COLLECTIVE_TOTALS] = tables.encode(collectives.totals(trace.collectives, built))
        return modules.stalls if modules else {}

    def _build(self, span: StampedSpan, offset: int | None) -> SpanData:
        trace, epoch = self._trace, self._origin.epoch
        start, end = span.started + epoch, span.ended + epoch
        attributes: Attributes = {names.PHASE: span.phase, names.DEVICE_TYPE: trace.device.type, names.TIMING: "host"}
        if span.target is not None:
            attributes[names.TARGET] = span.target
        if trace.step is not None:
            attributes[names.STEP] = trace.step
        if span.thread is not None:
            attributes[names.THREAD] = values.text(span.thread)
        first, last = span.start_mark, span.end_mark
        if offset is not None and first and last and first.time is not None and last.time is not None:
            attributes[names.TIMING] = trace.device.timing
            attributes[names.HOST_SECONDS] = (end - start) / 1e9
            start, end = first.time + offset + epoch, max(first.time, last.time) + offset + epoch
        elif span.phase == names.GC and first is None and self._queue is not None:
            attributes[names.TIMING], attributes[names.HOST_SECONDS] = trace.device.timing, (end - start) / 1e9
            start, end = (time + epoch for time in self._queue.idle_in(span.started, span.ended))
        if span.measures:
            attributes.update(_finish_all(_measure(span)))
        if span.attributes:
            given = {key: value for key, value in span.attributes.items() if value is not None and key not in _FILED_BY}
            attributes.update(_finish_all(given))
            if names.FLOPS in span.attributes:
                attributes.pop(names.FLOPS_UNKNOWN, None)
                if type(attributes.get(names.FLOPS)) is int:
                    attributes[names.FLOPS] = float(attributes[names.FLOPS])

        parent_id = span.parent.span_id if span.parent else self._parent_id
        name = names.span_name(span.phase, span.target)
        data = SpanData(self._trace_id, span.span_id, parent_id, name, start, end, attributes)
        if span.events:
            data.events = [Event(values.text(n), at + epoch, _finish_all(held)) for n, at, held in span.events]
        if failure := span.failure:
            mark_as_failed(data, failure)
        return data

    def _mark_stalls(
        self, built: list[SpanData], spans: list[StampedSpan], pauses: list[StampedSpan], known: Mapping[int, float]
    ) -> None:
        """Note on each span for how long tracing held it up, with the seconds that are `known` already.

        A garbage collection in our code stays the collector's, and a stall costs nothing while the device is behind.
        """
        stalled = self._origin.stalls.by_span([*spans, *pauses])
        if stalled and self._queue is not None:
            for stamped in spans:
                stalled[stamped.span_id] = min(stalled[stamped.span_id], self._queue.caught_up_in(stamped))
        for span_id, seconds in known.items():
            stalled[span_id] += seconds
        collections = {pause.span_id for pause in pauses}
        for span in built if stalled else ():
            if span is built[0] or (stalled[span.span_id] >= _LEAST_STALL and span.span_id not in collections):
                span.attributes[names.STALL_SECONDS] = max(stalled[span.span_id], 0.0)

    def _about_step(self, built: list[SpanData]) -> Attributes:
        trace = self._trace
        about: Attributes = {names.STARTUP_STACKS: trace.startup_stacks} if trace.startup_stacks else {}
        if trace.lacks_detail:
            about[names.WITHOUT_DETAIL] = True
        if trace.device.uuid and (reading := self._origin.sensors.between(trace.root.started, trace.root.ended)):
            about |= reading.attributes()
        checked = trace.checked
        if any(names.SKIPPED in span.attributes for span in built):  # A scaler finds its scale by overflowing.
            checked = [(what, value) for what, value in checked if what == "loss"]
        if what := next((what for what, value in checked if not _is_finite_or_unread(value)), None):
            about[names.NOT_FINITE] = what
        return about

    def _sum_up(self, built: list[SpanData], stamped: list[StampedSpan]) -> FinishedStep:
        rank, peaks = built[0], self._trace.device.peaks
        breakdown = break_down(rank, built)
        if not self._trace.lost_work:
            declared = {span.span_id for span in stamped if span.attributes and names.FLOPS in span.attributes}
            if self._trace.recount is not None:
                rates.use_recount(breakdown, declared, self._trace.recount())
            rates.add_totals(rank, breakdown, declared, peaks)
        rates.add(built, peaks)
        summary = summarise(self._origin.process, rank, breakdown)
        rank.attributes[names.WAIT_SECONDS] = summary.waiting
        rank.attributes[names.OWN_SECONDS] = summary.self_seconds
        rank.attributes[names.SPAN_COUNT] = len(built) - 1
        return FinishedStep(rank, breakdown, summary)

    def _add_stacks(self, step: FinishedStep, spans: list[StampedSpan], pauses: list[StampedSpan]) -> None:
        sampler, root = self._origin.sampler, self._trace.root
        with contained("Folding stacks"):
            if sampler is not None and (samples := sampler.between(root.started, root.ended)):
                attribution = Attribution(spans, pauses, step.rank, step.breakdown, self._queue)
                for sample in samples:
                    attribution.add(sample)
                attribution.write()
                step.summary.stacks = step.rank.attributes.get(names.STACKS, "")
                own = [sample.seconds for sample in samples if not sample.kind]
                if own and (interval := round(min(fmean(own), sampler.usual_interval), 2)) > stacks.SAMPLE_SECONDS:
                    step.rank.attributes[names.SAMPLE_INTERVAL] = step.summary.sample_interval = interval

    def _step_span(self, rank: SpanData) -> SpanData:
        shared = (names.STEP, names.DEVICE_TYPE, names.TIMING, names.HOST_SECONDS, names.ERROR_TYPE)
        attributes = {names.PHASE: names.ROOT, **{k: rank.attributes[k] for k in shared if k in rank.attributes}}
        step = SpanData(rank.trace_id, rank.parent_id, 0, names.ROOT, rank.start, rank.end, attributes, rank.error)
        step.links = self._origin.links
        return step


def mark_as_failed(span: SpanData, failure: Failure) -> None:
    span.error = span.attributes[names.ERROR_TYPE] = failure.type
    keys = names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE, names.EXCEPTION_STACK
    details = {key: values.text(text, 16384) for key, text in zip(keys, failure[:3], strict=True) if text}
    if failure.memory is not None:
        span.attributes[names.MEMORY_ACCOUNT] = failure.memory
    span.events = [*span.events, Event(names.EXCEPTION, span.end, details)]


def _without_quick_callbacks(spans: list[SpanData]) -> list[SpanData]:
    """Return the spans less the callbacks that returned at once, of which a trainer calls dozens in a step."""
    quick = {
        span.span_id for span in spans if span.phase == names.CALLBACK and span.seconds < _QUICK and not span.error
    }
    quick.difference_update(span.parent_id for span in spans if quick)
    return [span for span in spans if span.span_id not in quick] if quick else spans


def _is_finite_or_unread(value: Late) -> bool:
    """Return False only if the value has reached the host and is NaN or infinite."""
    try:
        return math.isfinite(value.get().item())
    except NotReadError:
        return True


def _measure(span: StampedSpan) -> Attributes:
    results = []
    with contained("Counting tokens and FLOPs"):
        try:
            results = [measure() for measure in span.measures]
        except NotReadError:
            return {names.FLOPS_UNKNOWN: "the batch could not be read from the device without stalling it"}
    return rates.combine(results)


def _finish_all(held: dict[str, Any]) -> Attributes:
    finished = {}
    for key, value in held.items():
        try:
            finished[key if type(key) is str and key.isascii() else values.text(key)] = values.finish(value)
        except NotReadError:
            continue
    return finished
