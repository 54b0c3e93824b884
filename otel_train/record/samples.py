"""What is recorded of a sampled stack, and its text. These are facts alone: `judging.py` says what they mean.

docs/telemetry.md gives the format.
"""

import enum
import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from otel_train import names
from otel_train.record.spans import Attributes

MAX_FRAMES = 16

_FRAME = re.compile(r"(.*?) ([(\[{])(.*):(\d{1,9})[)\]}]")
_SHARED = re.compile(r"\^(\d{1,2})")
_SEPARATORS = str.maketrans(";\n", ",?")
_SAME_FOLDER = "*/"


@dataclass(frozen=True, slots=True)
class Code:
    """A place in a program. Its fields are keys of `report --json`."""

    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"`{self.function}` ({os.path.basename(self.file)}:{self.line})"

    def attributes(self) -> Attributes:
        """Return the place as a span's `code.*` attributes."""
        return {names.CODE_FUNCTION: self.function, names.CODE_FILE: self.file, names.CODE_LINE: self.line}

    @classmethod
    def of(cls, attributes: Attributes) -> "Code | None":
        """Return the place that a span's `code.*` attributes give, or None if they are missing or malformed."""
        function, file, line = (attributes.get(k) for k in (names.CODE_FUNCTION, names.CODE_FILE, names.CODE_LINE))
        return (
            cls(function, file, line)
            if isinstance(function, str) and isinstance(file, str) and type(line) is int
            else None
        )


class Origin(str, enum.Enum):
    """Whose code a frame is. Each value is the pair of brackets around the frame's file in the text."""

    USER = "()"
    LIBRARY = "[]"
    STANDARD = "{}"


class Frame(NamedTuple):
    """A function on the stack. A library's file is relative to where it is installed, so it starts with the package."""

    function: str
    file: str
    line: int
    origin: Origin

    @property
    def code(self) -> Code:
        return Code(self.function, self.file, self.line)

    @property
    def package(self) -> str:
        """Return the top-level package of a library's frame."""
        return package_in(self.file)

    @property
    def name(self) -> str:
        """Return the function's name without its class."""
        return self.function.rpartition(".")[2]

    @property
    def as_called(self) -> str:
        """Return a library's function as its callers know it, such as `copy.deepcopy` or `PIL.Image.resize`."""
        return f"{self.package}.{self.function.removesuffix('.__init__')}" if self.line else self.function


@functools.lru_cache(maxsize=5000)
def package_in(file: str) -> str:
    """Return the top-level package of a library's file. Older records give such a file by its whole path."""
    return re.split(r"-packages/|/lib/python3[\d.t]*/", file)[-1].partition("/")[0].removesuffix(".py")


class Activity(str, enum.Enum):
    """What the innermost frame was doing."""

    PYTHON = "python"  # Work on the host that has nothing to do with tensors.
    TENSORS = "tensor"  # An operator, a tensor operation, or native code that we know nothing of.
    LAYER = "layer"  # A matmul, or one of the other operations that models are made of.
    SYNC = "read"  # Reading a tensor, which on an accelerator waits for it.
    SLEEP = "sleep"
    BLOCKED = "blocked"  # Waiting for another thread or process.


class Fact(str, enum.Enum):
    """Something else that was true when a sample was taken."""

    IN_LOOP = "loop"  # The user's innermost frame was at a tensor operation in a `for` loop, which does not train.
    IN_MODULE = "module"  # It was inside the call of a torch module.
    IN_LAYER = "nested"  # That module's call was inside another's. It is noted only with a read.
    IN_HOOK = "hook"  # It was inside a hook or a callback of the user's.
    IN_METHOD = "method"  # The innermost frame was a model's own `forward`, `backward`, `training_step` or `step`.
    FROM_TOP = "top"  # The first frame is the training loop's own function.
    BETWEEN_PASSES = "between"  # It fell between a forward pass and its backward.
    IN_MODEL_SPAN = "pass"  # A span of the model's work was open, whose time is booked to evaluation.
    IN_WAIT = "wait"  # A `wait` span was open.
    ON_DEVICE = "device"  # It was at an operation that may wait for the accelerator that the job was on.
    LATE = "late"  # The thread had kept the GIL until it got there. It is noted only on an accelerator.
    CUT = "cut"  # There was no room for the frames further in.


