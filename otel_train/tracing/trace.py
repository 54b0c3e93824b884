"""Collects the spans of one step on one rank, or of one piece of work outside any step."""

from collections import Counter
from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

from opentelemetry.trace import SpanContext, TraceFlags

from otel_train import names
from otel_train.devices.clocks import Mark
from otel_train.devices.device import Device
from otel_train.devices.readback import Late
from otel_train.phases import MODEL_PASSES, phases_where
from otel_train.session.session import Session
from otel_train.tape import values
from otel_train.tape.trace import MAX_SPANS, StampedTrace
from otel_train.tracing.span import Span

# Past the first limit, each name gets only a few more spans, so that a flood of one kind does not push out
# the optimizer's. Waits have their own, since they are merged before export.
FULL = 2000
MORE_PER_NAME = 200
MAX_WAITS = 50_000
_MAX_SUMMED = 300_000
_ESSENTIAL = phases_where(lambda phase: phase.runs_model or phase.is_update or phase.is_periodic)


class Timed(Protocol):
    """What a trace needs of the training thread's device."""

    device: Device

    def read(self, tensor: Any) -> Late: ...


class Trace(StampedTrace):
    """A stamped trace, with the methods by which the training thread fills and closes it."""

    root: Span
    spans: list[Span]
    closed = False
    has_evaluation = False  # Whether it has a span of a plain loop's evaluation.
    last_mark: Mark | None = None  # The device's newest mark when the trace closed.
    _extra: Counter[object] | None = None  # The spans past FULL, by name.

    def __init__(self, root: Span, timing: Timed, session: Session, ids: tuple[int, int] | None = None) -> None:
        self.root = root
        self.given_ids = ids
        self.device = timing.device
        self.thread = get_ident()
        self.spans = []
        self.late = []
        self.checked = []
        self._timing = timing
        self._session = session

    def has_room(self, span: Span, enclosing: Callable[[], Span | None]) -> bool:
        """Return whether a trace that has FULL spans can take this one too, and count it as dropped if not.

        `enclosing` returns the span of the phase around it.
        """
        if self.has_overlapping_calls and len(self.spans) < _MAX_SUMMED:
            return True
        if self._extra is None:
            self._extra = Counter()
        key = span.phase, None if span.phase == names.WAIT else span.target
        if self._extra[key] < self._limit(span, waits=self._extra[names.WAIT, None]):
            self._extra[key] += 1
            return True
        self.dropped += 1
        if span.phase in MODEL_PASSES and not self.lost_work:
            outer = enclosing()
            in_evaluation = outer is not None and outer.phase == names.EVAL
            self.lost_work = not in_evaluation and names.EVALUATION not in (span.given or ())
        return False

    def _limit(self, span: Span, waits: int) -> int:
        if span.phase == names.WAIT:
            return MAX_WAITS
        # A flood of distinct names must leave room for the phases that end a step.
        most = MAX_SPANS if span.phase in _ESSENTIAL else MAX_SPANS - 500
        return MORE_PER_NAME if len(self.spans) - waits < most else 0

    def read(self, tensor: Any) -> Late:
        """Start copying a tensor to the host. The trace is not exported until the copy has arrived."""
        late = self._timing.read(tensor)
        if not late.done:
            self.late.append(late)
        return late

    def hold(self, value: object) -> Any:
        return values.hold(value, self.read)

    def adopt(self, first: Span) -> None:
        """Move a span, and all that opened after it, from their trace to this one, which then starts with them."""
        old = first.trace
        assert old is not None
        at = old.spans.index(first)
        moved, old.spans[at:] = old.spans[at:], []
        self.late += old.late
        for span in moved:
            if span.parent is None or span.parent.trace is not self:
                span.parent = self.root
            if old.device is not self.device:
                span.start_mark = span.end_mark = None
            span.trace = self
        self.spans += moved
        self.root.started, self.root.start_mark = first.started, first.start_mark

    def settle(self) -> bool:
        """Return whether the device has caught up with the whole trace. If it has, mark the trace ready for export."""
        if (self.last_mark is None or self.last_mark.time is not None) and all(x.done for x in self.late):
            self.offset = self.device.clock.offset if self.device.clock else 0
        return self.offset is not None

    def context_of(self, span: Span) -> SpanContext:
        trace_id, _ = self.ids
        sampled = TraceFlags(TraceFlags.SAMPLED if self._session.background.samples(trace_id) else 0)
        return SpanContext(trace_id, span.span_id, is_remote=False, trace_flags=sampled)
