"""Follows a process from its start to its first step, and decides when it has shown itself to be a rank."""

import os
import threading
from collections.abc import Callable

import psutil

from otel_train import names, threads
from otel_train.clock import FOREVER, clock
from otel_train.monitor.signs import Signs
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.sources import source_of
from otel_train.monitor.stacks.startup import StartupSampler
from otel_train.monitor.thread import Monitor
from otel_train.monitor.watchdog import DEFAULT_SECONDS
from otel_train.record.state import PROGRESS
from otel_train.record.state_file import StateFile
from otel_train.session import identity, kin
from otel_train.settings import Settings
from otel_train.tape.errors import Failure
from otel_train.tape.startup import StampedStartup

_INTERVAL = 0.5
_RANKS_PATIENCE = 10.0  # Seconds, beyond its imports, for which one of a job's ranks goes unrecorded.
_USUAL_IMPORTS = 30.0


class Startup:
    """Holds the stages and the samples of a start-up, which stay in memory until the process is recorded."""

    def __init__(self, settings: Settings, state_file: StateFile, record: Callable[[], None], *, is_fork: bool) -> None:
        """`record` is called, on a thread of its own, if time alone shows the process to be a rank."""
        self.is_fork = is_fork
        self.is_proven = False
        self.span_id = int.from_bytes(os.urandom(7), "big") << 8  # Those of its stages follow it.
        self.signs = None if frames.why_unsafe() else Signs(threading.current_thread())
        self._state_file, self._record = state_file, record
        self._threshold = settings.hang_seconds or DEFAULT_SECONDS
        self._sampler = StartupSampler(settings.stacks_hz) if settings.stacks_hz and self.signs else None
        self._stacks, self._next_try = "", 0
        self._monitor: Monitor | None = None
        began = now = process_began = clock.nanoseconds()
        launcher = None if is_fork else kin.launcher()
        self._is_launched = launcher is not None
        if not is_fork and not kin.is_interactive():
            began = process_began = now - int(clock.age_of(psutil.Process()) * 1e9)
            if launcher is not None and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
                began = min(now - int(clock.age_of(launcher) * 1e9), began)
        self.stamped = StampedStartup(began, process_began, now)
        state_file.words[PROGRESS] = now

    def follow(self) -> None:
        """Start the thread that samples, unless it runs already. A forked child gets it only once it is a rank."""
        if self._monitor is None:
            self._monitor = Monitor("startup")
            if (sampler := self._sampler) is not None:
                self._monitor.watch("Sampling the start-up", lambda: sampler.sample(self.stamped))
            if self.signs is not None:
                self._monitor.watch("Watching the start-up", self._look)
            self._monitor.start()

    def _look(self) -> float:
        """Have the process recorded once time shows it to be a rank. From then on, the watchdog looks at it."""
        if self.is_proven or self.signs is None:
            return FOREVER
        has_moved, now, words = self.signs.has_moved(self._threshold), clock.nanoseconds(), self._state_file.words
        is_in_users_code = any(source_of(code.co_filename).is_users for code, _ in self.signs.stack)
        if has_moved or not is_in_users_code:
            words[PROGRESS] = now
        if kin.is_interactive():
            if not is_in_users_code:
                self._begin_anew(now)
        elif is_in_users_code and now >= self._next_try and self._is_overdue(now, (now - words[PROGRESS]) / 1e9):
            if not kin.may_be_a_helper() and (self._is_launched or not kin.has_children()):
                threads.start("record", self._record)
                return FOREVER
            self._next_try = now + int(min(self._threshold, FOREVER) * 1e9)
        return _INTERVAL

    def _is_overdue(self, now: int, standstill: float) -> bool:
        """Return whether it is stuck, or is one of a job's ranks and must show before the others take it for absent."""
        if not self._is_launched and identity.position()[1] == 1:
            return standstill > self._threshold
        spent = self.stamped.seconds(now)
        usual = spent.get(names.LAUNCHER, 0.0) + spent.get(names.BEFORE_TRACING, 0.0)
        own = sum(spent.values()) - usual - min(spent.get(names.IMPORTS, 0.0), _USUAL_IMPORTS)
        return max(own, standstill) > min(self._threshold / 2, _RANKS_PATIENCE)

    def is_shown_by(self, failure: Failure | None) -> bool:
        """Return whether this error, which ends the process, makes it a rank that the others will miss."""
        is_an_error = failure is not None and failure.type not in ("KeyboardInterrupt", "SystemExit")
        is_one_of_a_job = self._is_launched or identity.position()[1] > 1
        return is_an_error and is_one_of_a_job and not self.is_fork and not kin.may_be_a_helper()

    def _begin_anew(self, now: int) -> None:
        self.stamped = StampedStartup(now, now, now)
        if self._sampler is not None:
            self._sampler.forget()

    @property
    def stacks(self) -> str:
        """Return the largest stacks so far, as folded text."""
        return self._stacks if self.stamped.ended or not self._sampler else self._sampler.folded(has_stepped=False)

    def finish(self, first_step: int | None = None, failure: Failure | None = None) -> None:
        """End the start-up: now, or at the time at which its `first_step` has begun."""
        self.abandon()
        source_of.cache_clear()  # Only now is it known what the program is, and where its libraries are.
        self._stacks = self._sampler.folded(has_stepped=first_step is not None) if self._sampler else ""
        self.stamped.failure = failure
        self.stamped.ended = max(first_step or clock.nanoseconds(), self.stamped.began)

    def abandon(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
