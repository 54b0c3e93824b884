"""Decides which steps get a device profile, and names our phases inside it."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_train import names
from otel_train.clock import clock
from otel_train.devices import profiler
from otel_train.devices.clocks import excused
from otel_train.faults import contained, warn_once
from otel_train.settings import Settings
from otel_train.tracing.run import Run
from otel_train.tracing.span import Span, Step
from otel_train.tracing.trace import Trace

Receiver = Callable[[list[profiler.Operator]], None]


class Profiles:
    """Runs torch's profiler over the steps that were asked for, and stands aside for the user's own."""

    def __init__(self, settings: Settings, run: Run) -> None:
        self.capture: profiler.Capture | None = None
        self._users = 0  # The user's own profilers that have started, also those still waiting or warming up.
        self._busy = False  # While we are the ones starting or stopping one.
        self._settings = settings
        self._run = run
        self._asked = range(0)
        self._trace: Trace | None = None
        self._annotations: dict[Span, Any] = {}
        self._disturbed = False
        self._operators: tuple[profiler.HostCapture, Receiver] | None = None

    def capture_operators(self, trace: Trace, receive: Receiver) -> None:
        """From now until `end_operators` or the step's end, unless any other profiler is at work or starts."""

        def start() -> None:
            if not profiler.is_running():
                trace.root.set_attribute(names.PROFILED, True)
                self._operators = profiler.HostCapture(), receive
                self._operators[0].start()

        if self.capture is None and not self._users and not trace.device.capturing():
            self._drive("Counting operators", start)

    def end_operators(self, *, keep: bool = True) -> None:
        """The capture is let go only once it has stopped: a profiler that is left running can crash the exit."""
        if self._operators is None:
            return
        capture, receive = self._operators

        def stop() -> None:
            if (operators := capture.stop()) is not None and keep:
                receive(operators)

        self._drive("Counting operators", stop)
        self._operators = None

    def step_began(self, trace: Trace) -> None:
        assert trace.step is not None
        if steps := self._run.take_profile_request():
            first = trace.step + self._settings.profile_warmup
            self._asked = range(first, first + steps)
        self._trace = trace
        if self._operators is not None:  # A signal's handler has interrupted the last step's ending.
            self.end_operators(keep=False)
        if self.capture is None and (self._asked or self._settings.profile_steps):
            self._start(trace, trace.step)
        # Writing a profile out takes the start of the next step, which is thus no ordinary one either.
        if self.capture is not None or self._disturbed:
            trace.root.set_attribute(names.PROFILED, True)
        self._disturbed = False

    def step_ended(self, trace: Trace, last: bool = False) -> None:
        if self._operators is not None:
            self.end_operators(keep=trace.root.failure is None)
            self._disturbed = not isinstance(trace.root, Step)  # A detected step ends once the next has begun.
        if self.capture is not None:
            if self.capture.warmup and not last:
                self._drive("Advancing the profiler", self.capture.advance)
            else:
                self.stop()

    def opened(self, span: Span) -> None:
        if span.thread is not None or self.capture is None or self.capture.warmup:
            return
        if span.phase == names.EVAL and not self._settings.profile_eval:
            self.stop()
        else:
            self._annotations[span] = profiler.annotation(names.span_name(span.phase, span.target))
            self._annotations[span].__enter__()

    def closed(self, span: Span) -> None:
        if (annotation := self._annotations.pop(span, None)) is not None:
            annotation.__exit__(None, None, None)

    def user_profiler_starts(self) -> None:
        if not self._busy:
            self._users += 1
            self.end_operators(keep=False)
            if self.capture is not None:
                self._stand_aside()

    def user_profiler_stops(self) -> None:
        if not self._busy:
            self._users = max(self._users - 1, 0)

    def abandon(self) -> None:
        self.capture = self._operators = None

    def _stand_aside(self) -> None:
        warn_once("profiler", "The program runs its own profiler, so otel-train's stands aside while it does.")
        self.stop(keep=False)

    def _wanted(self, step: int) -> bool:
        ranks, rank = self._settings.profile_ranks, self._run.start().rank
        chosen = ranks is None or any(rank in part for part in ranks)
        return step in self._asked or (chosen and any(step in part for part in self._settings.profile_steps))

    def _start(self, trace: Trace, step: int) -> None:
        ahead = next((n for n in range(self._settings.profile_warmup + 1) if self._wanted(step + n)), None)
        if ahead is None:
            return

        def start() -> None:
            if self._users or profiler.is_running():
                self._stand_aside()
                return
            capture = profiler.Capture(trace.device.type, ahead, self._settings)
            capture.start()
            self.capture = capture

        self._drive("Starting the profiler", start)

    def _drive(self, what: str, work: Callable[[], None]) -> None:
        """Do work on a profiler, with its warnings silenced and its time excused.

        This is no generator's context manager. A signal's handler could leave one half entered, and Python discards
        what the next handler raises while it finalises that.
        """
        began = clock.nanoseconds()
        try:
            self._busy = True
            with contained(what), warnings.catch_warnings():
                # To put a filter first, Python catches ValueError, even one from a signal's handler.
                warnings.resetwarnings()
                warnings.simplefilter("ignore", append=True)
                work()
        finally:
            self._busy = False
            excused.nanoseconds += clock.nanoseconds() - began

    def stop(self, keep: bool = True) -> None:
        capture, trace, self.capture = self.capture, self._trace, None
        if capture is None or trace is None:
            return
        self._disturbed = True

        def write() -> None:
            for span in reversed(list(self._annotations)):
                self.closed(span)
            path = self._path(trace) if keep and not capture.warmup and trace.step is not None else None
            operators = capture.finish(path)
            if path is not None:
                trace.root.set_attributes({names.PROFILE_PATH: path, names.PROFILE_OPERATORS: operators or None})

        self._drive("Writing the profile", write)

    def _path(self, trace: Trace) -> Path:
        process = self._run.start()
        folder = self._run.folder or Path("otel-train-runs", process.run).absolute()
        return folder / "profiles" / f"step-{trace.step}.rank-{process.rank}.{trace.trace_id >> 96:08x}.json"
