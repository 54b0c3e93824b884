"""One rank's one step, as numbers. The record, the metrics, the sampling and the report all take them from here."""

import contextlib
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from otel_train import names
from otel_train.phases import phases_where
from otel_train.record import tables
from otel_train.record.breakdown import UNEXPLAINED, WAITING, Breakdown, Part, is_evaluation
from otel_train.record.memory import Memory
from otel_train.record.process import Process
from otel_train.record.scores import Scores
from otel_train.record.sensors import Sensors
from otel_train.record.spans import Attributes, SpanData

_MAX_PARTS = 48  # In a summary. Backends limit a span's attributes.
_MAX_WORKING_PARTS = 6
_MAY_OVERLAP = phases_where(lambda phase: phase.may_overlap)
_SIGNS = {names.FORWARD: 1, names.BACKWARD: -1}
_COUNTED = frozenset((names.FLOPS, names.FLOPS_UNKNOWN, names.REAL_TOKENS, names.OUTPUT_TOKENS))
_TELLING = _COUNTED | {names.HIDDEN_WAITS, names.SETTING}


class Work(Struct, gc=False):
    """Sums over spans. A rate is a sum over the seconds of just those spans that have it."""

    calls: int = 0
    seconds: float = 0
    tokens: float = 0  # Real ones, or generated ones.
    padding: float = 0
    loss_tokens: float = 0
    prompt_tokens: float = 0
    sequences: float = 0
    longest: float = 0  # Decoding steps.
    slots: float = 0  # Sequences times the longest of them.
    decoded: float = 0  # The tokens in those slots.
    decode_seconds: float = 0
    flops: float = 0
    flop_seconds: float = 0
    seconds_at_peak: float = 0
    without_peak: int = 0
    uncounted: int = 0
    samples: float = 0  # Where the trained model takes no tokens.
    truncated: float = 0  # Sequences that were cut off at the limit.
    bytes: float = 0
    byte_seconds: float = 0
    bytes_at_peak: float = 0

    @classmethod
    def sum(cls, works: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*map(astuple, works), strict=True)))

    def count(self, span: SpanData, waited: float = 0.0) -> None:
        numbers = {key: value for key, value in span.attributes.items() if type(value) in (int, float)}
        seconds, number = span.seconds - waited, numbers.get
        share = number(names.BATCH_RANKS) or 1
        generated = number(names.OUTPUT_TOKENS)
        sequences = number(names.SEQUENCES) or 0
        self.calls += 1
        self.seconds += seconds
        self.tokens += (generated or number(names.REAL_TOKENS) or 0) / share
        self.padding += (number(names.PADDING_TOKENS) or 0) / share
        self.loss_tokens += (number(names.LOSS_TOKENS) or 0) / share
        self.prompt_tokens += (number(names.INPUT_TOKENS) or 0) / share
        self.sequences += sequences / share
        self.samples += number(names.SAMPLES) or 0
        self.uncounted += names.FLOPS_UNKNOWN in span.attributes
        if longest := number(names.LONGEST):
            self.longest += longest
            self.slots += longest * sequences
            self.decoded += generated or 0
            self.decode_seconds += seconds
            self.truncated += (number(names.TRUNCATED) or 0) * sequences / share
        if (flops := number(names.FLOPS)) is not None:
            self.flops += flops
            self.flop_seconds += seconds
            if (mfu := number(names.MFU)) is None:
                self.without_peak += 1
            else:
                self.seconds_at_peak += mfu * span.seconds
        if rate := number(names.BYTES_PER_SECOND):
            self.bytes += rate * span.seconds
            self.byte_seconds += seconds
            self.bytes_at_peak += (number(names.PEAK_BYTES) or 0) * seconds

    def without_flops(self) -> "Work":
        return replace(self, flops=0, flop_seconds=0, seconds_at_peak=0, without_peak=0, uncounted=0)

    @property
    def has_flops(self) -> bool:
        return self.flop_seconds > 0 and not self.uncounted


