"""Opens and closes spans. This is the hot path: it stamps, and leaves all else to the export thread."""

import contextlib
import sys
import threading
import traceback
from asyncio import _get_running_loop, current_task
from collections.abc import Iterator
from threading import get_ident
from types import FrameType
from typing import Any

from opentelemetry.context import Context

from otel_train import names, passive, privacy
from otel_train.clock import clock
from otel_train.devices.clocks import excused
from otel_train.faults import contained
from otel_train.phases import NON_TRAINING, STEP_PHASES
from otel_train.record.spans import Attributes
from otel_train.record.stacks import Code
from otel_train.record.state import COLLECTIVES, PROGRESS, RAN_OUT, TOTAL_COLLECTIVES
from otel_train.session.session import Session
from otel_train.settings import Settings
from otel_train.tape.collectives import CollectiveCall
from otel_train.tape.errors import Failure, failure_of
from otel_train.tracing import context, pools
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.labels import Labels
from otel_train.tracing.profiles import Profiles
from otel_train.tracing.remote_calls import RemoteCalls
from otel_train.tracing.span import Span, Step
from otel_train.tracing.steps.boundaries import Steps
from otel_train.tracing.steps.detector import STARTERS, Detector
from otel_train.tracing.steps.handover import Handover
from otel_train.tracing.timing import Timing
from otel_train.tracing.trace import FULL, MAX_WAITS, Trace
from otel_train.tracing.traces import Traces

_MAX_CHECKED = 8  # In a step.


