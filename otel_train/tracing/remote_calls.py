"""Records the remote calls that reach this process, as Ray's tasks and actors get them.

A call that is made inside a step carries that step here. For as long as any such call is under way, this process has a
`role` span open in the step's trace, with the calls under it. So one `role` span covers several calls if they overlap,
and a step can have several `role` spans from one process. Between calls the process is idle.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from otel_train import names
from otel_train.clock import clock
from otel_train.phases import phases_where
from otel_train.tracing import context
from otel_train.tracing.span import Span
from otel_train.tracing.trace import Trace

if TYPE_CHECKING:
    from otel_train.tracing.recorder import Recorder

_INHERITED = phases_where(lambda phase: phase.covers_remote_calls)
_SHORTEST = 10_000_000  # Nanoseconds. A shorter call outside any step, or a shorter empty `role` span, is dropped.
_DEVICE_PATIENCE = 0.005


class Caller(NamedTuple):
    """The caller's step and span, which a remote call carries. It travels as a plain tuple."""

    trace_id: int
    span_id: int
    step: int
    phase: str | None
    target: str | None
    is_for_sample: bool  # Such calls come in thousands, and get no span of their own.


_caller: ContextVar[Caller | None] = ContextVar("otel_train.caller", default=None)


class RemoteCalls:
    """The remote calls that this process is serving. They may overlap, on threads or in asyncio tasks."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._lock = threading.RLock()
        self._open = 0
        self._in_steps = 0
        self._outside_steps: set[Span] = set()  # The spans of the calls that are in no step.
        self._idle: Span | None = None  # The wait between two calls, in an own step that goes on over several.

    def caller(self) -> Caller | None:
        """Return what a remote call that is made from here should carry, or None outside any step."""
        inner = self._recorder.current()
        if inner is None or inner.trace is None or inner.trace.step is None:
            return _caller.get()
        around, span = [], inner
        while span.parent is not None:
            around.append(span)
            span = span.parent
        phases = [span for span in around if span.phase == names.EVAL] + [s for s in around if s.phase in _INHERITED]
        phase, target = (phases[0].phase, phases[0].target) if phases else (None, None)
        given = _caller.get()
        is_for_sample = any(span.phase == names.SAMPLE for span in around) or bool(given and given.is_for_sample)
        return Caller(inner.trace.ids[0], inner.span_id, inner.trace.step, phase, target, is_for_sample)

    @contextlib.contextmanager
    def serving(self, name: str, caller: Caller | None) -> Iterator[None]:
        """Record the block as one remote call: in its caller's step if it has one, and otherwise on its own."""
        span, token = Span(names.CALL_SPAN, name), _caller.set(caller)
        try:
            with self._busy() as leads:
                if caller is None or leads:
                    yield from self._outside_step(span)
                else:
                    yield from self._in_step(None if caller.is_for_sample else span, caller)
        finally:
            _caller.reset(token)

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        """Record the block as one trajectory, in a task that a remote call has started and may have left running."""
        if (caller := _caller.get()) is None:
            yield
        else:
            with self._busy():
                yield from self._in_step(Span(names.SAMPLE), caller)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[bool]:
        """Count the process as busy during the block, and yield whether it is in the middle of its own steps."""
        steps = self._recorder.steps
        with self._lock:
            idle, self._idle = self._idle, None
            if idle is not None:
                idle.end()
            leads = bool(steps.trainers) or (
                idle is None and steps.trace is not None and not steps.trace.serves_remote_calls
            )
            self._open += 1
        try:
            yield leads
        finally:
            with self._lock:
                self._open -= 1
                if not self._open:
                    self._fall_idle()

    def _fall_idle(self) -> None:
        recorder, steps = self._recorder, self._recorder.steps
        if steps.trainers or (steps.trace is not None and not recorder.on_training_thread()):
            return  # It trains in the background.
        failure = steps.final_failure()
        if steps.trace is not None and not steps.updated_at and failure is None:
            self._idle = Span(names.WAIT, names.IDLE)
            recorder.open(self._idle, steps.trace.root)
            self._idle.set_attribute(names.FOR_CALL, True)
        else:
            steps.end(failure)
        recorder.timing.wait(clock.seconds() + _DEVICE_PATIENCE)  # Nothing reads the device while it is idle.
        recorder.session.fall_idle(failure)

    def _outside_step(self, span: Span) -> Iterator[None]:
        """Record a call that is in no caller's step. Its span is not made current, so steps can begin inside it."""
        recorder = self._recorder
        if recorder.steps.trace is None:
            recorder.session.start()
            context.detach(span.__enter__())
            self._outside_steps.add(span)
            recorder.steps.before_next = self._discard_outside_steps
        if (
            (trace := span.trace or recorder.steps.trace) is not None
            and self._open == 1
            and recorder.on_training_thread()
        ):
            recorder.session.background.call_began(trace)
        try:
            yield
        except BaseException as error:
            span.__exit__(None, error, None)
            raise
        finally:
            self._outside_steps.discard(span)
            if clock.nanoseconds() - span.started < _SHORTEST:
                recorder.discard(span)
            span.end()

    def _discard_outside_steps(self) -> None:
        """Discard the spans of the calls outside any step. A call in which a step begins is the training loop."""
        self._recorder.steps.before_next = None
        while self._outside_steps:
            self._recorder.discard(self._outside_steps.pop())

    def _in_step(self, span: Span | None, caller: Caller) -> Iterator[None]:
        with self._lock:
            trace = self._enter_role_span(caller)
            self._in_steps += 1
        try:
            with contextlib.ExitStack() as spans:
                if span is not None:
                    self._recorder.open(span, trace.root)
                    context.attach(span)
                    spans.push(span)
                if caller.phase is not None:
                    spans.enter_context(Span(caller.phase, caller.target))
                yield
        finally:
            with self._lock:
                self._in_steps -= 1
                if not self._in_steps:
                    self._leave_role_span()

    def _enter_role_span(self, caller: Caller) -> Trace:
        """Count the call in the open `role` span, and return its trace. A call from a newer step opens a new one."""
        steps = self._recorder.steps
        trace = steps.trace
        if trace is None or not trace.serves_remote_calls or caller.step > (trace.step or 0):
            trace = steps.begin_role_span(caller.step, caller.trace_id, caller.span_id)
        else:
            trace.has_overlapping_calls = True
        trace.root.set_attribute(names.CALL_COUNT, (trace.root.attributes or {}).get(names.CALL_COUNT, 0) + 1)
        return trace

    def _leave_role_span(self) -> None:
        """End the `role` span now that its last call has returned. Drop it if it is short and has no children."""
        steps = self._recorder.steps
        if (trace := steps.trace) is not None and trace.serves_remote_calls:
            steps.end(keep=len(trace.spans) > 1 or clock.nanoseconds() - trace.root.started >= _SHORTEST)

    def finish(self, timeout: float) -> None:
        """End any step that is waiting for a call or serving one, and flush. The process is about to be ended."""
        with self._lock:
            idle, self._idle = self._idle, None
            if idle is not None:
                self._recorder.discard(idle)
            if idle is not None or self._in_steps:
                self._recorder.steps.end()
        self._recorder.flush(timeout)
