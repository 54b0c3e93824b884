"""Ends one step and begins the next."""

import hashlib
import os
from collections.abc import Callable
from threading import get_ident

from otel_train import names
from otel_train.clock import clock
from otel_train.devices.clocks import Mark
from otel_train.faults import missing, pass_on_interruption, report, warn_once
from otel_train.phases import NON_TRAINING
from otel_train.record.spans import Attributes
from otel_train.record.state import COLLECTIVES, EXIT, ORDINAL, OUTPUT, RUNNING, STEP
from otel_train.session.session import Session
from otel_train.settings import Settings
from otel_train.tape.errors import Failure
from otel_train.tape.tape import TimedStep
from otel_train.tracing import pools
from otel_train.tracing.profiles import Profiles
from otel_train.tracing.span import Span, Step
from otel_train.tracing.steps import tails
from otel_train.tracing.steps.budget import Budget, Pace
from otel_train.tracing.steps.trainings import Trainings
from otel_train.tracing.timing import Timing
from otel_train.tracing.trace import Trace
from otel_train.tracing.traces import Traces, random_ids

_SOME_PASSES, _MANY_PASSES = 3, 50
_ABOUT_EVERY = 256  # Steps, so that what the size cap leaves of a run still describes it.
_MUCH_MEMORY = 128 * 2**20


