"""Judges a recorded stack: what kind of time it is, and which of its frames a finding may name.

The report judges each stack when it reads it. The writer asks too, but only to label hot spans and metrics, and to
choose which stacks get their full depth.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from otel_train import names
from otel_train.passive import LIBRARIES
from otel_train.phases import Phase, phase_named
from otel_train.record.breakdown import Part
from otel_train.record.samples import Activity, Code, Fact, Frame, Observation, Origin

# What a stack's time is.
OWN = "own"  # The program's work on the host, which its author can change.
LINE = "line"  # The same, in the training loop's own function, where each line stands alone.
MODEL = "model"  # The model's work.
SYNC = "sync"  # Waiting for the device.
READ = "repeated_read"  # The same, at a line that does so in each layer or in a loop.
HIDDEN = "hidden"  # Whatever the host did while the device was behind it, which cost nothing.
WAIT = "wait"  # Waiting for another process, in a `wait` span.
WORKER = "worker"  # A DataLoader worker's time, which runs beside the step.
THREAD = "thread"  # What the training thread lost while another thread held the GIL.
REST = ""  # Sampled time for whose stacks there was no room.

_NAMED = 3  # The innermost frames that may be named. Those further out lead to too much else.
_NAMED_IN_ANOTHER_LIBRARY = 4
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.t]*/|^<frozen ")

Trail = tuple[Code, ...]


@dataclass(frozen=True, slots=True)
class Stack:
    """What was running in a part of a step.

    Two stacks are equal if their first five fields are. Where exactly a sample fell inside a library is chance, and
    leaving that out lets one set of steps be subtracted from another.
    """

    part: Part
    kind: str = REST
    frames: tuple[Code, ...] = ()  # Outermost first. They are the user's, or else those of a library that may be named.
    call: str = ""  # The library's or native function that the last of them was calling.
    thread: str = ""  # The name of the other thread, for THREAD.
    # The library frames under the user's last one. Where `frames` are a library's, they are among these.
    below: Trail = field(default=(), compare=False)
    is_users: bool = field(default=True, compare=False)
    # Where this stack stands for many samples: each `below` that they had, with its share of their time.
    trails: tuple[tuple[Trail, float], ...] = field(default=(), compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.part, self.kind, self.frames, self.call, self.thread)))

    def __hash__(self) -> int:
        return self._hash


class Subject(NamedTuple):
    """The frames that may be named, the call under them, and the library's frames."""

    frames: Sequence[Frame]
    call: str
    below: Sequence[Frame]


def judge(seen: Observation, part: Part) -> Stack:
    """Return what a recorded stack means. One that was recorded with a kind keeps that kind."""
    if not seen.frames:
        return Stack(part, seen.kind or (SYNC if seen.activity is Activity.SYNC else REST), (), seen.call, seen.thread)
    kind, subject = (seen.kind, subject_of(seen)) if seen.activity is None else _verdict(seen, phase_named(part.phase))
    last = subject.frames[-1]
    return Stack(
        part,
        kind,
        tuple(frame.code for frame in subject.frames),
        subject.call,
        seen.thread,
        below=tuple(frame.code for frame in subject.below),
        is_users=last.origin is Origin.USER and not _INSTALLED.search(last.file),  # Older records mark no origin.
    )


def subject_of(seen: Observation) -> Subject:
    """Return the user's innermost frames, or a library's where there are none, with what lies under them."""
    users, below = _split(seen.frames)
    if not users:
        inside = below[1:] if Fact.FROM_TOP in seen.facts else below
        return _in_library(inside if any(f.origin is Origin.LIBRARY for f in inside) else below, seen, _NAMED)
    if Fact.FROM_TOP in seen.facts and len(users) > 1:
        users = users[1:]
    return Subject(users[-_NAMED:], _call_of(below, seen), below)


def _split(frames: Sequence[Frame]) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """Return the user's frames, and the library's under them."""
    count = len(list(takewhile(lambda frame: frame.origin is Origin.USER, frames)))
    return frames[:count], frames[count:]


def _call_of(below: Sequence[Frame], seen: Observation) -> str:
    return below[0].as_called if below and seen.call != names.ANOMALY_CALL else seen.call


def _in_library(frames: Sequence[Frame], seen: Observation, most: int) -> Subject:
    """Choose the frames to name where none is the user's.

    A trainer's outer functions lead to everything that it does, so only its innermost count. Of a library that it
    calls, the outermost count, since those say what it was asked to do.
    """
    installed = [frame for frame in frames if frame.origin is Origin.LIBRARY]
    chosen = [frame for frame in installed if frame.package != "torch"] or installed or frames[:1]
    callers = list(takewhile(lambda frame: frame.package in (chosen[0].package, *LIBRARIES), chosen))
    named = [*callers[-most:], *chosen[len(callers) :][:_NAMED_IN_ANOTHER_LIBRARY]]
    under = list(takewhile(lambda frame: frame != named[-1], reversed(frames)))[::-1]
    return Subject(named, _call_of(under, seen), _split(seen.frames)[1])


