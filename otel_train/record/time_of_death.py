"""Has the kernel write into the state file when this process is killed.

No thread of ours can run while stuck code holds the GIL, and no code at all runs after SIGKILL. But when a signal cuts
nanosleep() short, Linux stores the time that was left to sleep, and it does so for a fatal signal too. So one thread
sleeps in that call for the life of the process, and the place for its answer is a mapping of the state file. The thread
runs no Python and costs no CPU. If the file has been emptied, the kernel's store fails without a signal.
"""

import _thread
import ctypes
import mmap
import os
import signal
import sys
from pathlib import Path
from types import BuiltinFunctionType

from otel_train.clock import clock
from otel_train.record import state

_SLEEP = 10**9  # Seconds.
_MAP_FIXED, _CLOCK_MONOTONIC = 0x10, 1
_NO_FILE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_Timespec = ctypes.c_long * 2

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t


class _Sleeper:
    """The sleeping thread, and the memory that its answer goes to. That is never unmapped, so nothing else gets it."""

    def __init__(self, address: int) -> None:
        self.pid = os.getpid()
        self.deadline = clock.nanoseconds() + _SLEEP * 10**9
        self._address = address
        arguments = _Timespec(_SLEEP, 0), ctypes.c_void_p(address + state.SLEEP_LEFT * 8)
        # A thread starts with its parent's mask, and this one must take none of the program's signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(_libc.nanosleep, arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def answer_to(self, path: Path) -> None:
        """Map this file in place of the last. It is opened anew, so that the mapping does not hold the file's lock."""
        with path.open("r+b") as file:
            if _map(self._address, mmap.MAP_SHARED | _MAP_FIXED, file.fileno()) == -1:
                self.answer_to_nobody()

    def answer_to_nobody(self) -> None:
        _map(self._address, _NO_FILE | _MAP_FIXED)


_sleeper: _Sleeper | None = None


def record_in(path: Path) -> int:
    """Have this state file hold the time of death. Return the sleep's deadline, or 0 where it cannot be done.

    Raises OSError if the file cannot be opened.
    """
    global _sleeper
    if _sleeper is None or _sleeper.pid != os.getpid():  # A forked child has none of its parent's threads.
        if not _is_possible() or (address := _map(0, _NO_FILE)) == -1:
            return 0
        try:
            _sleeper = _Sleeper(address)
        except RuntimeError:  # The process may start no more threads.
            return 0
    _sleeper.answer_to(path)
    return _sleeper.deadline


def stop_recording() -> None:
    """Let go of the file. The run is over, and the process's end is no part of it."""
    if _sleeper is not None:
        _sleeper.answer_to_nobody()


def _is_possible() -> bool:
    """Return True on 64-bit Linux, if threads are real ones (gevent's are not) and our clock is the kernel's."""
    if sys.platform != "linux" or sys.maxsize < 2**32 or not isinstance(_thread.start_new_thread, BuiltinFunctionType):
        return False
    return _kernel_nanoseconds() <= clock.nanoseconds() <= _kernel_nanoseconds()


def _kernel_nanoseconds() -> int:
    now = _Timespec()
    _libc.clock_gettime(_CLOCK_MONOTONIC, now)
    return int(now[0] * 10**9 + now[1])


def _map(address: int, flags: int, descriptor: int = -1) -> int:
    """Call mmap() for a state file's size, and return the address, or -1. Python's own takes no address."""
    place, size, access = ctypes.c_void_p(address), ctypes.c_size_t(state.SIZE), mmap.PROT_READ | mmap.PROT_WRITE
    return int(_libc.mmap(place, size, access, flags, descriptor, ctypes.c_long(0)))
