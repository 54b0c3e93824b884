"""Finds what kind of thing a thread of this process waits on, from what Linux shows of it in /proc.

Only the kind leaves this file: no address, path or descriptor. Nothing here opens or stats the thread's own files,
since their disk may be the reason why it waits.
"""

import os
import re
import struct
import sys
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

from otel_train.clock import clock
from otel_train.monitor.stacks.frames import RawStack
from otel_train.record.state import WaitsOn

_READINGS = 3  # That must agree.
_BUSY = 0.5  # The share of the time for which a thread must run, or be ready to, to count as running.
_MOST_POLLED = 64
_WAITING_LOCKS = (7, 38)  # fcntl's F_SETLKW and F_OFD_SETLKW.
_TERMINAL = re.compile(r"/dev/(pts/|tty|console)")
_IN_A_PIPE = re.compile(r"pipe_|fifo_|wait_for_partner")
_IN_STORAGE = re.compile(r"folio_wait|wait_on_page|io_schedule|nfs|rpc_wait|fuse|request_wait_answer")

# The system calls that can block, by what they do. Each group has their numbers on x86-64, and then on AArch64.
_CALLS = {
    "transfer": ((0, 1, 17, 18, 19, 20, 40), (63, 64, 65, 66, 67, 68, 71)),  # read, write, their variants and sendfile
    "file": ((2, 4, 5, 6, 74, 75, 82, 87, 217, 257, 262, 332), (35, 38, 56, 61, 79, 80, 82, 83, 291)),  # open, stat...
    "poll": ((7, 271), (73,)),
    "select": ((23, 270), (72,)),
    "fcntl": ((72,), (25,)),
    WaitsOn.SOCKET: ((42, 43, 44, 45, 46, 47, 288), (202, 203, 206, 207, 211, 212, 242)),  # connect, accept, send, recv
    WaitsOn.CHILD: ((61, 247), (95, 260)),  # wait4, waitid
    WaitsOn.LOCK: ((202,), (98,)),  # futex
    WaitsOn.FILE_LOCK: ((73,), (32,)),  # flock
    WaitsOn.SLEEP: ((35, 230), (101, 115)),  # nanosleep, clock_nanosleep
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine) if sys.platform == "linux" else None
_BY_NUMBER = {} if _COLUMN is None else {n: call for call, numbers in _CALLS.items() for n in numbers[_COLUMN]}


class _Reading(NamedTuple):
    time: float
    runnable_seconds: float
    kind: WaitsOn | None


class WaitProbe:
    """Reads a thread several times in one standstill.

    One reading is not enough: a thread that computes is in a wait for the GIL whenever another one looks at it.
    """

    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque(maxlen=_READINGS)

    def forget(self) -> None:
        self._readings.clear()

    def look(self, ident: int) -> WaitsOn | None:
        """Read the thread once more, and return what it waits on. Return None unless the latest readings agree."""
        thread = next((thread for thread in threading.enumerate() if thread.ident == ident), None)
        if thread is None:
            return None
        runnable = clock.cpu_seconds_of(thread) + clock.seconds_without_a_core(thread)
        self._readings.append(
            _Reading(clock.seconds(), runnable, blocked_on(Path(f"/proc/self/task/{thread.native_id}")))
        )
        first, last = self._readings[0], self._readings[-1]
        if first is last:
            return None
        if last.runnable_seconds - first.runnable_seconds > _BUSY * (last.time - first.time):
            return WaitsOn.CPU
        return last.kind if all(reading.kind is last.kind for reading in self._readings) else None


def lock_polled_in(stack: RawStack) -> WaitsOn | None:
    """Return the kind of lock that this stack polls, if it is a known library's. The kernel sees only a sleep."""
    file = stack[0][0].co_filename if stack else ""
    return WaitsOn.LOCK_FILE if file.endswith("/file_baton.py") else WaitsOn.FILE_LOCK if "/filelock/" in file else None


def blocked_on(task: Path) -> WaitsOn | None:
    """Return what the thread with this folder in /proc is blocked on now, or None if it runs or that is not shown."""
    try:
        number, *arguments = (task / "syscall").read_text().split()
        return None if number == "running" else _kind_of_call(task, int(number), [int(a, 16) for a in arguments])
    except (OSError, ValueError, IndexError, OverflowError, struct.error):  # It has moved on, or /proc is restricted.
        return None


def _kind_of_call(task: Path, number: int, arguments: list[int]) -> WaitsOn | None:
    call = "file" if number == -1 else _BY_NUMBER.get(number)  # It is in no call if it waits for a mapped page.
    if isinstance(call, WaitsOn):
        return call
    if call == "fcntl":
        return WaitsOn.FILE_LOCK if arguments[1] in _WAITING_LOCKS else None
    if call in ("poll", "select"):
        descriptors = _polled(task, *arguments[:2]) if call == "poll" else _selected(task, *arguments[:3])
        kinds = {_kind_of_descriptor(task, descriptor) for descriptor in descriptors} or {WaitsOn.SLEEP}
        return kinds.pop() if len(kinds) == 1 else None
    if call == "transfer" and (kind := _kind_of_descriptor(task, arguments[0])):
        return kind
    return None if call is None else _kind_of_file(task, is_in_a_call=number != -1)


def _kind_of_descriptor(task: Path, descriptor: int) -> WaitsOn | None:
    target = os.readlink(task / "fd" / str(descriptor))
    if target.startswith("socket:"):
        return WaitsOn.SOCKET
    if target.startswith("pipe:"):
        return WaitsOn.PIPE
    return WaitsOn.TERMINAL if _TERMINAL.match(target) else None


def _kind_of_file(task: Path, *, is_in_a_call: bool) -> WaitsOn | None:
    """Tell a named pipe from a file on a disk, by the kernel function in which the thread sleeps and by its state."""
    function = (task / "wchan").read_text() if (task / "wchan").exists() else ""
    if _IN_A_PIPE.search(function):
        return WaitsOn.PIPE
    is_uninterruptible = (task / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"D"
    return WaitsOn.DISK if _IN_STORAGE.search(function) or (is_in_a_call and is_uninterruptible) else None


def _polled(task: Path, address: int, count: int) -> list[int]:
    entries = _memory(task, address, 8 * count) if count else b""
    return [descriptor for descriptor, _ in struct.iter_unpack("ii", entries) if descriptor >= 0]


def _selected(task: Path, count: int, *addresses: int) -> list[int]:
    sets = [int.from_bytes(_memory(task, at, (count + 7) // 8), "little") for at in addresses if at and count]
    return [descriptor for descriptor in range(count if sets else 0) if any(bits >> descriptor & 1 for bits in sets)]


def _memory(task: Path, address: int, size: int) -> bytes:
    """Read a call's list of descriptors through /proc, where an address that is no longer valid is only an error."""
    if size > 8 * _MOST_POLLED:
        raise ValueError("too many descriptors")
    with (task / "mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