_WORK_FIELDS = Work.__struct_fields__


class Crash(NamedTuple):
    """The error that ended a rank's step."""

    type: str
    message: str | None
    stack: str | None
    open: list[str]  # The spans that it passed through, outermost first.


class Crowding(NamedTuple):
    """Where a host's ranks have more threads than cores."""

    threads: int
    cores: int
    seconds: float  # For which the training thread was ready, and had no core.


class Tail(NamedTuple):
    """The slowest of a rollout's samples, against the median one."""

    seconds: float
    median_seconds: float
    part: Part  # What most of the slowest went to.
    part_seconds: float


class RankStep(Struct, gc=False):
    """What one process did in one step. Work leaves evaluation out."""

    process: Process
    number: int
    start: int
    seconds: float
    parts: dict[Part, float]  # Self time, which adds up to the step.
    inside: dict[tuple[Part, Part], float] | None  # As in Breakdown.
    work: dict[Part, Work]
    total: Work  # The trained tokens, and all the FLOPs.
    collectives: int
    overhead: float | None
    memory: Memory
    # False where only the host's clock timed an accelerator, and waiting thus looks like work.
    sees_waits: bool
    hidden_waits: tuple[Part, ...]
    profiled: bool
    crash: Crash | None
    stacks: str  # Folded.
    sample_interval: float | None  # The seconds that one sample stands for, where that is more than at the full rate.
    settings: dict[str, float] | None  # The seconds of the spans that ran under each slow setting.
    crowding: Crowding | None
    training: int  # Which of its process's trainings, counted from 1. It is 0 where the record does not say.
    reward: float | None  # The trainer's own, or else the sum of the reward functions' means. It may be NaN.
    scores: dict[str | None, Scores] | None  # By the reward function's name.
    equal_rewards: float | None  # The share of groups whose rewards are all equal.
    not_finite: str | None  # "loss" or "gradient norm".
    overlapped: dict[Part, float] | None  # Of a part's self time, the seconds in which another ran beside it.
    passes: "array[float] | None"  # With micro-batches: the seconds of each forward and, negated, each backward.
    remote_calls: int | None  # How many calls it served, where the step is another process's.
    tail: Tail | None
    by_operators: bool  # Whether its FLOPs are from a count of operators.
    lacks_detail: bool  # Whether it was kept with no detail, for being slow, having failed or a non-training phase.
    waiting: float  # Seconds.
    caught_up: tuple[tables.CaughtUp, ...] | None  # It is None unless events timed the step.
    modules: tables.ModuleTable | None
    collective_totals: tuple[tables.Collective, ...] | None
    sensors: Sensors | None

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def self_seconds(self) -> float:
        return max(self.seconds - self.waiting, 0.0)

    def work_in(self, phase: str) -> Work:
        found = [work for part, work in self.work.items() if part.phase == phase]
        return Work.sum(found) if len(found) > 1 else found[0] if found else Work()

    def span_filling(self, part: Part) -> Part | None:
        """Return the span that stays inside this part and takes most of its time, if one does."""
        inside = (self.inside or {}).items()
        return next((inner for (outer, inner), s in inside if outer == part and s > self.parts[part] / 2), None)

    def as_attributes(self) -> Attributes:
        """Return what a rank span needs to stand in for all the step's spans. `summarise` reads it back."""
        attributes: Attributes = {names.SPAN_COUNT: 0}
        for part in sorted(self.parts, key=self.parts.__getitem__, reverse=True)[:_MAX_PARTS]:
            attributes[names.PHASE_SECONDS_PREFIX + part.name] = self.parts[part]
        for part in sorted(self.work, key=lambda part: -self.work[part].seconds)[:_MAX_WORKING_PARTS]:
            sums = {name: getattr(self.work[part], name) for name in _WORK_FIELDS}
            attributes[names.PHASE_WORK_PREFIX + part.name] = [f"{k}={value!r}" for k, value in sums.items() if value]
        if self.reward is not None:
            attributes[names.REWARD_TOTAL] = self.reward if math.isfinite(self.reward) else "NaN"
        if (generated := self.work_in(names.GENERATE)).calls:
            attributes[names.OUTPUT_TOKENS] = round(generated.tokens)
            attributes[names.INPUT_TOKENS] = round(generated.prompt_tokens)
            attributes[names.LONGEST] = round(generated.longest)
        return attributes


