"""Ties a step's samples to its spans, and adds to each what only the spans can tell."""

import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from otel_train import names
from otel_train.assembly.device_queue import DeviceQueue
from otel_train.assembly.folding import ORDINARY, Key, fold_within, judged
from otel_train.assembly.open_spans import OpenSpans
from otel_train.monitor.stacks.activity import may_wait_for_device
from otel_train.monitor.stacks.sampler import Sample
from otel_train.monitor.stacks.sites import Site
from otel_train.phases import phase_named
from otel_train.record import stacks
from otel_train.record.breakdown import WAITING, Breakdown, Part, own_part
from otel_train.record.samples import Activity, Fact, Observation, Origin
from otel_train.record.spans import SpanData
from otel_train.record.stacks import Stack
from otel_train.tape.span import StampedSpan

# A span takes some 600 bytes in the record, and stacks may add under a fifth to that.
_BYTES_PER_SPAN = 95
_MOST_BYTES = 4000
_CODE_BYTES = 190  # Of the `code.*` attributes, besides their values.
_HOT_SECONDS, _HOT_SHARE = 0.025, 0.1
_WORKERS_MATTER = 0.05  # From this share of a step spent on data.
_NOT_OF_ONE_FRAME = frozenset((Fact.IN_LOOP, Fact.FROM_TOP))


