"""This process's part in a run. Nothing starts, and no file appears, until there is something to record."""

import importlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from otel_train import names, threads
from otel_train.clock import FOREVER, clock
from otel_train.faults import contained
from otel_train.monitor import memory
from otel_train.record import state
from otel_train.record.process import Process, ProcessKind
from otel_train.record.state_file import StateFile
from otel_train.session import identity, kin
from otel_train.session.background import Background, exit_of
from otel_train.session.naming import Naming
from otel_train.session.outside import OutsideSteps
from otel_train.session.startup import Startup
from otel_train.settings import Settings
from otel_train.tape.errors import Failure
from otel_train.tape.overhead import HookTime
from otel_train.tape.tape import MAX_HELD, Tape
from otel_train.tape.trace import StampedTrace

# Work outside any step waits for the ranks to agree on their run, but not for a process group that never comes.
_LONGEST_HOLD = 5.0
_EARLY_HOLD = 2.0  # A start-up is likewise recorded under an id of its own only if the group is this slow to come.


class Session:
    """Decides who the process is, and when its record begins and ends. The tape waits until the rank is known."""

    def __init__(self, settings: Settings, provider: Any, *, is_first: bool, is_forked: bool) -> None:
        """Prepare a run. If it `is_first` in its process, it counts from the process's start."""
        self.state_file = StateFile()
        self.tape = Tape(self.state_file)
        self.hooks = HookTime()
        self.memory = memory.HostMemory()
        self.process: Process | None = None
        self.is_settled = False  # Whether `process` is known, and is neither a guess nor out of date.
        self.world_size = 1
        root = settings.dir and settings.dir.absolute()
        # Taken once, so that a wall clock which steps cannot bend a duration or reorder spans.
        self._epoch = clock.wall_nanoseconds() - clock.nanoseconds()
        self._kind = ProcessKind.RANK
        self._naming = Naming(settings, root)
        self._is_forked = is_forked
        self._holds_main_work = False
        self._rest_patience = 2.0
        self._lock = threading.RLock()
        self._abandoned = False
        self._is_early = False  # Whether it is recorded only for its start-up, whose files go if `process` changes.
        self._created = clock.nanoseconds()
        startup = None
        if is_first or is_forked:
            with contained("Following the start-up"):
                startup = Startup(settings, self.state_file, self._start_early, is_fork=is_forked)
                if is_first:
                    startup.follow()
        self.outside = OutsideSteps(self.state_file, startup)
        self.background = Background(
            settings, provider, root, self._epoch, self.state_file, self.outside, self.hooks, self.memory
        )

    # Who the process is.

    @property
    def has_begun(self) -> bool:
        """Return whether there is more to record than a start-up."""
        return self.process is not None and not self._is_early

    @property
    def _born(self) -> int:
        """Return the wall clock's time at which the user's command started, or else this run."""
        startup = self.outside.startup
        return self._epoch + (startup.stamped.began if startup else self._created)

    def start(self) -> Process:
        """Return who this process is. Start recording first if that has not begun, or if its identity has changed."""
        if not self.is_settled:
            with self._lock:
                if not self.is_settled:
                    self._take_identity(self._naming.for_training(self.process, self._born))
        assert self.process is not None
        return self.process

    def prove_rank(self, *, joins: bool = False, position: tuple[int, int] | None = None) -> None:
        """Record the process from its start, since it does what a rank does.

        Any process that `joins` a group is one. `position` is the rank and world size that it was given for that.
        """
        startup = self.outside.startup
        if startup is None or self.has_begun or not self.outside.is_watched:
            return
        if not joins and (startup.is_proven or startup.is_fork or kin.may_be_a_helper()):
            return
        startup.is_proven, self._naming.joins_as = True, position
        startup.follow()
        if identity.awaits_group(position):
            importlib.import_module("otel_train.assembly.startup")  # A fork must not find another thread importing it.
            threads.start("hold", self._start_early_in_time)
        else:
            self._start_early()

    def _look_for_ranks(self) -> float:
        """Withdraw a process with no group whose child takes steps, as a sweep's driver."""
        if self.has_begun or self.outside.startup is None or identity.has_group():
            return FOREVER
        if kin.has_a_child_that_trains():
            threads.start("withdraw", self.withdraw)
            return FOREVER
        return 1.0

    def _start_early_in_time(self) -> None:
        clock.sleep(_EARLY_HOLD)
        self._start_early()

    def _start_early(self) -> None:
        with self._lock, contained("Recording the start-up"):
            if self.has_begun or self._abandoned or not self.outside.is_watched:
                return
            if self.tape.length:  # That must not go with the files of a provisional id.
                self._start_even_without_group()
            else:
                self._take_identity(self._naming.for_startup(self.process, self._born), is_early=True)

    def withdraw(self) -> None:
        """Remove the record of a start-up, since the process has turned out not to train."""
        with self._lock:
            if not self.has_begun and self.outside.startup is not None:
                self.outside.stop_watching()
                self._drop_record(with_folder=True)
                self._naming.withdraw(self.process)
                self.process, self.world_size, self._is_early = None, 1, False

    def become_worker(self, identify: Callable[[], Process]) -> None:
        """Make this process a worker, which may be ended whenever it is idle.

        `identify` is asked who the process is before its next step or remote call.
        """
        self._naming.of_worker, self._kind, self.is_settled = identify, ProcessKind.WORKER, False
        self.outside.stop_watching()

    def become_helper(self, process: Process, link: tuple[int, int] | None) -> None:
        """Make this process a helper of the rank that `process` describes. Its traces link to that rank's span."""
        self.outside.stop_watching()
        self.outside.abandon()
        self._kind = ProcessKind.HELPER
        with self._lock:
            self._take_identity(process, [link] if link else [])

    def update_identity(self, *, role: str | None = None, stage: int | None = None) -> None:
        """Set this process's role or pipeline stage from the next step on."""
        if self._naming.learn(role, stage):
            self.is_settled = False

    def _take_identity(self, process: Process, links: Sequence[tuple[int, int]] = (), is_early: bool = False) -> None:
        """Take on this identity, with new threads if it has changed."""
        is_new = process != self.process and not self._abandoned
        if process.role == names.DRIVER:
            self.outside.stop_watching()
        if is_new:
            if self._is_early:
                self._drop_record(with_folder=self.process is not None and self.process.run != process.run)
            elif self.background.pipeline is not None:
                # The guess was wrong. What it recorded stays, as a run of its own.
                self._close_record()
            with contained("Starting the export"):
                self.background.start(process, self._kind, links, self.tape, self._look_for_ranks)
        if (is_new or self._is_early) and not is_early:
            with contained("Starting the export"):
                self.background.announce(process, self._kind, was_early=self._is_early)
        self.process, self.world_size, self.is_settled = process, process.world_size, not is_early
        self._is_early = is_early

    def _close_record(self) -> None:
        self.background.stop(clock.seconds() + 2.5, None)
        self.state_file.restart()
        self.tape = Tape(self.state_file)

    def _drop_record(self, *, with_folder: bool) -> None:
        if self.background.pipeline is not None:
            local = self.background.pipeline.destinations.local
            self._close_record()
            if local is not None:
                local.discard(with_folder=with_folder)

    def prepare_for(self, trace: StampedTrace) -> None:
        """Start the run for a trace that is about to go on the tape, or else see that it does not wait for ever."""
        if self._abandoned:
            return
        if self.has_begun:
            if self._naming.is_guess and identity.is_settled():
                self.start()
        elif self._is_early or self._is_main_work(trace):
            if self._is_early or identity.is_settled() or self.tape.length + 1 >= MAX_HELD:
                self._start_even_without_group()
            elif not self._holds_main_work:
                self._holds_main_work = True
                threads.start("hold", self._end_hold_in_time)

    def worked_outside_steps(self, trace: StampedTrace) -> None:
        """Expect no first step of a process that has generated text without one, until it prepares for training."""
        if trace.root.phase == names.GENERATE and self.outside.startup is not None:
            self.background.expect_no_progress()

    def _is_main_work(self, trace: StampedTrace) -> bool:
        """Return whether the trace is reason enough to start a run. In a child process, only generation is."""
        is_child = self._is_forked or multiprocessing.parent_process() is not None
        return not is_child or trace.root.phase == names.GENERATE

    def _end_hold_in_time(self) -> None:
        clock.sleep(_LONGEST_HOLD)
        self._start_even_without_group()

    def _start_even_without_group(self) -> None:
        with self._lock, contained("Starting the run"):
            if not self.has_begun and not self._abandoned:
                is_guess = not identity.is_settled()
                self.start()
                self._naming.is_guess, self.is_settled = is_guess, not is_guess

    def traces_lone_work(self) -> bool:
        """Return whether a span outside any step gets a trace here. In a DataLoader's worker it does not."""
        data = sys.modules.get("torch.utils.data")
        return not self._abandoned and (data is None or data.get_worker_info() is None)

    def wake(self) -> None:
        self.tape.wake.ring()

    # Coming to an end.

    def flush(self, deadline: float) -> bool:
        if self._holds_main_work:
            self._start_even_without_group()
        if self.background.pipeline is None:
            return self.process is None  # Otherwise the export failed to start.
        return self.background.pipeline.flush(deadline)

    def rest(self, failure: Failure | None) -> None:
        self.background.expect_no_progress()
        if not self.flush(clock.seconds() + self._rest_patience):
            self._rest_patience = 0.05  # A dead collector must not slow every task.
        self.fall_idle(failure)

    def fall_idle(self, failure: Failure | None = None) -> None:
        """Mark the process as idle. Until its next step or call, standing still is no hang and being ended no crash."""
        self.outside.stop_watching()
        self.background.expect_no_progress()
        self.state_file.update({state.EXIT: exit_of(failure)})

    def stop(self, deadline: float, failure: Failure | None, *, is_exit: bool) -> None:
        try:
            startup = self.outside.startup
            if self._holds_main_work:
                self._start_even_without_group()
            elif not is_exit:
                self.withdraw()  # Tracing has been switched off, or set up anew, before there was any training.
            elif startup is not None and (startup.is_proven or startup.is_shown_by(failure)):
                self._start_early()
            watchdog = self.background.watchdog
            self.background.expect_no_progress()
            self.outside.stop(failure)
            if self.background.stop(deadline, failure) and is_exit:
                self.state_file.keep_exit_status()
                if watchdog is not None and failure is None and self.outside.is_watched:
                    self.outside.linger(watchdog)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Record nothing more, and let go of the files. That is all that a forked child, with no threads, must undo."""
        self._abandoned = True
        self.outside.abandon()
        self.state_file.release()
        self.background.abandon()
        self.tape.lose_reader()
        self._lock = threading.RLock()
