"""Writes a process's state file as each span opens and closes.

The file is memory-mapped, so a write waits for no disk, outlives SIGKILL, and can be read while the process holds the
GIL. But a store into a mapped file that somebody has emptied is a SIGBUS. So we store into a nameless twin, and have
the kernel copy that over with pread(), which in the same case only returns an error.

A file lock, which the kernel drops with the process, tells a stuck rank from a dead one.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from otel_train.clock import clock
from otel_train.record import liveness, state, time_of_death
from otel_train.record.label import Label
from otel_train.record.process import Process
from otel_train.record.stacks import Code
from otel_train.record.state import (
    ABOUT,
    COLLECTIVES,
    EXIT,
    LABEL,
    NAMES,
    ORDINAL,
    POSITION,
    PROGRESS,
    RUNNING,
    SAMPLED,
    SIZE,
    SLOTS,
    STATUS,
    STEP,
    RankState,
)

_libc = ctypes.PyDLL(None)  # Its calls keep the GIL, so two threads' copies cannot cross.
_pread = _libc.pread
_FIELDS, _HEAD, _WHOLE, _TAIL = map(ctypes.c_size_t, (SLOTS.start * 8, state.FIRST_NAME, SIZE, SIZE - POSITION))
_FROM_START, _FROM_POSITION = ctypes.c_int64(0), ctypes.c_int64(POSITION)
_WAIT_NUMBERS = {kind: number for number, kind in state.WAITS_BY_NUMBER.items()}

# Each StateFile's mapping. The mapping holds the lock, which a forked child must not keep alive.
_files: dict["StateFile", Any] = {}
os.register_at_fork(after_in_child=_files.clear)


class StateFile:
    """Keeps what this process has open, how far it has got, and what it has lost. `publish` makes the file.

    A slot is the index of a word: that word is the name's offset, or 0 when free, and the next is the start time.

    A store into `words` reaches the file when a span next opens or closes, and otherwise within a second.
    """

    def __init__(self) -> None:
        self._bytes = memoryview(bytearray(SIZE))
        self.words = self._bytes.cast("q")
        self._twin = -1
        self._published: tuple[Path, int] | None = None  # With its inode.
        self._free = list(SLOTS)
        self._offsets: dict[str, int] = {}
        self._used = state.FIRST_NAME
        self._position: Code | None = None
        self._label = Label()
        self._is_kept = False
        self.describe(Process(0), 0)
        self._unnamed = self._store("(unnamed)")

    def update(self, words: dict[int, int]) -> None:
        for word, value in words.items():
            self.words[word] = value
        self._copy(_HEAD)

    def write(self) -> None:
        self._copy(_HEAD)

    def step_began(self, number: int, ordinal: int, now: int) -> None:
        words = self.words
        words[STEP], words[ORDINAL], words[COLLECTIVES], words[PROGRESS], words[EXIT] = number, ordinal, 0, now, RUNNING
        if (file := _files.get(self)) is not None:  # As `_copy` does, without the cost of calling it.
            _pread(self._twin, file, _FIELDS, _FROM_START)

    def opened(self, name: int, now: int, is_progress: bool) -> int:
        """Note a span whose name is at this `offset`, and return its slot, or 0 if all are taken."""
        words, free, slot = self.words, self._free, 0
        if free:
            slot = free[-1]
            del free[-1]  # Python switches threads and runs signal handlers after a call, which pop() would be.
            words[slot + 1] = now
            words[slot] = name
        if is_progress:
            words[PROGRESS] = now
        if (file := _files.get(self)) is not None:
            _pread(self._twin, file, _HEAD, _FROM_START)
        return slot

    def closed(self, slot: int, now: int, is_progress: bool) -> None:
        if is_progress:
            self.words[PROGRESS] = now
        if slot:
            self.words[slot] = 0
            self._free.append(slot)
        if (file := _files.get(self)) is not None:
            _pread(self._twin, file, _HEAD, _FROM_START)

    def describe(self, process: Process, epoch: int) -> None:
        self._bytes[ABOUT:NAMES] = state.describe(process, epoch)

    def note_label(self, **facts: Any) -> None:
        """Change these fields of the label. Both the training thread and the export thread do."""
        for name, value in facts.items():
            setattr(self._label, name, value.encode(errors="replace").decode() if type(value) is str else value)
        self._bytes[LABEL:POSITION] = msgspec.json.encode(self._label).ljust(POSITION - LABEL)[: POSITION - LABEL]
        self._copy(_WHOLE)

    def note_position(self, code: Code) -> None:
        """Note the line at which the training thread has just been seen."""
        if code is not self._position:
            self._position = code
            self._bytes[POSITION + 8 :] = state.describe_position(code)
        self.words[SAMPLED] = clock.nanoseconds()
        if (file := _files.get(self)) is not None:
            _pread(self._twin, ctypes.byref(file, POSITION), _TAIL, _FROM_POSITION)

    def note_wait(self, kind: state.WaitsOn | None) -> None:
        """Note what the training thread has just been seen to wait on, or that this is not known."""
        self.words[state.WAITS_ON] = _WAIT_NUMBERS[kind] if kind else 0
        self.words[state.WAIT_SEEN] = clock.nanoseconds()
        self._copy(_HEAD)

    def note_hang_limit(self, nanoseconds: int) -> None:
        """Keep the hang threshold where it outlasts the last step, for a job that is ended while it is stuck."""
        if self.words[state.HANG_LIMIT] != nanoseconds:
            self.words[state.HANG_LIMIT] = nanoseconds
            self._copy(_WHOLE)

    def note_disarmed(self) -> None:
        """Note that no progress is expected from now on. The file has it within a second, at its next whole copy."""
        self.words[state.DISARMED] = clock.nanoseconds()

    def offset(self, name: str) -> int:
        if name not in self._offsets:
            if self._used > LABEL - 256:
                return self._unnamed
            self._offsets[name] = self._store(name)
        return self._offsets[name]

    def state(self) -> RankState:
        return state.parse(bytes(self._bytes), liveness.Access(is_locked=True))

    def _store(self, name: str) -> int:
        text = name.encode(errors="replace")[:255] + b"\0"
        start, self._used = self._used, self._used + len(text)
        self._bytes[start : start + len(text)] = text
        self._copy(_WHOLE)
        return start

    def _copy(self, size: ctypes.c_size_t) -> None:
        if (file := _files.get(self)) is not None:
            _pread(self._twin, file, size, _FROM_START)

    def publish(self, path: Path) -> None:
        """Write the file, or write it anew. Raise OSError if that fails."""
        if self._twin < 0:
            self._make_twin()
        draft = path.with_suffix(".draft")
        with draft.open("w+b") as file:
            file.write(self._bytes)
            file.flush()
            with contextlib.suppress(OSError):  # This file system has no locks. Readers will meet the same error.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mapped = mmap.mmap(file.fileno(), SIZE)
            inode = os.fstat(file.fileno()).st_ino
        self.words[state.IDENTITY] = liveness.identity_of(inode)
        self.words[state.SLEEP_DEADLINE] = time_of_death.record_in(draft)
        _files[self] = (ctypes.c_char * SIZE).from_buffer(mapped)
        self._copy(_WHOLE)
        draft.replace(path)
        self._published = path, inode

    def _make_twin(self) -> None:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryFile(dir=in_memory) as file:
            file.write(self._bytes)  # Real bytes: a store into a sparse mapping on a full disk is a SIGBUS too.
            file.flush()
            twin = memoryview(mmap.mmap(file.fileno(), SIZE))
            self._twin = os.dup(file.fileno())
        words = twin.cast("q")
        twin[:] = self._bytes
        self._bytes, self.words = twin, words

    def is_intact(self, path: Path) -> bool:
        """Return True if our file is at `path`, whole. One that was overwritten in place is mended."""
        self._copy(_WHOLE)
        try:
            found = path.stat()
        except OSError:
            return False
        return (path, found.st_ino) == self._published and found.st_size == SIZE

    def keep_exit_status(self) -> None:
        """Have the C library write the process's exit status into the file, after Python has gone.

        Python does not tell its exit handlers the status. glibc's on_exit() calls `function(status, argument)`, which
        is just how fputc() is called, and exit() then flushes the stream.
        """
        if self._published is None or not hasattr(_libc, "on_exit"):
            return
        _libc.fopen.restype = ctypes.c_void_p
        if stream := _libc.fopen(os.fsencode(self._published[0]), b"r+b"):
            _libc.fseek(ctypes.c_void_p(stream), ctypes.c_long(STATUS * 8), os.SEEK_SET)
            for _ in range(2):  # The second time tells a status of 0 from none.
                _libc.on_exit(_libc.fputc, ctypes.c_void_p(stream))

    def keep_until_exit(self) -> None:
        """Hold the file and its lock for as long as the process lives, even once Python has freed all else."""
        self._is_kept, self._bytes[STATUS * 8 + 1] = True, state.NOT_EXITED
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_files.get(self)))

    def restart(self) -> None:
        """Leave the file as it is, and reset the exit and the losses for the next file that is published."""
        self._let_go_of_file()
        self.update(dict.fromkeys(range(EXIT, STATUS), 0))

    def release(self) -> None:
        """Let go of the file and its twin, at exit or in a forked child."""
        if self._is_kept:
            return
        self._let_go_of_file()
        self._bytes = memoryview(bytearray(self._bytes))
        self.words = self._bytes.cast("q")
        if self._twin >= 0:
            os.close(self._twin)
            self._twin = -1

    def _let_go_of_file(self) -> None:
        _files.pop(self, None)
        if self._published is not None:
            time_of_death.stop_recording()
