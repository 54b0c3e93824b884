"""A process's state file, which says what it has open and how it ended. docs/record.md gives the layout."""

import fcntl
import functools
import socket
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from otel_train.clock import clock
from otel_train.phases import phase_named
from otel_train.record import layout
from otel_train.record.process import Process
from otel_train.record.stacks import Code

# The file starts with 64-bit words: these fields, and then a name's offset and a start time for each slot.
STEP, ORDINAL, COLLECTIVES, PROGRESS, THRESHOLD, EXIT, UNRECORDED, UNSENT = range(8)
SUBMITTED, WRITTEN, QUEUED, UNSENT_POINTS, STATUS, RAN_OUT, OUTPUT, SEEN = range(8, 16)
SLOTS = range(16, 256, 2)
# In bytes: the process's description as JSON, the spans' names, the last sampled position, and the end.
ABOUT, NAMES, POSITION, SIZE = 2048, 3072, 15360, 16384
SAMPLED = POSITION // 8  # The position starts with this word, its time, and goes on as JSON.

RUNNING, FINISHED, FAILED, INTERRUPTED = range(4)


@dataclass
class Losses:
    """What one process could not record or deliver."""

    unrecorded: int = 0  # Spans.
    unsent: int = 0
    unsent_points: int = 0  # Of metrics.


@dataclass
class RankState:
    """Where one process is, or where it was when it ended."""

    process: Process
    step: int | None = None
    ordinal: int = 0  # Steps begun. Unlike `step`, it does not go back at a second train().
    collectives: int = 0  # Entered in this step.
    open: list[str] = field(default_factory=list)  # Span names, outermost first.
    alive: bool | None = None
    exit: int = RUNNING
    status: int = 0  # The exit status, where it is known.
    idle_seconds: float = 0.0
    progress_time: int = 0  # Of its last progress, by the wall clock.
    seen_time: int = 0  # When it was last known to be alive, likewise.
    output: str | None = None  # The digest of its trainer's output folder.
    threshold: float = 0.0  # 0 while no step is open.
    losses: Losses = field(default_factory=Losses)
    ran_out: bool = False  # Whether its last fetch of training data found none left.
    code: Code | None = None  # The user's line.
    call: str = ""  # The library call under that line.
    in_worker: bool = False  # Whether that line is a DataLoader worker's.
    is_code_current: bool = False  # Whether it was seen there since its last progress.
    stack: str | None = None
    path: Path | None = None

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def is_serving(self) -> bool:
        """Whether it is in a call from another process."""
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
    about |= {"started": clock.nanoseconds(), "born": process.born}
    about |= {"group": process.group, "world_size": process.world_size}
    return msgspec.json.encode(about).ljust(NAMES - ABOUT)


@functools.lru_cache(maxsize=256)
def describe_position(code: Code) -> bytes:
    file, room = code.file.encode(errors="replace").decode(), SIZE - POSITION - 8
    return msgspec.json.encode({"function": code.function, "file": file, "line": code.line}).ljust(room)[:room]


def read(path: Path) -> RankState:
    """Raises OSError, or ValueError if the file is damaged."""
    with path.open("rb") as file:
        alive: bool | None = False
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            alive = True
        except OSError:
            alive = None
        try:
            state = parse(file.read(SIZE + 1), alive)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("its description is incomplete") from error
    state.path = path
    stack = path.with_suffix(layout.STACK)
    state.stack = stack.read_text(errors="replace") if stack.exists() else None
    return state


def parse(content: bytes, alive: bool | None) -> RankState:
    if len(content) != SIZE:
        raise ValueError(f"{len(content)} bytes, not {SIZE}")
    words = memoryview(content).cast("q")
    about = msgspec.json.decode(content[ABOUT:NAMES])
    launch, _, restart = about.get("launch", "/0").rpartition("/")
    process = Process(
        about["rank"],
        about.get("run", "unknown"),
        launch,
        about.get("role", ""),
        about.get("stage", 0),
        about.get("group", ""),
        world_size=about.get("world_size", 1),
        restart=int(restart),
        host=about["host"],
        pid=about["pid"],
        born=about.get("born", 0),
    )
    slots = sorted((words[slot + 1], words[slot]) for slot in SLOTS)
    # Only on the writer's own host is its monotonic clock ours too.
    is_local = process.host == socket.gethostname()
    now = clock.nanoseconds() if is_local else clock.wall_nanoseconds() - about.get("epoch", 0)

    losses = Losses(words[UNRECORDED], words[UNSENT], words[UNSENT_POINTS])
    if alive is False:  # What it had queued went with it.
        losses.unrecorded += max(words[SUBMITTED] - words[WRITTEN], 0)
        losses.unsent += words[QUEUED]
    status = content[STATUS * 8]
    # Ray ends an idle worker with SIGTERM, and its handler there exits with status 1.
    has_failed_at_exit = status and words[EXIT] == FINISHED and not process.group
    return RankState(
        process,
        step=words[STEP] if words[ORDINAL] else None,
        ordinal=words[ORDINAL],
        collectives=words[COLLECTIVES],
        open=[content[at : content.index(0, at)].decode(errors="replace") for _, at in slots if at],
        alive=alive,
        exit=FAILED if has_failed_at_exit else words[EXIT],
        status=status,
        idle_seconds=(now - words[PROGRESS]) / 1e9,
        progress_time=(words[PROGRESS] or about.get("started", 0)) + about.get("epoch", 0),
        seen_time=max(words[SEEN], words[PROGRESS], about.get("started", 0)) + about.get("epoch", 0),
        output=f"{words[OUTPUT]:014x}" if words[OUTPUT] else None,
        threshold=words[THRESHOLD] / 1e9,
        losses=losses,
        ran_out=bool(words[RAN_OUT]),
        code=_position(content),
        is_code_current=words[SAMPLED] >= words[PROGRESS],
    )


def _position(content: bytes) -> Code | None:
    try:
        return Code(**msgspec.json.decode(content[POSITION + 8 :]))
    except (ValueError, TypeError):  # There is none, or it was read as it was being written.
        return None