class Steps:
    """The process's steps. They are marked by the user's `step()`, or else by a trainer, or else by the detector."""

    def __init__(
        self, settings: Settings, traces: Traces, timing: Timing, session: Session, profiles: Profiles
    ) -> None:
        self.trace: Trace | None = None  # The open step's trace.
        self.manual = False
        self.trainers = 0
        self.detecting = True  # Whether neither of those two marks the steps.
        self.updates = 0  # How many times this process has updated weights.
        self.updated_at = 0  # How many spans the open step had at its last update, or 0 before its first.
        self.due = False  # Whether the next span of a plain loop may begin a step.
        self.is_complete = False  # Whether it surely will, since all the open step's optimizers have stepped.
        self.skips_detail = False  # Whether the open step lacks detail, and no call can begin the next.
        self.is_bare = False  # Whether it lacks detail, and has had no span all the same.
        self.evaluates_often = False  # Whether a plain loop has evaluated in both of the last steps with detail.
        self.next_without_detail = 0  # How many steps after the open one are known to go without detail.
        self.trainings = Trainings()
        self.before_next: Callable[[], None] | None = None  # It is called before a step of this process's own.
        self._traces = traces
        self._timing = timing
        self._session = session
        self._profiles = profiles
        self._state_file = session.state_file
        self._pace = Pace()
        self.budget = Budget(settings, session.background.cost, self._pace)
        self._job = ""
        self._number = 0
        self._repeats = 0
        self._ordinal = 0
        self._charged = 0
        self._update_time = 0
        self._training = 1  # The training that made the last update.
        self._output: str | None = None  # The digest of the trainer's output folder, until a step has recorded it.
        self._about: Attributes = {}
        self._about_due = 0  # The ordinal of the next step to carry that. It is 0 until a training's first step ends.
        self._has_been_led = False
        self._has_evaluated = False  # In the last step with detail.
        self._idle_passes = 0
        self._hurried_at = 0  # Bytes of host memory.
        self._last_failure: Failure | None = None
        self._previous: list[Span] = []  # The spans of the last step with detail before the open one.

    @property
    def has_led(self) -> bool:
        """Return whether the process has begun a step of its own, and not only served another's."""
        return self._ordinal > 0

    def expect_step(self, due: bool) -> None:
        self.due = due
        self.skips_detail = not due and self.trace is not None and self.trace.lacks_detail
        if due and self.trace is None:
            self._timing.train_on_this_thread()  # Ray, for one, trains off the main thread.

    def resume_at(self, steps_done: int) -> None:
        """Continue a plain loop's step numbers from the checkpoint that it has loaded."""
        if self.detecting and self.trace is None:
            self._number = steps_done

    def weights_updated(self, *, completes_step: bool = False) -> None:
        """Note an update. A plain loop's next step may then begin, and surely will if the update `completes_step`."""
        self.updates += 1
        self._training, self._update_time = self.trainings.current, clock.nanoseconds()
        self.trainings.updated.add(self._training)
        self.updated_at = len(self.trace.spans) if self.trace else 0
        if self.detecting and self.trace is not None:
            self.due, self.skips_detail = True, False
            self.is_complete |= completes_step

    def mention_if_none(self, *, at_end: bool) -> None:
        """Warn if the program runs backward and no step is ever seen. Call it at each backward pass, and at the end.

        A program with an optimizer may be accumulating gradients, so it is warned only at the end.
        """
        if self.updates or not self.detecting or self._has_been_led:
            return
        self._idle_passes += not at_end
        is_clear = self._idle_passes >= _MANY_PASSES and not self.trainings.has_optimizer
        if is_clear or (at_end and self._idle_passes >= _SOME_PASSES):
            warn_once(
                "no step",
                "No step was seen: the program runs backward, but no torch.optim.Optimizer has stepped, and no weight "
                "was seen to change. If it does update its weights, put `with otel_train.step():` around each step.",
            )

    def may_have_updated(self) -> None:
        """Count the open step as a whole one if it turns out to be the last, although no update has been seen."""
        self.updated_at, self._update_time = len(self.trace.spans) if self.trace else 0, clock.nanoseconds()

    def describe(self, about: Attributes) -> None:
        """Add to what the steps of this training say of it."""
        self._about = self._about | about

    def trainer_began(self, output_folder: str | None, about: Attributes) -> None:
        self._about, self._about_due, self._has_been_led = about, 0, True
        self._state_file.note_label(name=about.get(names.RUN_NAME), total_steps=None)
        if self.detecting:
            self.end()
            self.trainings.trainer_began()
            self._training = self.trainings.current
        if output_folder:
            self._output = hashlib.blake2b(os.fsencode(os.path.realpath(output_folder)), digest_size=7).hexdigest()
            self._state_file.update({OUTPUT: int(self._output, 16)})
        self.due, self.next_without_detail = False, 0
        self._session.start()  # Its line on stderr should not land in the trainer's progress bar.
        self.trainers, self.detecting = self.trainers + 1, False

    def plan(self, total_steps: object) -> None:
        """Note the number of the step at which the trainer means to end, if it knows one."""
        if type(total_steps) is int and total_steps > 0:
            self._state_file.note_label(total_steps=total_steps)

    def trainer_ended(self, failure: Failure | None) -> None:
        try:
            if not self.manual:
                self.end(failure)
                self._session.background.expect_no_progress()
                self._timing.poll()
        finally:
            self._state_file.note_label(total_steps=None)
            self.trainers -= 1
            self.detecting = not self.manual and not self.trainers

    def begin(self, number: int | None = None, since: Span | None = None) -> None:
        """End the open step and begin the next at the same instant: now, or back when `since` opened."""
        if self.manual:
            return
        if self.trace is not None and number == self.trace.step and not self.updated_at:
            return  # Gradients are accumulating, or the data ran out and the next epoch supplies this step.
        may_roll = self.next_without_detail and since is None and number in (None, self._number + 1)
        if not (may_roll and self.roll_over()):
            self._open(Span(names.RANK_SPAN), number, since)

    def span_recorded(self) -> None:
        """Note that the open step has a span, although it lacks detail."""
        self.is_bare = False

    def roll_over(self) -> bool:
        """Begin the next step in the open one's trace, if neither has anything to record but its times.

        Return whether that was so. Nearly all very short steps begin here, so this makes no object.
        """
        trace, session, now = self.trace, self._session, clock.nanoseconds()
        if trace is None or not self.next_without_detail or not self.is_bare or now > trace.late_at:
            return False
        if session.background.profile_request or not session.is_settled or get_ident() != trace.thread:
            return False
        root, device, number = trace.root, trace.device, self._number
        mark = None if device.clock is None else device.mark()
        session.tape.timed_steps += number, self._training, device, root.started, now, root.start_mark, mark
        root.started, root.start_mark, trace.late_at = now, mark, now + self._pace.late_after
        trace.step = self._number = number + 1
        self._ordinal += 1
        self.next_without_detail -= 1
        self.updated_at, self.due, self.is_complete, self.skips_detail = 0, False, False, True
        self._state_file.step_began(number + 1, self._ordinal, now)
        return True

    def end(self, failure: Failure | None = None, *, keep: bool = True) -> None:
        """End the open step, with none to follow it."""
        trace, tail = self.trace, None
        if trace is None:
            return
        is_detected = not isinstance(trace.root, Step) and not trace.serves_remote_calls
        if is_detected and failure is None and not self.updated_at:
            self._turn_into_tail(trace)
        if is_detected and failure is None and (len(trace.spans) > 1 or trace.lacks_detail):
            tail = self._split_off_tail(trace)
            self._close_with_last_span(trace)
            self._profiles.step_ended(last=True)
        else:
            self._profiles.step_ended(last=not self.manual)  # Inside the step, where its time is booked as ours.
            self._close(trace, clock.nanoseconds(), self._mark(trace), failure)
        if trace.lacks_detail:
            keep = self._stands_out(trace)
        self._traces.close(trace, keep=keep)
        if tail is not None:
            self._traces.close(tail)
        self._state_file.write()  # The file gets the count of spans that are now on the tape.
        self.due, self.next_without_detail, self._previous = self.detecting, 0, []

    def final_failure(self) -> Failure | None:
        """Return the error after which nothing more was trained, if any. A program may catch it only to log it."""
        if self.trace is None:
            return self._last_failure
        return max((span for span in self.trace.spans if span.thread is None), key=lambda span: span.ended).failure

    def open_manual(self, root: Step) -> bool:
        """Begin a step that the user marks. Return False if it is ignored, as inside another step or a remote call."""
        if self.trace is not None and self.trace.serves_remote_calls:
            return False
        outer = self.trace.root if self.trace else None
        # If one `with` statement is entered twice, it was left between: a signal's handler raised before we heard.
        if isinstance(outer, Step) and outer.recorder is not None and outer.site != root.site:
            warn_once("nested step", "step() inside step() does nothing. Use span() for the inner one.")
            return False
        self.end()
        self.manual, self.detecting, self.due = True, False, False
        self._open(root, _whole_number(root.number), None)
        return True

    def close_manual(self, root: Step, failure: Failure | None) -> None:
        root.recorder = None
        if self.trace is not None and root is self.trace.root:
            self.end(failure)

    def begin_role_span(self, number: int, trace_id: int, parent_id: int) -> Trace:
        """Open a `role` span for remote calls in another process's step, and return its trace.

        From then on, steps are no longer detected in this process.
        """
        self.end()
        self.manual, self.detecting, self.due = True, False, False
        self._timing.train_on_this_thread()
        self._timing.choose_device()
        process, state_file = self._session.start(), self._state_file
        root = Span(names.ROLE_SPAN, f"{process.role} {process.rank}")
        self.trace = trace = Trace(root, self._timing, self._session, (trace_id, parent_id))
        trace.step, trace.serves_remote_calls = number, True
        self._start(trace, None)
        trace.late_at = root.started + self._pace.late_after
        root.slot = state_file.opened(state_file.offset(names.ROLE_SPAN), root.started, True)
        collectives = state_file.words[COLLECTIVES] if number == self._number else 0
        state_file.update({STEP: number, ORDINAL: max(number, 1), COLLECTIVES: collectives, EXIT: RUNNING})
        self._number, self.updated_at, self._last_failure = number, 0, None
        self._session.background.step_began(trace)
        return trace

    def _open(self, root: Span, number: int | None, since: Span | None) -> None:
        old, session, timing, profiles = self.trace, self._session, self._timing, self._profiles
        if old is None or old.thread != get_ident() or not session.is_settled or self.before_next:
            self._take_up_training()
        process = session.process
        assert process is not None
        number = self._number + 1 if number is None else number
        self._repeats += number <= self._number  # A second train(), or a step done again, must not reuse an id.
        self._number, self._ordinal = number, self._ordinal + 1
        without_detail = self.budget.steps_without_detail(self._ordinal, number, self._job)
        # The processes that serve a driver cannot be told to go without, and a first step describes its training.
        if process.role == names.DRIVER or (old is None and not self._about_due):
            without_detail = 0
        if not without_detail and not timing.stays_on_cpu:
            timing.choose_device()

        trace = Trace(root, timing, session)
        trace.step, trace.process, trace.repeats, root.target = number, process, self._repeats, str(process.rank)
        self._start(trace, since)
        if self._output is not None:
            root.set_attribute(names.OUTPUT_DIGEST, self._output)
            self._output = None
        if old is not None:
            if not old.lacks_detail:
                self.evaluates_often = self._has_evaluated and old.has_evaluation
                self._previous, self._has_evaluated = old.spans, old.has_evaluation
            self._close(old, root.started, root.start_mark if old.device is trace.device else None, None)
            if profiles.capture is not None:
                profiles.step_ended()
            self._traces.close(old, keep=not old.lacks_detail or self._stands_out(old))
        trace.late_at = root.started + self._pace.late_after
        self.trace, self.updated_at, self.due, self._last_failure = trace, 0, False, None
        self._state_file.step_began(number, self._ordinal, clock.nanoseconds())
        if profiles.is_expected or session.background.profile_request:
            profiles.step_began(trace)
        self.skips_detail = trace.lacks_detail = without_detail > 0 and profiles.capture is None
        self.is_bare = trace.lacks_detail and since is None
        self.next_without_detail = without_detail - 1 if trace.lacks_detail and not profiles.is_expected else 0
        session.background.step_began(trace)

    def _take_up_training(self) -> None:
        """Do what a step needs only if it does not simply follow another."""
        if self.before_next is not None:
            self.before_next()
        self._timing.train_on_this_thread()
        self._job = self._session.start().attempt
        if not self._ordinal:
            pools.rest_between_tasks()

    def _stands_out(self, trace: Trace) -> bool:
        """Return whether a step without detail gets a span all the same. If not, put its times on the tape.

        It does if it was slow, has failed, or has time that is no training and that the steps with detail do not stand
        for. Only a step with a span keeps its stacks.
        """
        root = trace.root
        if root.ended > trace.late_at or root.failure is not None:
            return True
        if (trace.has_evaluation and not self.evaluates_often) or any(one.phase in NON_TRAINING for one in trace.spans):
            return True
        if trace.step is not None:
            self._session.tape.timed_steps += TimedStep(
                trace.step, self._training, trace.device, root.started, root.ended, root.start_mark, root.end_mark
            )
        return False

    def _start(self, trace: Trace, since: Span | None) -> None:
        """Start the trace's root now, or back when `since` opened.

        That span and all after it then move to the trace.
        """
        root = trace.root
        root.trace, root.span_id = trace, self._traces.next_id()
        trace.spans.append(root)
        if since is None:
            root.start_mark = None if trace.device.clock is None else trace.device.mark()
            root.started = clock.nanoseconds()
        else:
            self._traces.left_open.pop(since.span_id, None)
            trace.adopt(since)

    def _mark(self, trace: Trace) -> Mark | None:
        return trace.device.mark() if self._timing.on_training_thread() else None

    def _close(self, trace: Trace, ended: int, mark: Mark | None, failure: Failure | None) -> None:
        root, session = trace.root, self._session
        self.trace = None
        self.is_complete = self.skips_detail = self.is_bare = False
        root.ended, root.end_mark = ended, mark
        root.failure = self._last_failure = failure
        self._pace.step_took(ended - root.started)
        root.attributes = attributes = root.attributes or {}
        attributes[names.COLLECTIVES], attributes[names.TRAINING] = self._state_file.words[COLLECTIVES], self._training
        if trace.lacks_detail:
            return
        if self._ordinal >= self._about_due and trace.step is not None:
            self._about_due = self._ordinal + _ABOUT_EVERY
            root.set_attributes(self._about | {names.MISSING: sorted(missing) or None})
        charged, self._charged = self._charged, session.hooks.nanoseconds
        attributes[names.OVERHEAD_SECONDS] = (self._charged - charged) / 1e9  # The export thread adds our threads'.
        if get_ident() != self._timing.thread:
            return
        try:
            attributes |= trace.device.memory()
            attributes[names.MEMORY_LIMIT] = trace.device.memory_limit
            attributes |= session.memory.reading()
            if allocated := attributes.get(names.MEMORY_ALLOCATED):
                session.memory.on_device.note(allocated, trace.device.memory_limit)
        except Exception as error:
            report("Reading memory", error)
        if attributes.get(names.HOST_MEMORY, 0) > self._hurried_at + _MUCH_MEMORY:
            self._hurried_at = attributes[names.HOST_MEMORY]
            session.tape.hurry.ring()  # At this pace the process may soon be killed, and these steps would say why.

    def _close_with_last_span(self, trace: Trace) -> None:
        """End the final step when its last span ended, since what comes after that is no longer training."""
        last = tails.last_span(trace.spans)
        trace.ends_with_span = True
        ended = max(last.ended, self._update_time) if trace.lacks_detail else last.ended
        self._close(trace, ended or clock.nanoseconds(), last.end_mark, None)

    def _split_off_tail(self, trace: Trace) -> Trace | None:
        """Move the work that follows the final step to a `tail` trace. Return that, or None if there is none."""
        first = tails.first_span_of_tail(trace, self.updated_at, self._update_time, self._previous)
        if first is None:
            return None
        tail = self._traces.outside_steps(Span(names.TAIL))
        self._start(tail, first)
        last = tails.last_span(tail.spans)
        tail.root.ended, tail.root.end_mark = last.ended or clock.nanoseconds(), last.end_mark
        return tail

    def _turn_into_tail(self, trace: Trace) -> None:
        """Turn a step that never updated any weights into a `tail` trace.

        It gets a random trace id and frees its step number, since other ranks may have no tail.
        """
        trace.root.phase, trace.root.target = names.TAIL, None
        trace.given_ids, trace.step = random_ids(), None
        self._number -= 1
        self._ordinal -= 1
        self._state_file.update({STEP: self._number})


def _whole_number(given: int | None) -> int | None:
    try:
        if given is None or abs(int(given)) < 2**62:
            return None if given is None else int(given)
    except (TypeError, ValueError, OverflowError) as error:
        pass_on_interruption(error)
    warn_once("step number", f"step() takes a whole number below 2**62, not this {type(given).__name__}.")
    return None
