"""The small tables that a rank's span holds, each as one attribute of JSON text. docs/telemetry.md has their fields."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from otel_train.record.breakdown import Part
from otel_train.record.samples import Code
from otel_train.record.spans import Attributes

T = TypeVar("T")

Amount = Annotated[float, Meta(ge=0, le=1e30)]
_ZERO = 0.0  # A field is left out of the text only if it holds this very object.


class Stretches(Struct, gc=False, omit_defaults=True):
    """Sums over the stretches between one mark and the next, in seconds."""

    # The host's time after the device had reached the first of the two marks. Only then can the device be idle.
    seconds: Amount = _ZERO
    # Of that time, as much as the work that was still queued at the second mark. The device may have been busy for it.
    backlog: Amount = _ZERO
    # Of that time, all of any stretch in which the host may have been held back by a full queue.
    maybe_full: Amount = _ZERO


class Closer(Stretches):
    """The same sums by the marks between modules, for stretches that come to `coarse` seconds without those."""

    coarse: Amount = _ZERO
    marks: Amount = _ZERO
    ours: Amount = _ZERO  # The seconds by which making them held the device up. They are in none of the other sums.


class CaughtUp(Stretches, kw_only=True):
    """The time in one part of a step for which the device had caught up with the host."""

    phase: str
    target: str | None = None
    closer: Closer | None = None  # Only in a step whose modules were timed.

    @property
    def part(self) -> Part:
        return Part(self.phase, self.target)


class ModuleRow(Struct, gc=False, omit_defaults=True):
    """The self time and the work, in one step, of all the modules of one class that are inside one other class."""

    name: str
    inside: str | None = None
    # A layer is one of torch's own classes with no modules in it. A function is an autograd function or a plain one.
    kind: Literal["module", "layer", "function"] = "module"
    calls: Amount = _ZERO
    forward: Amount = _ZERO
    backward: Amount = _ZERO
    recompute: Amount = _ZERO
    idle: Amount = _ZERO  # Of those three, the seconds for which the device most likely had nothing to do.
    flops: Amount | None = _ZERO  # It is None if there was a kernel that we cannot see into.
    elements: Amount = _ZERO  # Of the tensors that it made or, if those are more, that it was given.
    passes: Annotated[int, Meta(ge=1, le=1 << 32)] = 1  # The most backward passes that went through one of its calls.
    is_compiled: bool = False
    setting: str | None = None  # A known slow path that it is on.
    code: Code | None = None

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.recompute


class ModuleTable(Struct, gc=False, omit_defaults=True):
    """The modules of a step in which they were to be timed, or why they were not."""

    rows: tuple[ModuleRow, ...] = ()
    why_not: str | None = None
    has_functions: bool = False  # Whether the functions between the models' calls have rows of their own.


class Collective(Struct, gc=False, omit_defaults=True):
    """The sums over one step's calls of one collective."""

    name: str
    calls: Amount = _ZERO
    seconds: Amount = _ZERO  # For which this rank was blocked in them.
    bytes: Amount | None = _ZERO  # Of the whole arrays. It is None if any call's is not known.
    bus_bytes: Amount | None = _ZERO  # As nccl-tests counts them. It is also None if any call ran beside other work.


def rounded(figure: float) -> float:
    """Return the figure as it is written: to a microsecond, and not at all if that makes it zero."""
    return round(max(figure, 0.0), 6) or _ZERO


def encode(table: object) -> str:
    return msgspec.json.encode(table).decode()


def decode(attributes: Attributes, key: str, kind: type[T]) -> T | None:
    """Return the table in this attribute, or None if there is none. A backend may have cut a long one short."""
    if type(text := attributes.get(key)) is not str:
        return None
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        return None
