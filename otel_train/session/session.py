"""This process's part in a run. Nothing starts, and no file appears, until there is something to record."""

import importlib
import math
import multiprocessing
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_train import names, threads
from otel_train.assembly import stalls
from otel_train.assembly.pauses import Pauses
from otel_train.clock import FOREVER, clock
from otel_train.faults import contained, say
from otel_train.monitor import memory
from otel_train.monitor.sensors import DeviceSensors
from otel_train.monitor.stacks import frames
from otel_train.monitor.thread import Monitor
from otel_train.record import state
from otel_train.record.process import Process, ProcessKind
from otel_train.record.spans import Attributes
from otel_train.record.state_file import StateFile
from otel_train.record.summary import RankStep
from otel_train.session import identity, kin
from otel_train.session.naming import Naming
from otel_train.session.outside import OutsideSteps
from otel_train.session.startup import Startup
from otel_train.settings import Settings
from otel_train.tape.errors import Failure
from otel_train.tape.overhead import HookTime
from otel_train.tape.tape import MAX_HELD, Tape
from otel_train.tape.trace import StampedTrace

if TYPE_CHECKING:
    from otel_train.assembly.finish import Origin
    from otel_train.assembly.pipeline import Pipeline
    from otel_train.monitor.stacks.sampler import Sampler
    from otel_train.monitor.watchdog import Watchdog

# Work outside any step waits for the ranks to agree on their run, but not for a process group that never comes.
_LONGEST_HOLD = 5.0
_EARLY_HOLD = 2.0  # A start-up is likewise recorded under an id of its own only if the group is this slow to come.
_WORKERS = 16  # A worker does not know how many there are, and takes a share of the size cap as if there were these.


