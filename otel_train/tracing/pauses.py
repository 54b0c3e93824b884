"""The garbage collector's pauses.

A signal that arrives during a collection has its handler run by the next Python code. Were that a callback of ours,
Python would discard what the handler raises, and Ctrl-C would be lost. So the callback is made of C functions alone.
"""

import contextlib
import gc
from collections import deque
from functools import partial
from operator import neg

from otel_train.clock import clock

_SHORTEST = 2_000_000


class Pauses:
    """Stamps each collection's start and stop. One thread reads them."""

    def __init__(self) -> None:
        self._stamps: deque[int] = deque(maxlen=100_000)  # A start is negated.
        self._start = 0
        self._long: deque[tuple[int, int]] = deque(maxlen=2000)

        # The collector calls `callback("start", details)`, which here reads the property of that name. Reading
        # it takes the next item of an endless iterator, which appends the time.
        times = iter(clock.nanoseconds, None)
        starts, stops = map(self._stamps.append, map(neg, times)), map(self._stamps.append, times)
        properties = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
        self._callback = partial(getattr, type("Stamper", (), properties)())

    def listen(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def gather(self) -> None:
        """Keep those that are long enough to matter. Call it often enough for the stamps not to overflow."""
        for _ in range(len(self._stamps)):
            stamp = self._stamps.popleft()
            if stamp > 0 and self._start and stamp - self._start >= _SHORTEST:
                self._long.append((self._start, stamp))
            self._start = max(-stamp, 0)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        """Those that began in this stretch of the host's clock, each as its start and its end."""
        self.gather()
        found = []
        for pause in reversed(self._long):
            if pause[0] < start:
                break
            if pause[0] < end:
                found.append(pause)
        return found[::-1]