class Recorder:
    """One run's tracing in one process. Spans and integrations tell it what happens, and it owns all the parts."""

    def __init__(
        self, settings: Settings, provider: Any = None, *, is_first: bool = False, is_forked: bool = False
    ) -> None:
        self.settings = settings
        self.session = session = Session(settings, provider, is_first=is_first, is_forked=is_forked)
        self.state_file = session.state_file
        self.timing = Timing(settings, session.wake, is_forked=is_forked)
        self.on_training_thread = self.timing.on_training_thread
        self.profiles = Profiles(settings, session)
        self._traces = Traces(self.timing, session)
        self.steps = Steps(settings, self._traces, self.timing, session, self.profiles)
        self.backward: Span | None = None  # The span of the backward pass that is under way.
        self.detector = Detector(self.steps)
        self.handover = Handover(self.steps, self.timing, self.state_file)
        self._labels = Labels(self.state_file)
        self.calls = RemoteCalls(self)

    def current(self) -> Span | None:
        """Return the span that would be the parent of one opened here, if there is any."""
        span: Span | None = context.variable.get().get(context.OURS)
        while span is not None and span.ended:
            span = span.parent
        step = self.steps.trace
        trace = span.trace if span else None
        # If a user's span wraps the whole loop, the parent is the step, not that span.
        if trace and not trace.closed and (step is None or trace is step or get_ident() != self.timing.thread):
            return span
        if self.backward is not None and get_ident() == self.timing.autograd_thread:
            return self.backward
        return step.root if step else None

    @never_compiled
    def enclosing(self) -> Span | None:
        """Return the innermost open span that is one of our phases, looking past any of the user's own."""
        span = self.current()
        while span is not None and span.phase not in STEP_PHASES:
            span = span.parent
        return span

    def in_training(self) -> bool:
        """Return whether torch's calls should get spans here. In a process that never trains, they do not."""
        steps = self.steps
        return steps.trace is not None or steps.due or steps.manual or self.current() is not None

    @never_compiled
    def open(self, span: Span, parent: Span | None = None) -> Span:
        """Start the span, make it the current one and return it. With `parent`, the current span stays as it is.

        If the span is not to be recorded, its `trace` stays None.
        """
        try:
            name, span.phase, span.target = self._labels.known[span.phase, span.target]
        except (KeyError, TypeError):
            name, span.phase, span.target = self._labels.admit(span.phase, span.target)
        thread, timing, steps, outer_context = get_ident(), self.timing, self.steps, context.variable.get()
        innermost: Span | None = outer_context.get(context.OURS)
        may_begin_step = steps.due and thread == timing.thread
        if may_begin_step and span.starts_step and span.phase in STARTERS and not (innermost and self.enclosing()):
            self.detector.starter_opens(span, innermost and self.current())
            may_begin_step = False
        step, is_evaluation = steps.trace, type(span.given) is dict and names.EVALUATION in span.given
        if step is not None and step.lacks_detail:
            # Goodput needs the time that is no training. And a span around the call that begins the next step belongs
            # to that step, which may have detail.
            if not (is_evaluation or span.phase in NON_TRAINING or (may_begin_step and not steps.next_without_detail)):
                return span
            steps.span_recorded()
        becomes_current = parent is None
        if becomes_current:
            if innermost is None and thread == timing.thread:
                parent = step.root if step else None
            elif innermost is not None and innermost.trace is step and not innermost.ended:
                parent = innermost
            else:
                parent = self.current()

        trace = parent.trace if parent is not None else self._open_trace(span)
        if trace is None or (len(trace.spans) >= FULL and not trace.has_room(span, self.enclosing)):
            return span
        if thread != timing.thread and thread != timing.autograd_thread:
            span.thread = threading.current_thread().name
        elif trace.device.clock is not None:
            span.start_mark = trace.device.mark()
        span.span_id = self._traces.next_id()
        span.started = now = clock.nanoseconds()
        span.trace, span.parent, span.recorder = trace, parent, self
        if becomes_current:  # This comes first, since the context is where `interrupted` finds a half-opened span.
            span.outer_context = outer_context
            context.variable.set(Context({**outer_context, context.CURRENT: span, context.OURS: span}))
        trace.spans.append(span)
        if parent is None:
            self._traces.left_open[span.span_id] = span
        span.slot = self.state_file.opened(name, now, span.thread is None)
        if span.given is not None:
            trace.has_evaluation |= is_evaluation
            span.set_attributes(span.given)
        if self.profiles.capture is not None:
            self.profiles.opened(span)
        if span.thread is not None or _get_running_loop() is not None:
            self._follow(span)
        return span

    @never_compiled
    def close(self, span: Span, error: BaseException | None = None) -> None:
        trace = span.trace
        assert trace is not None
        now = clock.nanoseconds()
        if span.start_mark is not None and self.on_training_thread():
            span.end_mark = trace.device.mark()
        if error is not None:
            span.failure = failure_of(error)
        span.ended, span.recorder = now, None
        if span.outer_context is not None:
            # Another thread or task may be closing the span, and then has a context of its own.
            if context.variable.get().get(context.OURS) is span or span in context.entered():
                context.variable.set(span.outer_context)
            span.outer_context = None
        if self.profiles.capture is not None:
            self.profiles.closed(span)
        if span.is_followed and (sampler := self.session.background.sampler):
            sampler.unfollow(span.span_id)
        slot, span.slot = span.slot, 0
        self.state_file.closed(slot, now, span.thread is None)
        if span.thread is None and self.timing.unsettled:
            self.timing.poll()
        if span is trace.root:
            self._traces.left_open.pop(span.span_id, None)
            self._traces.close(trace, keep=not span.exported)
            self.state_file.write()
        elif trace.closed:
            self._traces.left_open.pop(span.span_id, None)
            self.session.tape.append(trace, [span])

    def discard(self, span: Span) -> None:
        """Close the span and record nothing of it."""
        if span.recorder is self:
            span.exported = True
            self.close(span)

    def _follow(self, span: Span) -> None:
        """Have the sampler follow the span's thread or task, since time alone cannot tie its samples to the span."""
        task = current_task() if _get_running_loop() is not None else None
        if (sampler := self.session.background.sampler) and (
            span.thread is not None or task is not sampler.training_task
        ):
            span.is_followed = True
            sampler.follow(span.span_id, task)

    def _open_trace(self, root: Span) -> Trace | None:
        if not self.session.traces_lone_work():
            return None
        if get_ident() == self.timing.thread:
            self.timing.choose_device()
        return self._traces.outside_steps(root)

    def open_step(self, root: Step) -> None:
        began = clock.nanoseconds() - excused.nanoseconds
        root.site = _site_of(sys._getframe(2))
        if self.steps.open_manual(root):
            root.recorder = self
            context.attach(root)
        self.session.background.charge(clock.nanoseconds() - excused.nanoseconds - began)

    def close_step(self, root: Step, error: BaseException | None) -> None:
        began = clock.nanoseconds() - excused.nanoseconds
        if root.outer_context is not None:
            context.detach(root)
        self.steps.close_manual(root, failure_of(error))
        self.session.background.charge(clock.nanoseconds() - excused.nanoseconds - began)

    def phases_seen(self) -> set[str]:
        """Return the phases of all the spans that have opened in this process."""
        return {label.phase for label in list(self._labels.known.values())}

    def entered(self) -> Iterator[Span]:
        return context.entered()

    def interrupted(self, since: int, error: BaseException | None) -> None:
        """Close any spans that a hook has opened `since` it began, after an error has been raised inside it."""
        for span in list(context.entered()):
            if span.recorder is self and span.started >= since and not isinstance(span, Step):
                self.close(span, error)
        if self.backward is not None and self.backward.ended:
            self.backward_ended(None)

    # What integrations report.

    def use_device(self, spec: object, name: str | None = None, *, if_unknown: bool = False) -> None:
        """Note which device the model is on. With `if_unknown`, a device that was noted earlier is kept."""
        self.timing.use_device(str(spec), name, if_unknown=if_unknown)

    def collective_entered(self) -> None:
        words = self.state_file.words
        self.state_file.update({COLLECTIVES: words[COLLECTIVES] + 1, TOTAL_COLLECTIVES: words[TOTAL_COLLECTIVES] + 1})

    def collective_called(self, call: CollectiveCall) -> None:
        """Keep the call for the step's table of collectives."""
        if (trace := self.steps.trace) is not None and not trace.lacks_detail:
            if trace.collectives is None:
                trace.collectives = []
            if len(trace.collectives) < MAX_WAITS:
                trace.collectives.append(call)

    def data_fetched(self, *, ran_out: bool) -> None:
        """Note whether the latest fetch of training data found the data exhausted."""
        if ran_out != self.state_file.words[RAN_OUT]:
            self.state_file.update({RAN_OUT: ran_out})

    def note_open(self, phase: str, target: str) -> int:
        """Tell the state file of work whose span is made only afterwards, and return the slot to close."""
        label = self._labels.known.get((phase, target)) or self._labels.admit(phase, target)
        return self.state_file.opened(label.offset, clock.nanoseconds(), True)

    def made_progress(self) -> None:
        """Tell the watchdog that the job is moving, in work that gets no span of its own."""
        self.state_file.update({PROGRESS: clock.nanoseconds()})

    def extend(self, span: Span) -> None:
        """Move the end of a closed span to now, since its work has gone on."""
        if span.start_mark is not None and span.trace is not None:
            span.end_mark = span.trace.device.mark()
        span.ended = clock.nanoseconds()
        self.made_progress()

    def should_be_finite(self, what: str, tensor: Any) -> None:
        """Have the step marked if this tensor is NaN or infinite. It is read later, with no stall."""
        if (trace := self.steps.trace) is not None and not trace.lacks_detail and len(trace.checked) < _MAX_CHECKED:
            trace.checked.append((what, trace.read(tensor)))

    def entering(self, function: Any) -> None:
        """Note in the state file that the training thread is about to call this function.

        If the function keeps the GIL for good, no stack sample can say where the job is.
        """
        found = passive.function_behind(function)
        if found is not None and self.session.background.sampler and self.on_training_thread():
            code = passive.undecorated(found).__code__
            self.state_file.note_position(Code(*privacy.public_place(code, code.co_firstlineno)))

    def backward_began(self, span: Span) -> None:
        self.backward = span if span.trace else None

    def autograd_runs_here(self) -> None:
        self.timing.autograd_thread = get_ident()
        if sampler := self.session.background.sampler:
            sampler.autograd_runs_here()

    def backward_ended(self, outer: Span | None) -> None:
        """Note that a backward pass has ended. `outer` is the span of the pass around it, if there is one."""
        self.backward, self.timing.autograd_thread = outer, None

    @contextlib.contextmanager
    def led_by_trainer(self, output_folder: str | None, about: Attributes | None = None) -> Iterator[None]:
        """Within the block, begin steps only where the trainer says so. `about` has its name and settings."""
        self.detector = Detector(self.steps)
        self.steps.trainer_began(output_folder, about or {})
        pools.rest_between_tasks()  # The run has started, even if no step follows.
        failure = None
        try:
            yield
        except BaseException as error:
            failure = failure_of(error)
            raise
        finally:
            self.steps.trainer_ended(failure)

    # Coming to an end.

    def flush(self, timeout: float) -> bool:
        deadline = clock.seconds() + timeout
        if get_ident() == self.timing.thread and not _has_interrupted_recorder(sys._getframe(1)):
            if self.steps.is_complete:
                self.steps.end()
            if self.steps.trace is None:
                self.session.background.expect_no_progress()
            self.timing.wait(deadline)
        return self.session.flush(deadline)

    def rest(self, error: BaseException | None = None) -> None:
        """End the open step and write everything out. Until the next step, being killed counts as no crash."""
        failure = failure_of(error) or self.steps.final_failure()
        self.steps.end(failure)
        self.timing.wait(clock.seconds() + 1)
        self.session.rest(failure)

    def shutdown(self, failure: Failure | None = None, *, is_exit: bool = False, timeout: float = 2.5) -> None:
        start = clock.seconds()
        step, failure = self.steps.trace, failure or self.steps.final_failure()
        with contained("Ending the last step"):
            in_step = step.spans[1:] if step else []
            for span in [*reversed(in_step), *reversed(list(self._traces.left_open.values()))]:
                if span.recorder is self:
                    span.set_attribute(names.UNFINISHED, True)
                    self.close(span)
            self.steps.end(failure)
            self.steps.mention_if_none(at_end=True)
            self.timing.wait(start + timeout / 2)
        self.session.stop(start + timeout, failure, is_exit=is_exit)

    def abandon(self) -> None:
        """In a forked child, let go of the parent's device, files, threads and open spans without touching them."""
        self.timing.abandon()
        self.profiles.abandon()
        self.session.abandon()
        for span in [*context.entered(), *self._traces.left_open.values()]:
            if span.trace is not None:
                span.trace.closed = True
        if self.steps.trace is not None:
            self.steps.trace.closed = True


def _site_of(frame: FrameType) -> object:
    """Return what tells the `with` statement in this frame from any other, and from itself in a recursion."""
    depth, outer = 0, frame.f_back
    while outer is not None:
        depth, outer = depth + 1, outer.f_back
    return frame.f_code, frame.f_lasti, depth


def _has_interrupted_recorder(caller: FrameType) -> bool:
    """Return whether the caller is a signal's handler that has interrupted the recorder halfway through a change."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(caller))
    return any(module in (__name__, Steps.__module__) for module in modules)