class Session:
    """Holds who the process is, its tape, and the threads behind it. The tape waits until the rank is known."""

    def __init__(self, settings: Settings, provider: Any, *, is_first: bool, is_forked: bool) -> None:
        """Prepare a run. If it `is_first` in its process, it counts from the process's start."""
        self.state_file = StateFile()
        self.tape = Tape(self.state_file)
        self.hooks = HookTime()
        self.memory = memory.HostMemory()
        self.process: Process | None = None
        self.is_settled = False  # Whether `process` is known, and is neither a guess nor out of date.
        self.world_size = 1
        self.folder: Path | None = None
        self.sampler: Sampler | None = None
        self.profile_request = 0  # The steps that `otel-train profile` has asked for.
        self._settings = settings
        self._provider = provider
        self._root = settings.dir and settings.dir.absolute()
        # Taken once, so that a wall clock which steps cannot bend a duration or reorder spans.
        self._epoch = clock.wall_nanoseconds() - clock.nanoseconds()
        self._pipeline: Pipeline | None = None
        self._watchdog: Watchdog | None = None
        self._monitor = Monitor()
        self._sensors = DeviceSensors()
        self._pauses = Pauses()
        self._stalls = stalls.Stalls()
        self._kind = ProcessKind.RANK
        self._naming = Naming(settings, self._root)
        self._is_forked = is_forked
        self._holds_main_work = False
        self._stepping_thread = 0
        self._rest_patience = 2.0
        self._lock = threading.RLock()
        self._abandoned = False
        self._origin: Origin | None = None
        self._is_early = False  # Whether it is recorded only for its start-up, whose files go if `process` changes.
        self._created = clock.nanoseconds()
        startup = None
        if is_first or is_forked:
            with contained("Following the start-up"):
                startup = Startup(settings, self.state_file, self._start_early, is_fork=is_forked)
                if is_first:
                    startup.follow()
        self.outside = OutsideSteps(self.state_file, startup)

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
            elif self._pipeline is not None:  # The guess was wrong. What it recorded stays, as a run of its own.
                self._close_record()
            with contained("Starting the export"):
                self._start_threads(process, links)
        if (is_new or self._is_early) and not is_early:
            with contained("Starting the export"):
                self._announce(process)
        self.process, self.world_size, self.is_settled = process, process.world_size, not is_early
        self._is_early = is_early

    def _announce(self, process: Process) -> None:
        """Say where the run goes. If the start-up was recorded, more libraries may have been loaded since then."""
        from otel_train.export.otlp import variables

        if self._origin is not None and self._is_early:
            self._origin.set_resource(variables.resource(process, self._about()))
        if self._pipeline is not None and process.rank == 0 and self._kind is ProcessKind.RANK:
            say(f"tracing run {process.run} to {self._pipeline.destinations.in_words()}")

    def _close_record(self) -> None:
        self._stop_threads(clock.seconds() + 2.5, None)
        self.state_file.restart()
        self.tape = Tape(self.state_file)

    def _drop_record(self, *, with_folder: bool) -> None:
        if self._pipeline is not None:
            local = self._pipeline.destinations.local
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
            self.expect_no_progress()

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

    # Its threads.

    def _start_threads(self, process: Process, links: Sequence[tuple[int, int]]) -> None:
        # Only now do the exporters load.
        from otel_train.assembly.finish import Origin
        from otel_train.assembly.pipeline import Pipeline
        from otel_train.assembly.startup import StartupWriter
        from otel_train.export.destinations import Destinations
        from otel_train.export.otlp import variables
        from otel_train.monitor.stacks.rate import Rate
        from otel_train.monitor.stacks.sampler import Sampler
        from otel_train.monitor.watchdog import Watchdog

        settings, state_file, tape, epoch = self._settings, self.state_file, self.tape, self._epoch
        self.folder = folder = self._root and self._root / process.run
        if settings.stacks_hz and not frames.why_unsafe() and self._kind is not ProcessKind.HELPER:
            self.sampler = Sampler(Rate(settings.stacks_hz, settings.budget_percent), state_file)
        resource, links = variables.resource(process, self._about()), [*links, *variables.launcher_links()]
        origin = Origin(process, resource, epoch, links, self.sampler, self._sensors, self._pauses, self._stalls)
        self._origin = origin
        self._pauses.listen()
        state_file.describe(process, epoch)

        cap = settings.record_mb * 2**20 / max(process.world_size, _WORKERS if self._kind is ProcessKind.WORKER else 1)
        destinations = Destinations(
            process, self._kind, origin.resource(), state_file, folder, cap, self._provider, tape.call_reader
        )
        self._monitor = monitor = Monitor()
        self._pipeline = Pipeline(tape, origin, destinations, self.hooks, monitor)
        self._pipeline.add_periodic_task(self.memory.measure_workers)
        self._pipeline.add_periodic_task(self._look_for_profile_request)
        if (startup := self.outside.startup) is not None and (startup.is_proven or not startup.is_fork):
            self._pipeline.add_periodic_task(StartupWriter(startup, origin, destinations).write)
        self._watchdog = Watchdog(
            process, state_file, settings.hang_seconds, epoch, destinations.local, destinations.announce, self.sampler
        )
        if self._kind is not ProcessKind.HELPER:
            self.outside.watch_with(self._watchdog, process)
            monitor.watch("Watching for a hang", self._watchdog.check)
            monitor.watch("Watching for the exit", self.outside.look_for_exit)
            if self.outside.startup is not None:
                monitor.watch("Looking for ranks", self._look_for_ranks)
        if self.sampler is not None:
            monitor.watch("Sampling stacks", self.sampler.sample)
        monitor.start()

    def _about(self) -> Attributes:
        about = identity.surroundings() | {names.HOST_MEMORY_LIMIT: memory.host_limit()}
        if math.isfinite(self._settings.budget_percent):
            about[names.BUDGET] = self._settings.budget_percent / 100
        if self._settings.stacks_hz and (why_off := frames.why_unsafe()):
            about[names.STACKS_OFF] = why_off
        return about

    def _stop_threads(self, deadline: float, failure: Failure | None) -> bool:
        """Stop the threads and note how the run ended. Return whether the record was closed by the deadline."""
        self._monitor.stop()
        self.outside.forget_watchdog()
        self.expect_no_progress()
        self._sensors.follow(None)
        self._pauses.stop()
        pipeline, sampler = self._pipeline, self.sampler
        self._pipeline = self._watchdog = self.sampler = None
        try:
            return pipeline is not None and pipeline.stop(deadline, failure.in_words() if failure else "")
        finally:
            self.state_file.update({state.EXIT: _exit_of(failure)})
            if sampler is not None:
                sampler.workers.close()

    # What the training thread tells and asks it.

    def traces_lone_work(self) -> bool:
        """Return whether a span outside any step gets a trace here. In a DataLoader's worker it does not."""
        data = sys.modules.get("torch.utils.data")
        return not self._abandoned and (data is None or data.get_worker_info() is None)

    def step_began(self, trace: StampedTrace) -> None:
        self._stepping_thread = trace.thread
        if self.outside.startup is not None:
            trace.startup_stacks = self.outside.first_step_began(trace.root.started)
        if trace.device.uuid != self._sensors.uuid and self._pipeline is not None:
            self._sensors.follow(trace.device.uuid)
        if self.sampler is not None:
            self.sampler.step_began(trace)
        if (watchdog := self._watchdog) is not None:
            watchdog.watched = trace
            if not watchdog.is_armed:
                watchdog.signs = None
                watchdog.arm(True)

    def call_began(self, trace: StampedTrace) -> None:
        """Mark the process as running and watch it for a hang, as it begins a remote call outside any step."""
        self.outside.stop_watching()
        self.state_file.update({state.EXIT: state.RUNNING})
        if (watchdog := self._watchdog) is not None:
            watchdog.watched = trace
            watchdog.arm(True)

    def expect_no_progress(self) -> None:
        """Stop sampling, and watching for a hang, until the next step or remote call."""
        if self._watchdog is not None:
            self._watchdog.arm(False)
            if self.world_size > 1:
                self.outside.training_ended()
        if self.sampler is not None:
            self.sampler.pause()

    def charge(self, nanoseconds: int) -> None:
        """Book this much time in a hook as tracing's cost, and as a stall if it held a step up for long."""
        self.hooks.nanoseconds += max(nanoseconds, 0)
        if nanoseconds >= stalls.SHORTEST and threading.get_ident() == self._stepping_thread:
            self._stalls.add(nanoseconds)

    def cost(self) -> float:
        """Return the seconds that tracing has taken so far, on all threads."""
        return self.hooks.nanoseconds / 1e9 + (self._pipeline.cpu_seconds if self._pipeline else 0.0)

    def finished_steps(self) -> list[RankStep]:
        return self._pipeline.finished_steps() if self._pipeline else []

    def samples(self, trace_id: int) -> bool:
        return self._pipeline is None or self._pipeline.destinations.selection.samples(trace_id)

    def share_record(self) -> float:
        """Give half of this process's size cap to a helper, and return the helper's OTEL_TRAIN_RECORD_MB."""
        local = self._pipeline and self._pipeline.destinations.local
        return local.halve_cap() * self.world_size / 2**20 if local else self._settings.record_mb

    def _look_for_profile_request(self) -> None:
        local = self._pipeline and self._pipeline.destinations.local
        if local and (steps := local.take_profile_request()):
            self.profile_request = steps

    def take_profile_request(self) -> int:
        """Return the number of steps that `otel-train profile` has asked for since the last call."""
        steps, self.profile_request = self.profile_request, 0
        return steps

    def wake(self) -> None:
        self.tape.wake.ring()

    # Coming to an end.

    def flush(self, deadline: float) -> bool:
        if self._holds_main_work:
            self._start_even_without_group()
        if self._pipeline is None:
            return self.process is None  # Otherwise the export failed to start.
        return self._pipeline.flush(deadline)

    def rest(self, failure: Failure | None) -> None:
        self.expect_no_progress()
        if not self.flush(clock.seconds() + self._rest_patience):
            self._rest_patience = 0.05  # A dead collector must not slow every task.
        self.fall_idle(failure)

    def fall_idle(self, failure: Failure | None = None) -> None:
        """Mark the process as idle. Until its next step or call, standing still is no hang and being ended no crash."""
        self.outside.stop_watching()
        self.expect_no_progress()
        self.state_file.update({state.EXIT: _exit_of(failure)})

    def stop(self, deadline: float, failure: Failure | None, *, is_exit: bool) -> None:
        try:
            startup = self.outside.startup
            if self._holds_main_work:
                self._start_even_without_group()
            elif not is_exit:
                self.withdraw()  # Tracing has been switched off, or set up anew, before there was any training.
            elif startup is not None and (startup.is_proven or startup.is_shown_by(failure)):
                self._start_early()
            watchdog = self._watchdog
            self.expect_no_progress()
            self.outside.stop(failure)
            if self._stop_threads(deadline, failure) and is_exit:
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
        self._pauses.stop()
        self._pipeline = self._watchdog = self.sampler = None
        self.tape.lose_reader()
        self._lock = threading.RLock()


def _exit_of(failure: Failure | None) -> int:
    if failure is None:
        return state.FINISHED
    return state.INTERRUPTED if failure.type == "KeyboardInterrupt" else state.FAILED
