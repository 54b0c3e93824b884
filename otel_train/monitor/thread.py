"""The monitor's thread."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from otel_train import faults, threads
from otel_train.clock import FOREVER, clock

_AFTER_A_FAULT = 1.0
_SLOW_PACE = 0.25  # The thread reads its own CPU clock, a system call, only after watches this slow.
_DUE = attrgetter("due")


@dataclass
class _Watch:
    what: str
    look: Callable[[], float]
    due: float = 0.0


class Monitor:
    """Calls each watch at its own pace. A watch must not block."""

    def __init__(self, name: str = "monitor") -> None:
        self._name = name
        self._watches: list[_Watch] = []
        self._stopped = False
        self.cpu_seconds = 0.0

    def watch(self, what: str, look: Callable[[], float]) -> None:
        """Have the thread call `look`, which returns the seconds until it is next due. `what` names it in a warning.

        A watch that returns FOREVER is dropped, and the thread ends with its last watch.
        """
        self._watches.append(_Watch(what, look))

    def start(self) -> None:
        if self._watches:
            threads.start(self._name, self._run)

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        while self._watches:
            watch = min(self._watches, key=_DUE)
            clock.sleep(max(watch.due - clock.seconds(), 0))  # Waking from a lock's timeout costs more.
            if self._stopped or sys.is_finalizing():
                return
            try:
                delay = watch.look()
            except Exception as error:
                faults.report(watch.what, error)
                delay = _AFTER_A_FAULT
            watch.due = clock.seconds() + delay
            if delay >= FOREVER:
                self._watches.remove(watch)
            if delay >= _SLOW_PACE:
                self.cpu_seconds = clock.thread_cpu_seconds()
