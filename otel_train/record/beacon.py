"""What a process has open right now, in a memory-mapped file.

It outlives SIGKILL and can be read while the process holds the GIL. A file lock, which the kernel drops
with the process, tells a stuck rank from a dead one.

Layout: 64-bit words (the fields below, then a name offset and a start time for each slot), the process's
description as JSON, and the span names, each ended by a zero byte.
"""

import fcntl
import mmap
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from otel_train.record import layout

STEP, ORDINAL, COLLECTIVES, PROGRESS, THRESHOLD, EXIT, UNRECORDED, UNSENT = range(8)
RUNNING, FINISHED, FAILED, INTERRUPTED = range(4)

_FIRST_SLOT = 16
_SLOTS = 120
_ABOUT = (_FIRST_SLOT + 2 * _SLOTS) * 8
_NAMES = _ABOUT + 1024
_SIZE = 16384


class Beacon:
    """The writing side. It lives in memory until `publish` gives it a file.

    The recorder writes `words` directly, because a method call would double the cost. A slot is a word
    index: that word is the name's offset, or 0 when free, and the next one is the start time.
    """

    def __init__(self) -> None:
        self._bytes = memoryview(bytearray(_SIZE))
        self.words = self._bytes.cast("q")
        self.free = list(range(_FIRST_SLOT, _FIRST_SLOT + 2 * _SLOTS, 2))
        self.offsets: dict[str, int] = {}
        self._used = _NAMES
        self._lock: int | None = None
        self.describe(rank=0)
        self._unnamed = self._store("(unnamed)")

    def describe(self, **about: Any) -> None:
        text = orjson.dumps({"host": socket.gethostname(), "pid": os.getpid(), **about})
        self._bytes[_ABOUT:_NAMES] = text.ljust(_NAMES - _ABOUT)

    def offset(self, name: str) -> int:
        if name not in self.offsets:
            if self._used > _SIZE - 256:
                return self._unnamed
            self.offsets[name] = self._store(name)
        return self.offsets[name]

    def _store(self, name: str) -> int:
        text = name.encode(errors="replace")[:255] + b"\0"
        start = self._used
        self._used += len(text)
        self._bytes[start : start + len(text)] = text
        return start

    def publish(self, path: Path) -> None:
        # Real bytes first: a store into a sparse mapping on a full disk is a SIGBUS.
        draft = path.with_suffix(".draft")
        draft.write_bytes(self._bytes)
        # The mapping keeps its descriptor's lock alive in forked children, so the lock has its own.
        self._lock = os.open(draft, os.O_RDWR)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()  # This file system has no locks. Readers will meet the same error.
        with draft.open("r+b") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), _SIZE))
        mapped[:] = self._bytes
        self._bytes, self.words = mapped, mapped.cast("q")
        draft.replace(path)

    def release(self) -> None:
        """Let go of the file, at exit or in a forked child."""
        self._bytes = memoryview(bytearray(self._bytes))
        self.words = self._bytes.cast("q")
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def state(self) -> "RankState":
        return _parse(bytes(self._bytes), alive=True)


@dataclass
class RankState:
    """Where one process is, or where it was when it ended."""

    rank: int
    step: int | None = None
    ordinal: int = 0  # Steps begun. Unlike `step`, it does not go back at a second train().
    collectives: int = 0  # Entered in this step.
    open: list[str] = field(default_factory=list)  # Span names, outermost first.
    alive: bool | None = None
    exit: int = RUNNING
    idle_seconds: float = 0.0
    threshold: float = 0.0  # 0 while no step is open.
    launch: str = ""
    host: str = ""
    pid: int = 0
    unrecorded: int = 0
    unsent: int = 0
    stack: str | None = None
    path: Path | None = None

    @property
    def stalled(self) -> bool:
        return self.exit == RUNNING and self.alive is not False and 0 < self.threshold < self.idle_seconds


def read(path: Path) -> RankState:
    with path.open("rb") as file:
        alive: bool | None = False
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            alive = True
        except OSError:
            alive = None
        state = _parse(file.read(), alive)
    state.path = path
    stack = path.with_suffix(layout.STACK)
    state.stack = stack.read_text(errors="replace") if stack.exists() else None
    return state


def _parse(content: bytes, alive: bool | None) -> RankState:
    if len(content) != _SIZE:
        raise ValueError(f"{len(content)} bytes, not {_SIZE}")
    words = memoryview(content).cast("q")
    about = orjson.loads(content[_ABOUT:_NAMES])
    slots = sorted((words[s + 1], words[s]) for s in range(_FIRST_SLOT, _FIRST_SLOT + 2 * _SLOTS, 2))
    # Only on the writer's own host is its monotonic clock ours too.
    local = about["host"] == socket.gethostname()
    now = time.perf_counter_ns() if local else time.time_ns() - about.get("epoch", 0)
    return RankState(
        rank=about["rank"],
        step=words[STEP] if words[ORDINAL] else None,
        ordinal=words[ORDINAL],
        collectives=words[COLLECTIVES],
        open=[content[at : content.index(0, at)].decode(errors="replace") for _, at in slots if at],
        alive=alive,
        exit=words[EXIT],
        idle_seconds=(now - words[PROGRESS]) / 1e9,
        threshold=words[THRESHOLD] / 1e9,
        launch=about.get("launch", ""),
        host=about["host"],
        pid=about["pid"],
        unrecorded=words[UNRECORDED],
        unsent=words[UNSENT],
    )
