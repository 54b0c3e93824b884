"""The package's only source of host time, and of waits that have a time limit.

Everything else asks `clock`, so a test can put a clock of its own in charge and decide how much time passes.
"""

import contextlib
import queue
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import psutil

FOREVER = 1e6  # Seconds. Locks refuse an infinite timeout.


class Thread(Protocol):
    """A thread, as the operating system knows it."""

    @property
    def native_id(self) -> int | None: ...


class Clock:
    """Reads the host's clocks, and waits on them.

    The first six are Python's own C functions, with nothing around them. So the training thread pays for no call of
    ours, and the garbage collector's callback can read the time without running any Python.
    """

    # Monotonic time, on one axis for all the processes of a host.
    nanoseconds = staticmethod(time.perf_counter_ns)
    seconds = staticmethod(time.perf_counter)
    # The time since 1970. It can step in either direction, so no duration is taken from it.
    wall_nanoseconds = staticmethod(time.time_ns)
    # The CPU time that the calling thread, and the whole process, have used.
    thread_cpu_seconds = staticmethod(time.thread_time)
    process_cpu_seconds = staticmethod(time.process_time)
    sleep = staticmethod(time.sleep)

    def wait(self, signals: "queue.SimpleQueue[None]", seconds: float) -> bool:
        """Take one item from the queue, and return False if none has come within `seconds`."""
        # On Python 3.10, a timed get() blocks for good if its time runs out while it first takes the queue's lock. A
        # get() that does not block takes that lock beforehand.
        with contextlib.suppress(queue.Empty):
            signals.get_nowait()
            return True
        if seconds > 0:
            with contextlib.suppress(queue.Empty):
                signals.get(timeout=min(seconds, FOREVER))
                return True
        return False

    def cpu_seconds_of(self, thread: Thread) -> float:
        """Return the CPU time that another thread has used. It is 0 if the thread has ended, or outside Linux."""
        if sys.platform != "linux" or thread.native_id is None:
            return 0.0
        try:
            # This is Linux's clock for a thread id. pthread_getcpuclockid() can crash on a thread that has just ended.
            return time.clock_gettime(~thread.native_id << 3 | 6)
        except OSError:
            return 0.0

    def seconds_without_a_core(self, thread: Thread) -> float:
        """Return for how long the thread has been ready to run and not running. It is 0 outside Linux."""
        try:
            return int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes().split()[1]) / 1e9
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            return 0.0

    def age_of(self, process: "psutil.Process") -> float:
        """Return the seconds since the process started."""
        import psutil

        if sys.platform != "linux":
            return max(time.time() - float(process.create_time()), 0.0)
        # The time of the boot is known only to the second, so both ends are taken as times since the boot.
        started = float(process.create_time() - psutil.boot_time())
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 0.0)


clock = Clock()


def timestamp() -> str:
    """Return the local date and time as a run's id has them, such as 20261227-120253."""
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(clock.wall_nanoseconds() / 1e9))
