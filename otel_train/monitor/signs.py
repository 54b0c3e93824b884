"""Tells whether a thread is getting on, where no span or step shows it: before the first step, and after the last."""

import contextlib
import threading
from pathlib import Path

import psutil

from otel_train import threads
from otel_train.clock import clock
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.bytecode import Loop, line_at, loop_around
from otel_train.monitor.stacks.cpu import NativeThread
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.sources import source_of

_MAX_PLACES = 100_000
_BUSY = 0.2  # Of a core, for the thread itself or for all the others together.
_BYTES = 100_000  # Read or written between two readings. A loop that polls and prints stays far below.
_SERVING = ("run_forever", "serve_forever")
_LONGEST_PAUSE = 5.0  # Seconds, between two readings of the other threads and processes.


class Signs:
    """Looks at one thread again and again. docs/startup.md lists the signs. It takes no lock and imports nothing."""

    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread
        self.stack: RawStack = ()  # As it was last seen.
        self._reader = frames.ThreadReader(thread.ident or 0)
        self._places: set[tuple[str, int]] = set()
        self._looked, self._cpu_seconds = clock.seconds(), clock.cpu_seconds_of(thread)
        self._others: tuple[float, float, int] | None = None  # The time, their CPU seconds, and the bytes moved.

    def has_moved(self, threshold: float, *, is_waiting: bool = False) -> bool:
        """Return whether there is a sign of progress since the last look.

        A thread that `is_waiting` for other ranks may poll or spin meanwhile, so only a new place counts for it.
        """
        before, self.stack = self.stack, self._reader.read()
        now, cpu_seconds = clock.seconds(), clock.cpu_seconds_of(self.thread)
        used, elapsed = cpu_seconds - self._cpu_seconds, now - self._looked
        self._looked, self._cpu_seconds = now, cpu_seconds
        is_on_its_way = self._is_somewhere_new() or not self.stack
        if not is_on_its_way and not is_waiting:
            computes = used > _BUSY * elapsed and self.stack != before
            is_on_its_way = computes or (used > 0 and self._iterates()) or self._serves()
        if is_on_its_way or is_waiting:
            self._others = None
            return is_on_its_way
        return self._others_work(now, min(threshold / 4, _LONGEST_PAUSE))

    def _is_somewhere_new(self) -> bool:
        """Return whether any frame is at a line where it has not been seen before."""
        known = len(self._places)
        if known > _MAX_PLACES:
            self._places.clear()
        self._places.update((code.co_filename, line_at(code, offset)) for code, offset in self.stack)
        return len(self._places) != known

    def _iterates(self) -> bool:
        """Return whether the innermost loop goes through items, where a `while` loop may be polling for ever."""
        for code, offset in self.stack:
            if source_of(code.co_filename).module == "concurrent.futures._base":
                return True  # It wakes for each result.
            if loop := loop_around(code, offset):
                return loop is Loop.FOR
        return False

    def _serves(self) -> bool:
        """Return whether it is a server's loop, or leaves the work to Ray. Either may rightly be idle for hours."""
        return any(code.co_name in _SERVING or source_of(code.co_filename).package == "ray" for code, _ in self.stack)

    def _others_work(self, now: float, pause: float) -> bool:
        """Return whether other threads or child processes compute, or bytes move. Those readings are costly."""
        if self._others is not None and now - self._others[0] < pause:
            return False
        before, self._others = self._others, (now, *self._read_others())
        if before is None:
            return False
        return self._others[1] - before[1] > _BUSY * (now - before[0]) or self._others[2] - before[2] > _BYTES

    def _read_others(self) -> tuple[float, int]:
        ours = {thread.native_id for thread in threading.enumerate() if thread.name.startswith(threads.PREFIX)}
        cpu_seconds, moved = 0.0, 0
        for task in Path("/proc/self/task").glob("*"):
            if (native_id := int(task.name)) not in ours:
                is_other = native_id != self.thread.native_id
                cpu_seconds += clock.cpu_seconds_of(NativeThread(0, native_id)) if is_other else 0.0
                with contextlib.suppress(OSError):
                    moved += sum(map(int, (task / "io").read_text().split()[1:4:2]))  # `rchar` and `wchar`.
        for process in (own := psutil.Process(), *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                cpu_seconds += times.children_user + times.children_system
                cpu_seconds += 0.0 if process is own else times.user + times.system
        return cpu_seconds, moved