def _verdict(seen: Observation, phase: Phase) -> tuple[str, Subject]:
    facts, subject = seen.facts, subject_of(seen)
    if Fact.IN_WAIT in facts:
        return WAIT, _waiting(seen)
    is_at_top = Fact.FROM_TOP in facts and list(subject.frames) == [seen.frames[0]]
    if Fact.LATE in facts and not is_at_top and _calls_only_torch(seen.frames):
        return OWN, Subject(subject.frames, names.SHORT_PYTHON, ())
    if Fact.ON_DEVICE in facts:
        if facts.isdisjoint((Fact.IN_LAYER, Fact.IN_LOOP)):
            return SYNC, Subject(subject.frames[-1:], "", ())
        return READ, _reading(seen)
    if phase.name != names.DATA and seen.call != names.ANOMALY_CALL and Fact.IN_HOOK not in facts:
        in_model = phase.is_model_work or not facts.isdisjoint((Fact.IN_MODULE, Fact.IN_MODEL_SPAN))
        if in_model and _is_in_librarys_model(seen.frames):
            if _is_plain_python(seen, phase):
                return OWN, _in_librarys_model(seen)
            return MODEL, Subject(subject.frames[-1:], "", ())
        if _is_models_work(seen, phase, in_model=in_model, is_at_top=is_at_top):
            return MODEL, Subject(subject.frames[-1:], seen.call if seen.activity is Activity.SLEEP else "", ())
    if Fact.IN_LOOP in facts:
        subject = Subject(subject.frames, names.TENSOR_LOOP, ())
    return LINE if is_at_top else OWN, subject


def _calls_only_torch(frames: Sequence[Frame]) -> bool:
    """Return whether the user's code was at one of torch's own operations or layers, with no other library between."""
    users, below = _split(frames)
    return bool(users) and all(frame.package == "torch" for frame in below)


def _reading(seen: Observation) -> Subject:
    """Return a read's subject, which is the innermost frame that is not torch's, whoever's code that is."""
    reader = next((frame for frame in reversed(seen.frames) if frame.package != "torch"), seen.frames[-1])
    under = seen.frames[seen.frames.index(reader) + 1 :]
    return Subject([reader], _call_of(under, seen), ())


def _is_models_work(seen: Observation, phase: Phase, *, in_model: bool, is_at_top: bool) -> bool:
    """Return whether the user's code was at a tensor operation of the model's, or at a sleep that stands for one."""
    if Fact.IN_LOOP in seen.facts:
        return phase.is_update  # An optimizer has to go over its parameters.
    below = _split(seen.frames)[1]
    match seen.activity:
        case Activity.TENSORS | Activity.LAYER:
            return in_model or (Fact.BETWEEN_PASSES in seen.facts and not phase.is_host_work)
        case Activity.SLEEP:
            return in_model and (Fact.IN_METHOD in seen.facts or (is_at_top and not below))
        case Activity.BLOCKED:  # An engine may do the model's work in another process, and a stream has a `wait`.
            return in_model and (any(frame.package in LIBRARIES for frame in below) or seen.call == ".wait")
        case _:
            return False


def _is_in_librarys_model(frames: Sequence[Frame]) -> bool:
    """Return whether the model that was running is a library's, so that the user's line is only its caller."""
    users, below = _split(frames)
    return not users or any(frame.name in ("forward", "generate") for frame in below)


def _is_plain_python(seen: Observation, phase: Phase) -> bool:
    """Return whether a library's model was at something other than its tensors, its device or its engine."""
    if seen.activity is Activity.SLEEP:
        return Fact.IN_MODULE in seen.facts and Fact.IN_METHOD not in seen.facts
    return seen.activity is Activity.PYTHON and (phase.runs_model or Fact.IN_MODULE in seen.facts)


def _in_librarys_model(seen: Observation) -> Subject:
    """Name only what the innermost `forward` calls, so that the Python between a model's layers never adds up."""
    below = _split(seen.frames)[1]
    forwards = [index for index, frame in enumerate(below) if frame.name == "forward"]
    if not forwards:
        return _in_library(below, seen, 1)
    inside = below[forwards[-1] + 1 :]
    has_function = any(frame.origin is Origin.LIBRARY for frame in inside)
    return _in_library(inside if has_function else below[forwards[-1] :], seen, _NAMED)


def _waiting(seen: Observation) -> Subject:
    """Return a wait's subject, whose call is the collective and whose library frames end at its caller."""
    users, below = _split(seen.frames)
    callers = tuple(takewhile(lambda frame: frame.file != _COLLECTIVES_FILE, below))
    if len(callers) < len(below):
        call = f"torch.distributed.{below[len(callers)].function}"
    elif seen.call.startswith("torch.distributed."):
        call = seen.call
    else:
        # No collective is on the stack, as when backward waits for DDP's. Torch's own frames then say nothing more.
        callers = tuple(takewhile(lambda frame: frame.package != "torch", below))
        call = _call_of(below[len(callers) :], seen)
    return Subject(subject_of(seen._replace(frames=(*users, *callers) or seen.frames[:1])).frames, call, callers)