class Observation(NamedTuple):
    """A stack as it is recorded. It has a `kind` where there is nothing to judge, and otherwise an activity."""

    frames: tuple[Frame, ...] = ()  # Outermost first: the user's, and then the library's under the last of those.
    call: str = ""  # The native function that the innermost frame was calling.
    activity: Activity | None = None
    facts: frozenset[Fact] = frozenset()
    kind: str = ""
    thread: str = ""  # The name of the thread, where that is not the training thread.


_ORIGINS = {origin.value[0]: origin for origin in Origin}
_ACTIVITIES = {activity.value: activity for activity in Activity}
_FACTS = {fact.value: fact for fact in Fact}


def as_field(text: str) -> str:
    """Return the text as it is written in a line, where it can hold no separator and no lone surrogate."""
    return text.translate(_SEPARATORS).encode(errors="replace").decode()


@functools.lru_cache(maxsize=2000)
def fields_of(seen: Observation) -> tuple[str, ...]:
    """Return the fields that follow the span's name: the kind or the facts, the call, and each frame.

    A frame leaves out the class, the folder or the file that it shares with the frame before.
    """
    if seen.activity is not None:
        fields = [" ".join((seen.activity.value, *sorted(fact.value for fact in seen.facts))), seen.call]
    elif seen.kind:
        fields = [f"{seen.kind} {seen.thread}".rstrip(), seen.call]
    else:
        return ()
    before = owner = ""
    for function, file, line, origin in seen.frames:
        name = function.removeprefix(owner) if owner and function.rpartition(".")[0] == owner else function
        folder, _, base = file.rpartition("/")
        is_beside = folder and folder == before.rpartition("/")[0]
        shown = "" if file == before else _SAME_FOLDER + base if is_beside else file
        fields.append(f"{name} {origin.value[0]}{shown}:{line}{origin.value[1]}")
        before, owner = file, function.rpartition(".")[0]
    return tuple(map(as_field, fields))


def fold(stacks: Iterable[tuple[str, Observation, float]]) -> str:
    """Return a line for each span's name, stack and seconds. Frames that the line before starts with become `^n`."""
    lines: list[str] = []
    before: tuple[str, ...] = ()
    rows = [(fields_of(seen), name, seconds) for name, seen, seconds in stacks]
    for fields, name, seconds in sorted(rows, key=lambda row: row[0][2:]):
        frames = fields[2:]
        shared = sum(takewhile(bool, map(eq, before, frames)))
        written = (f"^{shared}", *frames[shared:]) if shared else frames
        lines.append(f"{';'.join((as_field(name), *fields[:2], *written))} {round(seconds * 1e3)}")
        before = frames
    return "\n".join(lines)


def lines_of(text: str) -> Iterator[tuple[str, str, float]]:
    """Yield each line's span name, its other fields with no `^n` left in them, and its seconds."""
    before = ""
    for line in text.split("\n"):
        folded, _, milliseconds = line.rpartition(" ")
        if folded and milliseconds.isdecimal() and len(milliseconds) < 15:
            name, _, fields = folded.partition(";")
            before = _with_shared_frames(fields, before) if ";^" in fields else fields
            yield name, before, int(milliseconds) / 1e3


@functools.lru_cache(maxsize=5000)
def _with_shared_frames(text: str, before: str) -> str:
    fields = text.split(";")
    if len(fields) > 2 and (shared := _SHARED.fullmatch(fields[2])):
        fields[2:3] = before.split(";")[2:][: int(shared[1])]
    return ";".join(fields)


def parse(text: str) -> Observation:
    """Return the stack that a line's fields describe. Unknown facts and malformed frames are left out."""
    fields = text.split(";")
    if len(fields) < 2:
        return Observation()
    frames: list[Frame] = []
    for match in filter(None, (_FRAME.fullmatch(field[:2000]) for field in fields[2:])):
        before, file = frames[-1].file if frames else "", match[3]
        if file.startswith(_SAME_FOLDER):
            file = f"{before.rpartition('/')[0]}/{file.removeprefix(_SAME_FOLDER)}"
        owner = frames[-1].function.rpartition(".")[0] if frames and match[1].startswith(".") else ""
        frames.append(Frame(owner + match[1], file or before, int(match[4]), _ORIGINS[match[2]]))
    word, _, rest = fields[0].partition(" ")
    if word not in _ACTIVITIES:
        return Observation(tuple(frames), fields[1], kind=word, thread=rest)
    facts = frozenset(_FACTS[fact] for fact in rest.split() if fact in _FACTS)
    return Observation(tuple(frames), fields[1], _ACTIVITIES[word], facts)
