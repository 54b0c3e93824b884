"""Reads a process's state file, which says what it has open and how it ended. docs/record.md gives the layout."""

import contextlib
import enum
import fcntl
import functools
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from otel_train import names
from otel_train.clock import clock
from otel_train.phases import phase_named
from otel_train.record import layout, liveness
from otel_train.record.label import Label
from otel_train.record.liveness import Access
from otel_train.record.process import Process
from otel_train.record.stacks import Code

# The file starts with 64-bit words: these fields, and then a name's offset and a start time for each slot.
STEP, ORDINAL, COLLECTIVES, PROGRESS, THRESHOLD, EXIT, UNRECORDED, UNSENT = range(8)
SUBMITTED, WRITTEN, QUEUED, UNSENT_POINTS, STATUS, RAN_OUT, OUTPUT, SEEN = range(8, 16)
SLOTS = range(16, 256, 2)
# In bytes: the process's description as JSON, the spans' names, the label, the last sampled position, and the end.
ABOUT, NAMES, LABEL, POSITION, SIZE = 2048, 3072, 13824, 15360, 16384
SAMPLED = POSITION // 8  # The position starts with this word, its time, and goes on as JSON.
# Where the description says so, these words come before the names. time_of_death.py explains the sleep.
SLEEP_LEFT, SLEEP_LEFT_NANOSECONDS, SLEEP_DEADLINE, HANG_LIMIT, DISARMED = range(NAMES // 8, NAMES // 8 + 5)
# Later files go on with the fields of Counts, and then what the training thread waits on and when that was seen.
COUNTS = range(DISARMED + 1, DISARMED + 7)
EPOCHS, BATCHES, FORWARD_PASSES, BACKWARD_PASSES, OPTIMIZER_STEPS, TOTAL_COLLECTIVES = COUNTS
WAITS_ON, WAIT_SEEN = COUNTS.stop, COUNTS.stop + 1
IDENTITY = WAIT_SEEN + 1  # Of the file itself. A file that has this word has a label too.
FIRST_NAME = (IDENTITY + 1) * 8
_WAIT_HOLDS = 3e9  # Nanoseconds. An older reading of a wait is from before the watchdog itself was stopped.

RUNNING, FINISHED, FAILED, INTERRUPTED = range(4)
NOT_EXITED = 255  # In the byte after the exit status, from the end of the run until the process has exited by itself.

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class _About(msgspec.Struct):
    """Holds the description of the process, as the file has it."""

    host: str
    pid: _Count
    rank: _Count
    launch: str = "/0"
    run: str = "unknown"
    role: str = ""
    stage: _Count = 0
    epoch: _Time = 0
    started: _Time = 0
    born: _Time = 0
    group: str = ""
    world_size: _Count = 1
    first_name: int = NAMES


class WaitsOn(enum.Enum):
    """The kinds of thing that a stuck thread can wait on. The state file numbers them from 1, so add at the end."""

    SOCKET = "socket"
    PIPE = "pipe"
    CHILD = "child_process"
    LOCK = "lock"
    FILE_LOCK = "file_lock"
    DISK = "disk"
    SLEEP = "sleep"
    TERMINAL = "terminal"
    CPU = "cpu"  # It does not wait, but runs.
    LOCK_FILE = "lock_file"  # It polls until a file is gone.


WAITS_BY_NUMBER = dict(enumerate(WaitsOn, 1))


class Counts(NamedTuple):
    """Says how many of each a process has begun since it started. They show how one rank got out of step."""

    epochs: int = 0  # Passes over a DataLoader of training data.
    batches: int = 0  # Fetched from those.
    forward_passes: int = 0  # Calls of a DDP model with gradients.
    backward_passes: int = 0
    optimizer_steps: int = 0
    collectives: int = 0


@dataclass
class Losses:
    """Counts what one process could not record or deliver."""

    unrecorded: int = 0  # Spans.
    unsent: int = 0
    unsent_points: int = 0  # Of metrics.


@dataclass
class RankState:
    """Says where one process is, or where it was when it ended."""

    process: Process
    step: int | None = None
    ordinal: int = 0  # Steps begun. Unlike `step`, it does not go back at a second train().
    collectives: int = 0  # Entered in this step.
    open: list[str] = field(default_factory=list)  # Span names, outermost first.
    alive: bool | None = None  # It is None where neither its lock nor its heartbeat says.
    exit: int = RUNNING
    status: int = 0  # The exit status, where it is known.
    idle_seconds: float = 0.0
    progress_time: int = 0  # Of its last progress, by the wall clock.
    seen_time: int = 0  # When it was last known to be alive, likewise.
    is_end_timed: bool = False  # Whether that is the very time at which it was killed.
    watched_until: int = 0  # When progress was last expected of it, likewise, or 0.
    output: str | None = None  # The digest of its trainer's output folder.
    threshold: float = 0.0  # 0 while no step is open.
    hang_limit: float = 0.0  # The threshold as it last was, or 0 where that is not known.
    losses: Losses = field(default_factory=Losses)
    unwritten: int = 0  # The spans that it still had queued when it died.
    label: Label = field(default_factory=Label)
    ran_out: bool = False  # Whether its last fetch of training data found none left.
    counts: Counts | None = None  # None if the record has none.
    waits_on: WaitsOn | None = None  # What its training thread waits on, where the system shows it.
    last_wait: tuple[WaitsOn | None, int] = (None, 0)  # The last reading of that, and its time by the wall clock.
    code: Code | None = None  # The user's line.
    call: str = ""  # The library call under that line.
    in_worker: bool = False  # Whether that line is a DataLoader worker's.
    is_code_current: bool = False  # Whether it was seen there since its last progress.
    stack: str | None = None
    path: Path | None = None

    @property
    def rank(self) -> int:
        return self.process.rank

    def waited_on_at(self, time: int) -> WaitsOn | None:
        """Return what the training thread waited on at this time by the wall clock, if the last reading shows it."""
        kind, seen = self.last_wait
        return kind if 0 <= time - seen <= _WAIT_HOLDS else None

    def is_in(self, phase: str) -> bool:
        """Return True if a span of this phase is open."""
        return any(name.partition(" ")[0] == phase for name in self.open)

    @property
    def is_starting(self) -> bool:
        """Return True if its first step is still to come."""
        return not self.ordinal and names.STARTUP in self.open

    @property
    def ending(self) -> str | None:
        """Return the innermost thing that it does once it has trained, such as its last save, if it is at one."""
        targets = (names.SAVE, names.WAIT, names.LEAVING, names.EXIT)
        known = {names.span_name(names.ENDING, target): target for target in targets}
        return next((known[name] for name in reversed(self.open) if name in known), None)

    @property
    def is_outside_steps(self) -> bool:
        """Return True if it is before its first step, or at one of the things that follow its last."""
        return self.is_starting or self.ending is not None

    @property
    def is_serving(self) -> bool:
        """Return True if the process is running a remote call for another."""
        return any(phase_named(name.partition(" ")[0]).serves_caller for name in self.open[:1])

    @property
    def stalled(self) -> bool:
        return self.exit == RUNNING and self.alive is not False and 0 < self.threshold < self.idle_seconds

    @property
    def was_killed(self) -> bool:
        return self.exit == RUNNING and self.alive is False


def describe(process: Process, epoch: int) -> bytes:
    about = {"host": process.host, "pid": process.pid, "rank": process.rank, "launch": process.attempt}
    about |= {"run": process.run, "role": process.role, "stage": process.stage, "epoch": epoch}
    about |= {"started": clock.nanoseconds(), "born": process.born, "first_name": FIRST_NAME}
    about |= {"group": process.group, "world_size": process.world_size}
    return msgspec.json.encode(about).ljust(NAMES - ABOUT)


@functools.lru_cache(maxsize=256)
def describe_position(code: Code) -> bytes:
    file, room = code.file.encode(errors="replace").decode(), SIZE - POSITION - 8
    return msgspec.json.encode({"function": code.function, "file": file, "line": code.line}).ljust(room)[:room]


def file_of(pid: int) -> Path | None:
    """Return the state file of a process on this host, or None if it has none or the system does not show it."""
    own = rb" (/.*/rank-\d+\.%d-\w+\.state)$" % pid  # A forked child may still map its parent's.
    with contextlib.suppress(OSError):
        if found := re.search(own, Path(f"/proc/{pid}/maps").read_bytes(), re.MULTILINE):
            return Path(os.fsdecode(found[1]))
    return None


def read(path: Path) -> RankState:
    """Return the state in this file. Raise OSError if it cannot be read, and ValueError if it is damaged."""
    with path.open("rb") as file:
        is_locked: bool | None = False
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            is_locked = True
        except OSError:
            is_locked = None
        state = parse(file.read(SIZE + 1), Access(is_locked, os.fstat(file.fileno()).st_ino))
    state.path = path
    stack = path.with_suffix(layout.STACK)
    state.stack = stack.read_text(errors="replace") if stack.exists() else None
    return state


def parse(content: bytes, access: Access) -> RankState:
    if len(content) != SIZE:
        raise ValueError(f"{len(content)} bytes, not {SIZE}")
    words = memoryview(content).cast("q")
    try:
        about = msgspec.json.decode(content[ABOUT:NAMES], type=_About)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its description is not valid: {error}") from None
    launch, _, restart = about.launch.rpartition("/")
    if not restart.isdecimal() or len(restart) > 9:
        raise ValueError("its launch has no restart count")
    process = Process(
        about.rank,
        about.run,
        launch,
        about.role,
        about.stage,
        about.group,
        world_size=about.world_size,
        restart=int(restart),
        host=about.host,
        pid=about.pid,
        born=about.born,
    )
    slots = sorted((words[slot + 1], words[slot]) for slot in SLOTS)
    has_ending, has_counts, has_label = (about.first_name > word * 8 for word in (DISARMED, WAIT_SEEN, IDENTITY))
    died = _time_of_death(words) if has_ending else 0
    heartbeat = max(words[SEEN], words[PROGRESS], about.started)
    is_local = process.host == socket.gethostname()
    is_copy = words[IDENTITY] != liveness.identity_of(access.inode) if has_label else None
    now = clock.wall_nanoseconds() - about.epoch
    alive = liveness.is_alive(
        access,
        has_ended=words[EXIT] != RUNNING or died > heartbeat,  # A process that is only stopped gets that time too.
        is_local=is_local,
        is_copy=is_copy,
        silent_seconds=(now - heartbeat) / 1e9,
    )
    if is_copy and not access.is_locked:
        now = heartbeat  # Whatever has happened since is not in the copy.
    elif is_local:
        now = clock.nanoseconds()  # Only on the writer's own host is its monotonic clock ours too.
    opened = [content[at : content.index(0, at)].decode(errors="replace") for _, at in slots if at]
    # A process whose run is finished is still watched until it has gone.
    lingered = (now if alive else max(words[SEEN], died)) - words[PROGRESS]
    is_stuck_at_exit = (
        content[STATUS * 8 + 1] == NOT_EXITED and words[EXIT] == FINISHED and 0 < words[THRESHOLD] < lingered
    )
    if is_stuck_at_exit:
        opened.append(names.span_name(names.ENDING, names.EXIT))
    elif words[EXIT] == FINISHED and words[THRESHOLD]:
        died = 0
    seen = max(heartbeat, died)
    watched = seen if words[THRESHOLD] else words[DISARMED] if has_ending else 0
    wait = WAITS_BY_NUMBER.get(words[WAITS_ON]) if has_counts else None
    is_wait_current = words[WAIT_SEEN] >= max(words[PROGRESS], (now if alive else seen) - _WAIT_HOLDS)

    has_died = alive is False  # What it had queued went with it.
    losses = Losses(words[UNRECORDED], words[UNSENT] + has_died * words[QUEUED], words[UNSENT_POINTS])
    status = content[STATUS * 8]
    # Ray ends an idle worker with SIGTERM, and its handler there exits with status 1.
    has_failed_at_exit = status and words[EXIT] == FINISHED and not process.group
    return RankState(
        process,
        step=words[STEP] if words[ORDINAL] else None,
        ordinal=words[ORDINAL],
        collectives=words[COLLECTIVES],
        open=opened,
        alive=alive,
        exit=RUNNING if is_stuck_at_exit else FAILED if has_failed_at_exit else words[EXIT],
        status=status,
        idle_seconds=(now - (words[PROGRESS] or about.started)) / 1e9,
        progress_time=(words[PROGRESS] or about.started) + about.epoch,
        seen_time=seen + about.epoch,
        is_end_timed=alive is False and died > 0,
        watched_until=watched and watched + about.epoch,
        output=f"{words[OUTPUT]:014x}" if words[OUTPUT] else None,
        threshold=words[THRESHOLD] / 1e9,
        hang_limit=words[HANG_LIMIT if has_ending else THRESHOLD] / 1e9,
        losses=losses,
        unwritten=has_died * max(words[SUBMITTED] - words[WRITTEN], 0),
        label=Label.parse(content[LABEL:POSITION]) if has_label else Label(),
        ran_out=bool(words[RAN_OUT]),
        counts=Counts(*(words[word] for word in COUNTS)) if has_counts else None,
        waits_on=wait if is_wait_current else None,
        last_wait=(wait, words[WAIT_SEEN] + about.epoch),
        code=_position(content),
        is_code_current=words[SAMPLED] >= words[PROGRESS],
    )


def _time_of_death(words: memoryview) -> int:
    """Return when the process was killed, by its monotonic clock, or 0 if the kernel has not said."""
    left = words[SLEEP_LEFT] * 10**9 + words[SLEEP_LEFT_NANOSECONDS]
    return words[SLEEP_DEADLINE] - left if left > 0 else 0


def _position(content: bytes) -> Code | None:
    try:
        return msgspec.json.decode(content[POSITION + 8 :], type=Code)
    except ValueError:  # There is none, or it was read as it was being written.
        return None
