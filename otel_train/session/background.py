"""The threads that export, sample and watch a process, once its session knows who it is."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_train import names
from otel_train.assembly import stalls
from otel_train.assembly.pauses import Pauses
from otel_train.faults import say
from otel_train.monitor import memory
from otel_train.monitor.sensors import DeviceSensors
from otel_train.monitor.stacks import frames
from otel_train.monitor.thread import Monitor
from otel_train.record import state
from otel_train.record.process import Process, ProcessKind
from otel_train.record.spans import Attributes
from otel_train.record.state_file import StateFile
from otel_train.record.summary import RankStep
from otel_train.session import identity
from otel_train.session.outside import OutsideSteps
from otel_train.settings import Settings
from otel_train.tape.errors import Failure
from otel_train.tape.overhead import HookTime
from otel_train.tape.tape import Tape
from otel_train.tape.trace import StampedTrace

if TYPE_CHECKING:
    from otel_train.assembly.finish import Origin
    from otel_train.assembly.pipeline import Pipeline
    from otel_train.monitor.stacks.sampler import Sampler
    from otel_train.monitor.watchdog import Watchdog

_WORKERS = 16  # A worker does not know how many there are, and takes a share of the size cap as if there were these.


class Background:
    """Starts and stops those threads, and is the training thread's way to them. While none runs, it does nothing."""

    def __init__(
        self,
        settings: Settings,
        provider: Any,
        root: Path | None,
        epoch: int,
        state_file: StateFile,
        outside: OutsideSteps,
        hooks: HookTime,
        host_memory: memory.HostMemory,
    ) -> None:
        """`root` is the folder of the runs, and `epoch` is what turns a reading of the host's clock into a date."""
        self.pipeline: Pipeline | None = None
        self.watchdog: Watchdog | None = None
        self.sampler: Sampler | None = None
        self.folder: Path | None = None
        self.profile_request = 0  # The steps that `otel-train profile` has asked for.
        self._settings = settings
        self._provider = provider
        self._root = root
        self._epoch = epoch
        self._state_file = state_file
        self._outside = outside
        self._hooks = hooks
        self._memory = host_memory
        self._monitor = Monitor()
        self._sensors = DeviceSensors()
        self._pauses = Pauses()
        self._stalls = stalls.Stalls()
        self._origin: Origin | None = None
        self._world_size = 1
        self._stepping_thread = 0

    def start(
        self,
        process: Process,
        kind: ProcessKind,
        links: Sequence[tuple[int, int]],
        tape: Tape,
        look_for_ranks: Callable[[], float],
    ) -> None:
        """Start the threads for this process, whose traces get these `links` and are read from this `tape`.

        `look_for_ranks` is a watch for the monitor, which is used if the process has yet to take a step.
        """
        # Only now do the exporters load.
        from otel_train.assembly.finish import Origin
        from otel_train.assembly.pipeline import Pipeline
        from otel_train.assembly.startup import StartupWriter
        from otel_train.export.destinations import Destinations
        from otel_train.export.otlp import variables
        from otel_train.monitor.stacks.rate import Rate
        from otel_train.monitor.stacks.sampler import Sampler
        from otel_train.monitor.watchdog import Watchdog

        settings, state_file, epoch = self._settings, self._state_file, self._epoch
        self._world_size = process.world_size
        self.folder = folder = self._root and self._root / process.run
        if settings.stacks_hz and not frames.why_unsafe() and kind is not ProcessKind.HELPER:
            self.sampler = Sampler(Rate(settings.stacks_hz, settings.budget_percent), state_file)
        resource, links = variables.resource(process, self._about()), [*links, *variables.launcher_links()]
        origin = Origin(process, resource, epoch, links, self.sampler, self._sensors, self._pauses, self._stalls)
        self._origin = origin
        self._pauses.listen()
        state_file.describe(process, epoch)

        cap = settings.record_mb * 2**20 / max(process.world_size, _WORKERS if kind is ProcessKind.WORKER else 1)
        destinations = Destinations(
            process, kind, origin.resource(), state_file, folder, cap, self._provider, tape.call_reader
        )
        self._monitor = monitor = Monitor()
        self.pipeline = Pipeline(tape, origin, destinations, self._hooks, monitor)
        self.pipeline.add_periodic_task(self._memory.measure_workers)
        self.pipeline.add_periodic_task(self._look_for_profile_request)
        if (startup := self._outside.startup) is not None and (startup.is_proven or not startup.is_fork):
            self.pipeline.add_periodic_task(StartupWriter(startup, origin, destinations).write)
        self.watchdog = Watchdog(
            process, state_file, settings.hang_seconds, epoch, destinations.local, destinations.announce, self.sampler
        )
        if kind is not ProcessKind.HELPER:
            self._outside.watch_with(self.watchdog, process)
            monitor.watch("Watching for a hang", self.watchdog.check)
            monitor.watch("Watching for the exit", self._outside.look_for_exit)
            if self._outside.startup is not None:
                monitor.watch("Looking for ranks", look_for_ranks)
        if self.sampler is not None:
            monitor.watch("Sampling stacks", self.sampler.sample)
        monitor.start()

    def announce(self, process: Process, kind: ProcessKind, *, was_early: bool) -> None:
        """Say where the run goes. If the start-up was recorded, more libraries may have been loaded since then."""
        from otel_train.export.otlp import variables

        if self._origin is not None and was_early:
            self._origin.set_resource(variables.resource(process, self._about()))
        if self.pipeline is not None and process.rank == 0 and kind is ProcessKind.RANK:
            say(f"tracing run {process.run} to {self.pipeline.destinations.in_words()}")

    def _about(self) -> Attributes:
        about = identity.surroundings() | {names.HOST_MEMORY_LIMIT: memory.host_limit()}
        if math.isfinite(self._settings.budget_percent):
            about[names.BUDGET] = self._settings.budget_percent / 100
        if self._settings.stacks_hz and (why_off := frames.why_unsafe()):
            about[names.STACKS_OFF] = why_off
        return about

    def stop(self, deadline: float, failure: Failure | None) -> bool:
        """Stop the threads and note how the run ended. Return whether the record was closed by the deadline."""
        self._monitor.stop()
        self._outside.forget_watchdog()
        self.expect_no_progress()
        self._sensors.follow(None)
        self._pauses.stop()
        pipeline, sampler = self.pipeline, self.sampler
        self.pipeline = self.watchdog = self.sampler = None
        try:
            return pipeline is not None and pipeline.stop(deadline, failure.in_words() if failure else "")
        finally:
            self._state_file.update({state.EXIT: exit_of(failure)})
            if sampler is not None:
                sampler.workers.close()

    def abandon(self) -> None:
        """Let go of the threads without stopping them, as a forked child must, which has none."""
        self._pauses.stop()
        self.pipeline = self.watchdog = self.sampler = None

    # What the training thread tells and asks them.

    def step_began(self, trace: StampedTrace) -> None:
        self._stepping_thread = trace.thread
        if self._outside.startup is not None:
            trace.startup_stacks = self._outside.first_step_began(trace.root.started)
        if trace.device.uuid != self._sensors.uuid and self.pipeline is not None:
            self._sensors.follow(trace.device.uuid)
        if self.sampler is not None:
            self.sampler.step_began(trace)
        if (watchdog := self.watchdog) is not None:
            watchdog.watched = trace
            if not watchdog.is_armed:
                watchdog.signs = None
                watchdog.arm(True)

    def call_began(self, trace: StampedTrace) -> None:
        """Mark the process as running and watch it for a hang, as it begins a remote call outside any step."""
        self._outside.stop_watching()
        self._state_file.update({state.EXIT: state.RUNNING})
        if (watchdog := self.watchdog) is not None:
            watchdog.watched = trace
            watchdog.arm(True)

    def expect_no_progress(self) -> None:
        """Stop sampling, and watching for a hang, until the next step or remote call."""
        if self.watchdog is not None:
            self.watchdog.arm(False)
            if self._world_size > 1:
                self._outside.training_ended()
        if self.sampler is not None:
            self.sampler.pause()

    def charge(self, nanoseconds: int) -> None:
        """Book this much time in a hook as tracing's cost, and as a stall if it held a step up for long."""
        self._hooks.nanoseconds += max(nanoseconds, 0)
        if nanoseconds >= stalls.SHORTEST and threading.get_ident() == self._stepping_thread:
            self._stalls.add(nanoseconds)

    def cost(self) -> float:
        """Return the seconds that tracing has taken so far, on all threads."""
        return self._hooks.nanoseconds / 1e9 + (self.pipeline.cpu_seconds if self.pipeline else 0.0)

    def finished_steps(self) -> list[RankStep]:
        return self.pipeline.finished_steps() if self.pipeline else []

    def samples(self, trace_id: int) -> bool:
        return self.pipeline is None or self.pipeline.destinations.selection.samples(trace_id)

    def share_record(self) -> float:
        """Give half of this process's size cap to a helper, and return the helper's OTEL_TRAIN_RECORD_MB."""
        local = self.pipeline and self.pipeline.destinations.local
        return local.halve_cap() * self._world_size / 2**20 if local else self._settings.record_mb

    def _look_for_profile_request(self) -> None:
        local = self.pipeline and self.pipeline.destinations.local
        if local and (steps := local.take_profile_request()):
            self.profile_request = steps

    def take_profile_request(self) -> int:
        """Return the number of steps that `otel-train profile` has asked for since the last call."""
        steps, self.profile_request = self.profile_request, 0
        return steps


def exit_of(failure: Failure | None) -> int:
    """Return the state file's word for an ending with this error, or with none."""
    if failure is None:
        return state.FINISHED
    return state.INTERRUPTED if failure.type == "KeyboardInterrupt" else state.FAILED