class _Detail(Struct):
    parts: dict[Part, float]
    work: dict[Part, Work]
    hidden_waits: list[Part]
    settings: dict[str, float]
    reward: float | None = None
    scores: dict[str | None, Scores] | None = None
    overlapped: dict[Part, float] | None = None
    passes: "array[float] | None" = None


def summarise(process: Process, rank: SpanData, breakdown: Breakdown) -> RankStep:
    """Return a step's figures, from its rank span and the breakdown of the spans under it.

    In a large job most ranks send only the rank span, with a summary in its attributes.
    """
    attributes = rank.attributes
    number = {key: value for key, value in attributes.items() if type(value) in (int, float)}.get
    total = Work()
    total.count(rank)
    is_remote_call = names.CALL_COUNT in attributes
    detail = _from_summary(rank, total) if is_remote_call or not breakdown.booked else None
    detail = detail or _from_spans(breakdown)
    if names.HIDDEN_WAITS in attributes:
        detail.hidden_waits.append(UNEXPLAINED)
    return RankStep(
        process=process,
        number=int(number(names.STEP) or 0),
        start=rank.start,
        seconds=rank.seconds,
        parts=detail.parts,
        inside=dict(breakdown.inside) or None,
        work=detail.work,
        total=total,
        collectives=int(number(names.COLLECTIVES) or 0),
        overhead=number(names.OVERHEAD_SECONDS),
        memory=Memory.of(rank),
        sees_waits=attributes.get(names.TIMING, "host") != "host" or attributes.get(names.DEVICE_TYPE, "cpu") == "cpu",
        hidden_waits=tuple(detail.hidden_waits),
        profiled=names.PROFILED in attributes or names.PROFILE_PATH in attributes,
        crash=_crash(rank, breakdown) if rank.error is not None or is_remote_call else None,
        stacks=str(attributes.get(names.STACKS, "")),
        sample_interval=number(names.SAMPLE_INTERVAL),
        settings=detail.settings or None,
        crowding=_crowding(rank) if names.THREADS in attributes else None,
        training=int(number(names.TRAINING) or 0),
        reward=_reward_in(rank, names.REWARD_TOTAL) if names.REWARD_TOTAL in attributes else detail.reward,
        scores=detail.scores,
        equal_rewards=number(names.EQUAL_REWARDS),
        not_finite=attributes.get(names.NOT_FINITE),
        overlapped=detail.overlapped,
        passes=detail.passes,
        remote_calls=int(number(names.CALL_COUNT) or 1) if is_remote_call else None,
        tail=_tail(rank, breakdown) if names.SAMPLE_SECONDS in attributes else None,
        by_operators=names.FLOPS_METHOD in attributes,
        lacks_detail=names.WITHOUT_DETAIL in attributes,
        waiting=sum([seconds for part, seconds in detail.parts.items() if part.phase == names.WAIT]),
        caught_up=tables.decode(attributes, names.CAUGHT_UP, tuple[tables.CaughtUp, ...]),
        modules=tables.decode(attributes, names.MODULES, tables.ModuleTable),
        collective_totals=tables.decode(attributes, names.COLLECTIVE_TOTALS, tuple[tables.Collective, ...]),
        sensors=Sensors.of(rank),
    )


