"""Says where a process is before its first step and after its last, and has it watched for a hang there."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from otel_train import names
from otel_train.clock import clock
from otel_train.monitor.signs import Signs
from otel_train.monitor.stacks import frames
from otel_train.monitor.thread import Monitor
from otel_train.record.process import Process
from otel_train.record.state import ORDINAL, PROGRESS
from otel_train.record.state_file import StateFile
from otel_train.session import kin
from otel_train.session.startup import Startup
from otel_train.tape.errors import Failure, failure_of

if TYPE_CHECKING:
    from otel_train.monitor.watchdog import Watchdog

_INTERVAL = 0.5


class OutsideSteps:
    """Keeps the stages in the state file. They are no spans, so that nothing of the program's becomes their child."""

    def __init__(self, state_file: StateFile, startup: Startup | None) -> None:
        self.startup = startup  # It is None once the start-up is over.
        self.is_watched = not kin.is_interactive() and not kin.is_rays_worker() and not frames.why_unsafe()
        self._state_file = state_file
        self._thread = threading.current_thread()
        self._watchdog: Watchdog | None = None
        self._places: list[tuple[str, int]] = []  # Outermost first, each with its slot in the state file.
        self._last_error: tuple[Failure, list[str]] | None = None  # With the places that it has passed.
        self._has_met_ranks = self._is_exiting = False
        if startup is not None:
            self._enter(names.STARTUP)

    def watch_with(self, watchdog: "Watchdog", process: Process) -> None:
        """Take the watchdog of a process that is now recorded, and arm it if the first step is still to come."""
        self._watchdog = watchdog
        if self.startup is not None and self.is_watched:
            self.startup.is_proven = True
            watchdog.watch_startup(self.startup.signs, (process.startup_ids[0], self.startup.span_id))

    def forget_watchdog(self) -> None:
        self._watchdog = None

    def stop_watching(self) -> None:
        """Watch only steps and remote calls from now on, since the process works for others or has others work."""
        if self.is_watched:
            self._disarm_from_startup()
            self._leave(0)
            self.is_watched = False

    def _disarm_from_startup(self) -> None:
        if self._watchdog is not None and self.startup is not None and self.is_watched:
            self._watchdog.signs = None
            self._watchdog.arm(False)

    # Before the first step.

    def is_starting_here(self) -> bool:
        """Return whether the first step is still to come, and this is the thread whose start-up is followed."""
        return self.startup is not None and threading.get_ident() == self._thread.ident

    def is_between_stages(self) -> bool:
        return self.is_starting_here() and self.startup is not None and self.startup.stamped.open is None

    @contextlib.contextmanager
    def stage(self, name: str, call: str, expected: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Mark a stage of the start-up. One inside its like, or inside a wait for other ranks, is part of that.

        An error of an `expected` type does not mark it as failed.
        """
        assert self.startup is not None
        stamped, failure = self.startup.stamped, None
        if stamped.stage_name in (name, *names.WAITING_STAGES):
            yield
            return
        if name == names.WAIT and not self._has_met_ranks:
            name, self._has_met_ranks = names.FIRST_COLLECTIVE, True
        if self._watchdog is not None and self.is_watched:
            self._watchdog.arm(True)
        if signs := self.startup.signs:
            signs.launcher = kin.parent_of_ranks() if call == names.JOINING else None
        stage = stamped.enter(name, call, clock.nanoseconds())
        try:
            with self._at(names.span_name(names.STARTUP, name), call if name in names.WAITING_STAGES else None):
                yield
        except BaseException as error:
            failure = None if issubclass(type(error), expected) else failure_of(error)
            raise
        finally:
            stamped.leave(stage, failure, clock.nanoseconds())
            if signs:
                signs.launcher = None

    def first_step_began(self, time: int) -> str:
        """End the start-up, and return its stacks."""
        assert self.startup is not None
        self._disarm_from_startup()
        self._leave(0)
        startup, self.startup = self.startup, None
        startup.finish(first_step=time)
        return startup.stacks

    # After the last.

    def training_ended(self) -> None:
        """Go on noting this rank's progress, which another rank may be waiting for."""
        if self._watchdog is not None and self._has_stepped() and self._watchdog.signs is None:
            self._watchdog.signs = Signs(self._thread)

    def _has_stepped(self) -> bool:
        return self.is_watched and self.startup is None and self._state_file.words[ORDINAL] > 0

    @contextlib.contextmanager
    def ending(self, target: str | None = None, *, waits_in: str | None = None) -> Iterator[None]:
        """Mark what a job does once it has trained, and watch it for a hang for that long."""
        watchdog = self._watchdog
        if watchdog is None or not self._has_stepped() or threading.current_thread() is not self._thread:
            yield
            return
        was_armed = watchdog.is_armed
        if was_armed and not self._places and target != names.LEAVING:
            yield  # It is between two steps.
            return
        try:
            with self._at(names.span_name(names.ENDING, target or names.WAIT), waits_in):
                self.training_ended()
                watchdog.arm(True)
                yield
        finally:
            watchdog.arm(was_armed)
            if was_armed and not self._places:
                watchdog.signs = None

    def look_for_exit(self) -> float:
        """Watch a program that has got to its end, where Python waits for its threads and runs its exit handlers."""
        watchdog = self._watchdog
        if watchdog is not None and self.is_watched and getattr(threading, "_SHUTTING_DOWN", False):
            main = threading.main_thread()
            if not self._is_exiting and watchdog.thread == main.ident:
                self._is_exiting = True
                self._enter(names.span_name(names.ENDING, names.EXIT))
                watchdog.arm(True)
            awaited = _awaited_thread()
            if self._is_exiting and (watchdog.signs is None or watchdog.signs.thread is not awaited):
                watchdog.signs = Signs(awaited)
        return _INTERVAL

    def stop(self, failure: Failure | None) -> None:
        """Leave in the state file only where the error struck that ends the process, if one does."""
        was_at = [names.STARTUP] if self.startup is not None else []
        if failure is not None and self._last_error is not None and _is_same(self._last_error[0], failure):
            was_at = self._last_error[1]
        self._leave(0, is_progress=False)
        if failure is not None:
            self._enter(*was_at, is_progress=False)
        if self.startup is not None:
            self.startup.finish(failure=failure)
        self._watchdog = self.startup = None

    def linger(self, watchdog: "Watchdog") -> None:
        """Watch what is left of the exit once the run is finished, such as the wait for child processes."""
        self._state_file.keep_until_exit()
        self._state_file.update({PROGRESS: clock.nanoseconds()})
        watchdog.outlive_the_export(Signs(threading.current_thread()))
        monitor = Monitor()
        monitor.watch("Watching the exit", watchdog.check)
        with contextlib.suppress(RuntimeError):  # Some releases of Python 3.12 start no thread at exit.
            monitor.start()

    def abandon(self) -> None:
        if self.startup is not None:
            self.startup.abandon()
        self._watchdog = self.startup = None

    # The state file's slots.

    @contextlib.contextmanager
    def _at(self, place: str, waits_in: str | None) -> Iterator[None]:
        """Be at this place for the length of the block. An error that leaves it is no progress."""
        depth = len(self._places)
        self._enter(place, *([names.span_name(names.WAIT, waits_in)] if waits_in else ()))
        if self._watchdog is not None and self.is_watched:
            self._watchdog.note_position(frames.of_thread(threading.get_ident()))
        try:
            yield
        except BaseException as error:
            failure = failure_of(error)
            if failure and not (self._last_error and _is_same(self._last_error[0], failure)):
                self._last_error = failure, [name for name, _ in self._places]
            self._leave(depth, is_progress=False)
            raise
        self._leave(depth)

    def _enter(self, *places: str, is_progress: bool = True) -> None:
        state_file = self._state_file
        for name in places if self.is_watched else ():
            self._places.append((name, state_file.opened(state_file.offset(name), clock.nanoseconds(), is_progress)))

    def _leave(self, depth: int, *, is_progress: bool = True) -> None:
        while len(self._places) > depth:
            self._state_file.closed(self._places.pop()[1], clock.nanoseconds(), is_progress)


def _awaited_thread() -> threading.Thread:
    """Return a thread that keeps the program from ending, or else the main thread."""
    main = threading.main_thread()
    return next((one for one in threading.enumerate() if not one.daemon and one is not main), main)


def _is_same(inner: Failure, outer: Failure) -> bool:
    """Return whether these are one error, as it was seen further in and further out."""
    return inner.type == outer.type and (inner.stack or "").split("\n")[-1] == (outer.stack or "").split("\n")[-1]
