"""Decides which steps get a device profile, and names our phases inside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_train import names
from otel_train.clock import clock
from otel_train.devices import profiler
from otel_train.devices.clocks import excused
from otel_train.faults import contained, say_once, warn_once
from otel_train.record import layout
from otel_train.session.session import Session
from otel_train.settings import Settings
from otel_train.signal_safe import IgnoredWarnings
from otel_train.tracing.span import Span
from otel_train.tracing.trace import Trace

_AFTERMATH = (
    "A device profile was asked for. On CUDA, torch's profiler stays attached once it has run, which is reported to "
    "slow all later steps by 10 to 20%. Profile a short run, and take speeds from one that has no profile."
)


class _ProfilerWork:
    """A context manager around starting or stopping a profiler. It hides warnings, and books the time as ours.

    It is a class, since a signal's handler could leave a generator's context manager half entered, and Python discards
    what the next handler raises while it finalises that.
    """

    def __init__(self, session: Session) -> None:
        self.is_under_way = False
        self._session = session
        self._warnings = IgnoredWarnings()
        self._began = 0

    def __enter__(self) -> None:
        self._began, self.is_under_way = clock.nanoseconds(), True
        self._warnings.begin()

    def __exit__(self, *details: object) -> None:
        self.end()
        nanoseconds = clock.nanoseconds() - self._began
        self._session.background.charge(nanoseconds)
        excused.nanoseconds += nanoseconds  # The hook around this must not charge them again.

    def end(self) -> None:
        self._warnings.end()
        self.is_under_way = False


class Profiles:
    """Runs torch's profiler over the steps that were asked for, and stands aside for the user's own."""

    def __init__(self, settings: Settings, session: Session) -> None:
        self.capture: profiler.Capture | None = None
        self.is_expected = bool(settings.profile_steps)  # Whether a step to come may have one, or be disturbed by one.
        self._users = 0  # The user's own profilers that have started, also those still waiting or warming up.
        self._work = _ProfilerWork(session)
        self._settings = settings
        self._session = session
        self._asked = range(0)
        self._trace: Trace | None = None
        self._annotations: dict[Span, Any] = {}
        self._disturbed = False

    def step_began(self, trace: Trace) -> None:
        """Start a profile if this step is to have one. Call it whenever one `is_expected`, or has been requested."""
        assert trace.step is not None
        self.is_expected = True
        if steps := self._session.background.take_profile_request():
            first = trace.step + self._settings.profile_warmup
            self._asked = range(first, first + steps)
        self._trace = trace
        if self._work.is_under_way:  # A signal's handler has kept it from ending.
            self._work.end()
        if self.capture is None and (self._asked or self._settings.profile_steps):
            self._start(trace, trace.step)
        # Writing a profile out takes the start of the next step, which is thus no ordinary one either.
        if self.capture is not None or self._disturbed:
            trace.root.set_attribute(names.PROFILED, True)
        self._disturbed = False
        self.is_expected = bool(self.capture or self._settings.profile_steps) or trace.step < self._asked.stop

    def step_ended(self, *, last: bool = False) -> None:
        if self.capture is not None:
            if self.capture.warmup and not last:
                self._do_work("Advancing the profiler", self.capture.advance)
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
        if not self._work.is_under_way:
            self._users += 1
            if self.capture is not None:
                self._stand_aside()

    def user_profiler_stops(self) -> None:
        if not self._work.is_under_way:
            self._users = max(self._users - 1, 0)

    def abandon(self) -> None:
        self.capture = None

    def _stand_aside(self) -> None:
        warn_once("profiler", "The program runs its own profiler, so otel-train's stands aside while it does.")
        self.stop(keep=False)

    def _wanted(self, step: int) -> bool:
        ranks, rank = self._settings.profile_ranks, self._session.start().rank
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
            if trace.device.type == "cuda":
                say_once("profile", _AFTERMATH)
            capture = profiler.Capture(trace.device.type, ahead, self._settings)
            capture.start()
            self.capture = capture

        self._do_work("Starting the profiler", start)

    def _do_work(self, what: str, work: Callable[[], None]) -> None:
        """Do work on a profiler. An error in it costs only a warning."""
        with contained(what), self._work:
            work()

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

        self._do_work("Writing the profile", write)

    def _path(self, trace: Trace) -> Path:
        process = self._session.start()
        folder = self._session.background.folder or Path("otel-train-runs", process.run).absolute()
        return folder / layout.PROFILES / f"step-{trace.step}.rank-{process.rank}.{trace.ids[0] >> 96:08x}.json"