def _tail(root: SpanData, breakdown: Breakdown) -> Tail | None:
    samples = [span for span, part in breakdown.booked if span.phase == names.SAMPLE]
    if (slowest := max(samples, key=lambda span: span.seconds, default=None)) is None:
        return None
    inside: defaultdict[Part, float] = defaultdict(float)
    for span, part in breakdown.booked:
        if span.parent_id == slowest.span_id:
            inside[part] += span.seconds
    part, seconds = max(inside.items(), key=lambda item: item[1], default=(Part(names.SAMPLE), slowest.seconds))
    return Tail(slowest.seconds, root.number(names.SAMPLE_SECONDS) or 0.0, part, seconds)


def _crowding(rank: SpanData) -> Crowding:
    threads, cores = (int(rank.number(name) or 0) for name in (names.THREADS, names.CORES))
    return Crowding(threads, cores, rank.number(names.CPU_WAIT_SECONDS) or 0.0)


def is_work(span: SpanData, booked_to: Part) -> bool:
    """Return whether the span has tokens or FLOPs that count towards the step's."""
    return not _COUNTED.isdisjoint(span.attributes) and not is_evaluation(span, booked_to)


def _from_spans(breakdown: Breakdown) -> _Detail:
    waited: dict[int, float] = {}
    telling, passes, calls = [], [], []
    for span, part in breakdown.booked:
        if part is WAITING:
            waited[span.parent_id] = waited.get(span.parent_id, 0.0) + span.seconds
        elif part.phase in _SIGNS:
            passes.append(span)
        elif part.phase in _MAY_OVERLAP:
            calls.append((span, part))
        if not _TELLING.isdisjoint(span.attributes):
            telling.append((span, part))

    detail = _Detail(breakdown.seconds, {}, [], {})
    for span, part in telling:
        if is_work(span, part):
            detail.work.setdefault(part, Work()).count(span, waited.get(span.span_id, 0.0))
        if names.HIDDEN_WAITS in span.attributes:
            detail.hidden_waits.append(part)
        if names.SETTING in span.attributes and not is_evaluation(span, part):
            setting = str(span.attributes[names.SETTING])
            detail.settings[setting] = detail.settings.get(setting, 0.0) + span.seconds
    if len(passes) > 2 and len(passes := [span for span in passes if span.phase in _SIGNS]) > 2:
        passes.sort(key=lambda span: span.start)
        detail.passes = array("f", [_SIGNS[s.phase] * max(s.seconds - waited.get(s.span_id, 0), 1e-9) for s in passes])
    if calls:
        detail.reward, detail.scores = _sum_of_means(calls), _scores(calls)
        detail.overlapped = _overlapped(calls, detail.parts) if len(calls) > 1 else None
    return detail


def _sum_of_means(calls: list[tuple[SpanData, Part]]) -> float | None:
    """Add up the reward functions' mean scores. A function may have a span for each batch, or for each sample."""
    sums: defaultdict[Part, float] = defaultdict(float)
    counts: defaultdict[Part, float] = defaultdict(float)
    for span, part in calls:
        if (mean := _reward_in(span, names.REWARD_MEAN)) is not None:
            scores = max((span.number(names.REWARD_COUNT) or 1) - (span.number(names.REWARD_NONE) or 0), 1)
            sums[part] += mean * scores
            counts[part] += scores
    return sum(sums[part] / counts[part] for part in sums) if sums else None


def _scores(calls: list[tuple[SpanData, Part]]) -> dict[str | None, Scores] | None:
    found: defaultdict[str | None, list[Scores]] = defaultdict(list)
    for span, part in calls:
        if part.phase == names.REWARD and (scores := Scores.of(span)) is not None:
            found[part.target].append(scores)
    return {target: Scores.pooled(parts) for target, parts in found.items()} or None


def _reward_in(span: SpanData, attribute: str) -> float | None:
    """Return NaN for one that is not finite. Backends refuse such numbers, so it is recorded as a word."""
    return math.nan if span.attributes.get(attribute) in ("NaN", "Inf", "-Inf") else span.number(attribute)