class Attribution:
    """Collects one step's samples by the span that was open, and writes them into the spans' attributes."""

    def __init__(
        self,
        spans: Sequence[StampedSpan],
        pauses: Sequence[StampedSpan],
        rank: SpanData,
        breakdown: Breakdown,
        queue: DeviceQueue | None,
    ) -> None:
        self._rank, self._breakdown, self._pauses, self._queue = rank, breakdown, pauses, queue
        self._open = OpenSpans(spans)
        self._passes = [span for span in self._open.spans if phase_named(span.phase).is_training_pass]
        self._pass_starts = [span.started for span in self._passes]
        self._booked = {span.span_id: (span, part) for span, part in breakdown.booked}
        self._outermost = rank, own_part(rank)
        self._is_on_cpu = rank.attributes[names.DEVICE_TYPE] == "cpu"
        self._totals: defaultdict[Key, float] = defaultdict(float)
        self._by_span: defaultdict[int, defaultdict[Stack, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, sample: Sample) -> None:
        """Book a sample to the part of the span that was open when it was taken."""
        if sample.kind == stacks.WORKER:
            self._add_worker(sample)
            return
        span = None if sample.span_id else self._open.at(sample.time)
        span_id = span.span_id if span else sample.span_id
        data, part = self._booked.get(span_id, self._outermost)
        if span_id != self._rank.span_id and span_id not in self._booked:
            if span is not None and span.phase == names.WAIT:  # It was merged into another wait.
                self._add_wait(sample, WAITING)
        elif data.phase == names.WAIT:
            self._add_wait(sample, part)
        elif self._queue is not None and self._queue.was_behind(sample.time):
            if not sample.kind:
                self._totals[part, Observation(kind=stacks.HIDDEN)] += sample.seconds - self._take_pauses(sample)
        elif sample.kind == stacks.THREAD:
            self._totals[part, sample.site.as_kind(stacks.THREAD, sample.thread)] += sample.seconds
        else:
            seconds = sample.seconds - self._take_pauses(sample)
            site = sample.site if self._is_on_cpu else _as_on_a_device(sample.site)
            seen = _to_record(site, frozenset(self._facts(sample, data, part)), part)
            self._totals[part, seen] += seconds
            self._by_span[span_id][judged(seen, part)] += seconds

    def _add_wait(self, sample: Sample, part: Part) -> None:
        if not sample.kind:
            seen = (sample.waiter or sample.site).seen
            waiting = seen._replace(activity=Activity.BLOCKED, facts=seen.facts & {Fact.FROM_TOP} | {Fact.IN_WAIT})
            self._totals[part, waiting] += sample.seconds - self._take_pauses(sample)

    def _add_worker(self, sample: Sample) -> None:
        data = Part(names.DATA)
        if self._breakdown.seconds.get(data, 0.0) >= _WORKERS_MATTER * self._rank.seconds:
            seen = sample.site.as_kind(stacks.WORKER)
            self._totals[data, seen] += sample.seconds
            fetches = [span for span, part in self._breakdown.booked if part == data]
            if fetches:
                self._by_span[max(fetches, key=lambda span: span.seconds).span_id][judged(seen, data)] += sample.seconds

    def _facts(self, sample: Sample, span: SpanData, part: Part) -> Iterator[Fact]:
        """Yield the facts about a sample that its stack does not show."""
        site = sample.site
        if not self._is_on_cpu and may_wait_for_device(site.seen):
            yield Fact.ON_DEVICE
        if self._queue is not None and sample.is_late and site.activity is not Activity.PYTHON:
            yield Fact.LATE
        if span.phase == names.CALLBACK and Fact.IN_MODULE not in site.seen.facts:
            yield Fact.IN_HOOK
        if part.phase == names.EVAL and phase_named(span.phase).is_model_work:
            yield Fact.IN_MODEL_SPAN
        if not phase_named(part.phase).is_model_work and self._is_between_passes(sample.time):
            yield Fact.BETWEEN_PASSES

    def _is_between_passes(self, time: int) -> bool:
        """Return whether a forward pass had begun, and its backward was still to come.

        A model that is made of plain functions has no `forward` span, so its pass may be anywhere in the step.
        """
        began = bisect_right(self._pass_starts, time)
        if began and self._passes[began - 1].phase == names.FORWARD:
            return any(span.phase == names.BACKWARD for span in self._passes[began:])
        return bool(self._passes) and all(span.phase == names.BACKWARD for span in self._passes)

    def _take_pauses(self, sample: Sample) -> float:
        """Book the sample's seconds of garbage collection to `gc`, and return them. Its line only set that off."""
        start = sample.time - sample.seconds * 1e9
        paused = sum(max(min(p.ended, sample.time) - max(p.started, start), 0) for p in self._pauses) / 1e9
        if paused:
            was_asked_for = sample.site.seen.call == "gc.collect"
            self._totals[Part(names.GC), sample.site.as_kind(stacks.OWN) if was_asked_for else Observation()] += paused
        return paused

    def write(self) -> None:
        """Put the folded stacks on the rank's span, and the `code.*` attributes on each hot span."""
        room = min(_BYTES_PER_SPAN * (len(self._booked) + 2), _MOST_BYTES)
        for span, stack in self._hot_spans():
            span.attributes = stack.frames[-1].attributes() | span.attributes
            room -= _CODE_BYTES + len(stack.frames[-1].file)
        if self._totals:
            self._rank.attributes[names.STACKS] = fold_within(self._totals, room, _HOT_SHARE * self._rank.seconds)

    def _hot_spans(self) -> Iterator[tuple[SpanData, Stack]]:
        """Yield each long span that one of the program's functions holds most of, with its main stack there."""
        for span_id, totals in self._by_span.items():
            span, part = self._booked.get(span_id, self._outermost)
            in_workers = {stack: seconds for stack, seconds in totals.items() if stack.kind == stacks.WORKER}
            weights = in_workers or totals
            top = max(weights, key=weights.__getitem__)
            held = sum(s for stack, s in weights.items() if stack.frames[-1].function == top.frames[-1].function)
            seconds = min(span.seconds, self._breakdown.seconds.get(part, 0.0))
            is_long = seconds >= max(_HOT_SECONDS, _HOT_SHARE * self._rank.seconds)
            if is_long and top.kind not in (*ORDINARY, stacks.READ) and held > sum(weights.values()) / 2:
                yield span, top


def _as_on_a_device(site: Site) -> Site:
    """Return the site as it counts on an accelerator, where a lone native call in a hook only launches a kernel."""
    seen = site.seen
    is_launch = seen.activity is Activity.TENSORS and not seen.call and Fact.IN_LOOP not in seen.facts
    return site._replace(seen=seen._replace(facts=seen.facts - {Fact.IN_HOOK})) if is_launch else site


@functools.lru_cache(maxsize=2000)
def _to_record(site: Site, facts: frozenset[Fact], part: Part) -> Observation:
    """Return what to record of a site. Most samples are of the model's work, and those keep only one frame."""
    # Only of a read does it matter how deep in the model it is.
    facts |= site.seen.facts if Fact.ON_DEVICE in facts else site.seen.facts - {Fact.IN_LAYER}
    seen = site.seen._replace(facts=facts)
    whole = judged(seen, part)
    if whole.kind not in ORDINARY:
        return seen
    users = [frame for frame in seen.frames if frame.origin is Origin.USER]
    frames = site.entries[:1] if part.phase == names.EVAL else tuple(users[-1:]) or site.entries[-1:]
    activity = Activity.TENSORS if seen.activity is Activity.LAYER else seen.activity
    short = Observation(frames, whole.call, activity, seen.facts - _NOT_OF_ONE_FRAME)
    # Where the verdict rests on what has been left out, it is recorded in place of the facts.
    return short if judged(short, part).kind == whole.kind else Observation(frames, whole.call, kind=whole.kind)
