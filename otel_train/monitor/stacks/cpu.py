"""Measures how the program's threads use the CPU. Only Linux tells; elsewhere, all of them seem idle."""

import threading
from typing import NamedTuple

from otel_train import threads
from otel_train.clock import clock

_SHORTEST = 0.2  # Seconds, over which a share means anything.
BUSY = 0.2  # The share of a core from which a thread is at work.


class NativeThread(NamedTuple):
    """A thread that the `threading` module does not know."""

    ident: int = 0
    native_id: int | None = None


def program_threads() -> dict[int, threading.Thread]:
    """Return the threads that are not ours, by id and oldest first."""
    return {t.ident: t for t in threading.enumerate() if t.ident and not t.name.startswith(threads.PREFIX)}


class Usage:
    """Holds each thread's share of a core between the last two measurements.

    A thread that ended between them keeps its name and its earlier share, for the samples that were taken of it.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # Of the program's threads, by id.
        self.busy: dict[int, float] = {}
        self.has_rival = False  # Whether any thread besides the training thread is at work.
        self.autograd = NativeThread()  # It works on the training thread's behalf, so the two count as one.
        self.training_blocked = 0.0  # When neither of them ran or waited for a core.
        self._measured = 0.0
        self._seconds: dict[int, float] = {}
        self._queued = 0.0

    def measure(self, training: int) -> None:
        """Update the shares, unless the last measurement is too recent. `training` is the training thread's id."""
        running = program_threads()
        self.names = {ident: name for ident, name in self.names.items() if ident in self.busy}
        self.names |= {ident: thread.name for ident, thread in running.items()}
        now = clock.seconds()
        if now - self._measured < _SHORTEST or training not in running:
            return
        seconds = {ident: clock.cpu_seconds_of(thread) for ident, thread in running.items()}
        seconds.pop(self.autograd.ident, None)  # A hook that asks for its thread makes `threading` list it.
        seconds[training] += clock.cpu_seconds_of(self.autograd)
        queued = clock.seconds_without_a_core(running[training]) + clock.seconds_without_a_core(self.autograd)
        if self._measured:
            elapsed = now - self._measured
            earlier = {ident: share for ident, share in self.busy.items() if ident in self._seconds}
            latest = {ident: (used - self._seconds.get(ident, 0.0)) / elapsed for ident, used in seconds.items()}
            self.busy = earlier | latest
            self.has_rival = any(share >= BUSY for ident, share in self.busy.items() if ident != training)
            self.training_blocked = max(1 - self.busy[training] - (queued - self._queued) / elapsed, 0.0)
        self._measured, self._seconds, self._queued = now, seconds, queued