def _overlapped(calls: list[tuple[SpanData, Part]], own: dict[Part, float]) -> dict[Part, float] | None:
    """Return each part's seconds in which another ran beside it, and which taking it away would not save."""
    changes = sorted((time, by, part.name) for span, part in calls for time, by in ((span.start, 1), (span.end, -1)))
    running: Counter[str] = Counter()
    alone: defaultdict[str, float] = defaultdict(float)
    before, has_overlap = 0, False
    for time, by, name in changes:
        if len(running) == 1:
            alone[next(iter(running))] += (time - before) / 1e9
        has_overlap |= len(running) > 1 and time > before
        before = time
        running[name] += by
        if not running[name]:
            del running[name]
    return {part: max(own.get(part, 0.0) - alone[part.name], 0.0) for _, part in calls} if has_overlap else None


def _from_summary(rank: SpanData, total: Work) -> _Detail | None:
    detail = _Detail({}, {}, [], {})
    for key, value in rank.attributes.items():
        if key.startswith(names.PHASE_SECONDS_PREFIX):
            detail.parts[Part.named(key.removeprefix(names.PHASE_SECONDS_PREFIX))] = rank.number(key) or 0.0
        elif key.startswith(names.PHASE_WORK_PREFIX) and isinstance(value, list):
            detail.work[Part.named(key.removeprefix(names.PHASE_WORK_PREFIX))] = _parse_work(value)
    if not detail.parts:
        return None
    generated = Work(tokens=rank.number(names.OUTPUT_TOKENS) or 0, prompt_tokens=total.prompt_tokens)
    generated.longest = total.longest
    total.tokens = (rank.number(names.REAL_TOKENS) or 0) / (rank.number(names.BATCH_RANKS) or 1)
    total.prompt_tokens = total.longest = total.decoded = total.decode_seconds = 0
    detail.work = detail.work or _work_from_totals(detail.parts, total, generated)
    return detail


def _parse_work(pairs: list[object]) -> Work:
    work = Work()
    for name, _, value in (str(pair).partition("=") for pair in pairs):
        if name in _WORK_FIELDS:
            with contextlib.suppress(ValueError):
                setattr(work, name, float(value))
    return work


def _work_from_totals(parts: dict[Part, float], trained: Work, generated: Work) -> dict[Part, Work]:
    """Return the work by phase of a summary that has only the rank's totals. They fit a phase with one target."""
    work = {}
    for phase, totals in ((names.FORWARD, trained), (names.GENERATE, generated)):
        candidates = [part for part in parts if part.phase == phase]
        if len(candidates) == 1:
            seconds = parts[candidates[0]]
            work[candidates[0]] = counted = Work(1, seconds, totals.tokens, totals.padding)
            counted.prompt_tokens, counted.longest = totals.prompt_tokens, totals.longest
            counted.decode_seconds = seconds if totals.longest else 0
    return work


def _crash(rank: SpanData, breakdown: Breakdown) -> Crash | None:
    """Return the error that ended the step, followed down through the last child at each level that it ended.

    A role span never fails, since its errors go to the caller. There the search starts from a call that did.
    """
    spans, outer = [span for span, _ in breakdown.booked], []
    if rank.error is None:
        call = next((span for span in spans if span.phase == names.CALL_SPAN and span.error is not None), None)
        if call is None:
            return None
        rank, outer = call, [call.name]
    kind = rank.attributes.get(names.ERROR_TYPE, rank.error)
    failed = [span for span in spans if span.attributes.get(names.ERROR_TYPE, span.error) == kind]
    last_child = {span.parent_id: span for span in sorted(failed, key=lambda span: span.end)}
    path = [rank]
    while (child := last_child.pop(path[-1].span_id, None)) is not None:
        path.append(child)
    details = next((event.attributes for event in reversed(rank.events) if event.name == names.EXCEPTION), {})
    message, stack = details.get(names.EXCEPTION_MESSAGE), details.get(names.EXCEPTION_STACK)
    return Crash(str(kind), message, stack, [*outer, *(span.name for span in path[1:])])
