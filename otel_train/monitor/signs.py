"""Tells whether a thread is getting on, where no span or step shows it: before the first step, and after the last."""

import contextlib
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from otel_train import threads
from otel_train.clock import clock
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.bytecode import Loop, line_at, loop_around
from otel_train.monitor.stacks.cpu import BUSY, NativeThread
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.sources import source_of
from otel_train.record import state

_MAX_PLACES = 100_000
_BYTES = 100_000  # Read or written between two readings. A loop that polls and prints stays far below.
_MEMORY = 2_000_000  # Bytes by which the process grows between two readings.
_STEADY = 2  # Such readings in a row.
_SERVING = ("run_forever", "serve_forever")
_LONGEST_PAUSE = 5.0  # Seconds, between two readings of the other threads and processes.


class _Work(NamedTuple):
    """What some threads and processes had done by one time."""

    time: float
    cpu_seconds: float
    bytes_moved: int = 0
    memory: int = 0  # Bytes. No counter has what a socket receives, but it must go somewhere.

    def has_grown_since(self, before: "_Work") -> bool:
        is_busy = self.cpu_seconds - before.cpu_seconds > BUSY * (self.time - before.time)
        return is_busy or self.bytes_moved - before.bytes_moved > _BYTES


class Signs:
    """Looks at one thread again and again. docs/startup.md lists the signs. It takes no lock and imports nothing."""

    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread
        self.stack: RawStack = ()  # As it was last seen.
        self.launcher: psutil.Process | None = None  # It is set while this rank waits to join its other children.
        self._reader = frames.ThreadReader(thread.ident or 0)
        self._polling: RawStack = ()  # From the frame of the latest `while` loop outwards.
        self._places: set[tuple[str, int]] = set()
        self._looked, self._cpu_seconds = clock.seconds(), clock.cpu_seconds_of(thread)
        self._others: _Work | None = None
        self._growths = 0  # Readings in a row at which the memory had grown.

    def has_moved(self, threshold: float, *, is_waiting: bool = False) -> bool:
        """Return whether there is a sign of progress since the last look.

        A thread that `is_waiting` for other ranks may poll or spin meanwhile, so its own work does not count.
        """
        before, self.stack = self.stack, self._reader.read()
        now, cpu_seconds, launcher = clock.seconds(), clock.cpu_seconds_of(self.thread), self.launcher
        used, elapsed = cpu_seconds - self._cpu_seconds, now - self._looked
        self._looked, self._cpu_seconds = now, cpu_seconds
        is_on_its_way = (self._is_somewhere_new() and not self._still_polls()) or not self.stack
        iterates = not is_on_its_way and self._find_loop() is Loop.FOR
        if not is_on_its_way and not is_waiting:
            computes = used > BUSY * elapsed and self.stack != before
            is_on_its_way = computes or (used > 0 and iterates) or self._serves()
        if is_on_its_way or (is_waiting and launcher is None):
            self._others = None
            return is_on_its_way
        if self._others is not None and now - self._others.time < min(threshold / 4, _LONGEST_PAUSE):
            return False  # These readings are costly.
        earlier, self._others = self._others, _work_under(launcher, now) if launcher else self._work_beside(now)
        is_growing = earlier is not None and self._others.memory - earlier.memory > _MEMORY
        self._growths = self._growths + 1 if is_growing else 0  # Starting the record takes memory too, but only once.
        return self._growths >= _STEADY or (earlier is not None and self._others.has_grown_since(earlier))

    def _is_somewhere_new(self) -> bool:
        """Return whether any frame is at a line where it has not been seen before."""
        known = len(self._places)
        if known > _MAX_PLACES:
            self._places.clear()
        self._places.update((code.co_filename, line_at(code, offset)) for code, offset in self.stack)
        return len(self._places) != known

    def _find_loop(self) -> Loop | None:
        """Return the kind of the innermost loop. A `for` goes through items, where a `while` may poll for ever."""
        for depth, (code, offset) in enumerate(self.stack):
            if source_of(code.co_filename).module == "concurrent.futures._base":
                return Loop.FOR  # It wakes for each result.
            if loop := loop_around(code, offset):
                self._polling = self.stack[depth:] if loop is Loop.WHILE else self._polling
                return loop
        return None

    def _still_polls(self) -> bool:
        """Return whether it is in the `while` loop in which it last stood still. Its quick lines are seldom seen."""
        now = self.stack[-len(self._polling) :]
        if not self._polling or not now or now[1:] != self._polling[1:] or now[0][0] is not self._polling[0][0]:
            return False
        return loop_around(*now[0]) is Loop.WHILE

    def _serves(self) -> bool:
        """Return whether it is a server's loop, or leaves the work to Ray. Either may rightly be idle for hours."""
        return any(code.co_name in _SERVING or source_of(code.co_filename).package == "ray" for code, _ in self.stack)

    def _work_beside(self, now: float) -> _Work:
        """Return the work of the program's other threads and its children, with all the bytes that it has moved."""
        ours = {thread.native_id for thread in threads.ours()}
        own = psutil.Process()
        cpu_seconds, moved = sum(own.cpu_times()[2:4]), 0  # Those are the times of children that have ended.
        for task in Path("/proc/self/task").glob("*"):
            if (native_id := int(task.name)) not in ours:
                is_other = native_id != self.thread.native_id
                cpu_seconds += clock.cpu_seconds_of(NativeThread(0, native_id)) if is_other else 0.0
                moved += _bytes_moved(task)
        for child in own.children(recursive=True):
            cpu_seconds, moved = cpu_seconds + _cpu_seconds(child), moved + _bytes_moved(Path(f"/proc/{child.pid}"))
        return _Work(now, cpu_seconds, moved, own.memory_info().rss)


def _work_under(launcher: psutil.Process, now: float) -> _Work:
    """Return the work of the launcher's children that are not recorded, and so cannot show their own progress."""
    with contextlib.suppress(psutil.Error):
        children = [child for child in launcher.children(recursive=True) if state.file_of(child.pid) is None]
        return _Work(now, sum(map(_cpu_seconds, children)))
    return _Work(now, 0.0)


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return float(sum(process.cpu_times()[:4]))
    return 0.0


def _bytes_moved(folder: Path) -> int:
    """Return the bytes that the thread or the process with this folder in /proc has read and written."""
    with contextlib.suppress(OSError):
        return sum(map(int, (folder / "io").read_text().split()[1:4:2]))
    return 0
