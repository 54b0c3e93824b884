"""Reduces a raw stack to its site: up to 16 frames, and the facts that the stack shows about them."""

import inspect
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from otel_train import privacy
from otel_train.monitor.stacks import bytecode
from otel_train.monitor.stacks.activity import Busy, busy_with, may_wait_for_device
from otel_train.monitor.stacks.bytecode import Instructions
from otel_train.monitor.stacks.callers import is_in_models_method, is_in_users_hook, is_module_call
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.places import Places, Running, is_anonymous
from otel_train.monitor.stacks.sources import source_of
from otel_train.record.judging import subject_of
from otel_train.record.samples import MAX_FRAMES, Activity, Code, Fact, Frame, Observation, Origin

_MAX_STACKS = 1000
_USERS_FRAMES = 3
_OUTER_FRAMES = 8  # Of a library's frames that are too many, this many outer ones are kept, and the rest are inner.
_SYNC_DEPTH = 3
_PASS_THROUGH = ("traced", "traced_async", "__call__")  # Our wrappers of the user's calls.
_DECORATORS = ("contextlib", "functools", "torch.utils._contextlib", "torch.amp.autocast_mode")


class Site(NamedTuple):
    """Where a thread was, and what it was doing."""

    seen: Observation
    # What stands for the model's work: the user's last frame before any module's, or else the functions that we hook.
    entries: tuple[Frame, ...] = ()

    @property
    def activity(self) -> Activity | None:
        return self.seen.activity

    @property
    def is_users(self) -> bool:
        """Return whether any of the frames is the user's."""
        return self.seen.frames[0].origin is Origin.USER

    @property
    def frames(self) -> tuple[Code, ...]:
        """Return the user's innermost frames, outermost first, or a library's where there are none."""
        return tuple(frame.code for frame in subject_of(self.seen).frames)

    @property
    def call(self) -> str:
        """Return the name of the function that the last of `frames` was calling, if it is known."""
        return subject_of(self.seen).call

    def as_kind(self, kind: str, thread: str = "") -> Observation:
        """Return the stack as it is recorded where there is nothing to judge, such as in a DataLoader worker."""
        frames = self.seen.frames
        if Fact.FROM_TOP in self.seen.facts and len(frames) > 1 and frames[1].origin is frames[0].origin:
            frames = frames[1:]
        return Observation(frames, self.seen.call, kind=kind, thread=thread)


class Sites:
    """Works out the site of each stack, and remembers it. It holds code objects, and never a frame."""

    def __init__(self) -> None:
        self._loop: RawStack = ()
        # The key has the ids of code objects, and the value holds those so that the ids stay theirs.
        self._sites: dict[object, tuple[object, Site | None]] = {}
        self._places = Places()
        self._instructions = Instructions()

    def steps_begin_on(self, stack: RawStack) -> None:
        """Note the stack on which a step begins. Frames that others share with it are around the whole loop."""
        if stack != self._loop:
            self._loop, self._sites = stack, {}

    def innermost_users(self, stack: RawStack) -> Code | None:
        """Return the user's innermost line, or that of an installed package which is being run as the program."""
        return None if (frame := self.innermost_of_program(stack)) is None else frame.code

    def innermost_of_program(self, stack: RawStack) -> Frame | None:
        """Return the same line as `innermost_users`, with its origin."""
        for code, offset in stack:
            if (source := source_of(code.co_filename)).is_program and not is_anonymous(code):
                return self._places.line_of(Running(code, offset, source))
        return None

    def users_lines(self, stack: RawStack) -> set[Frame]:
        """Return each line of the user's that is on the stack."""
        running = (Running(code, offset, source_of(code.co_filename)) for code, offset in stack)
        return {self._places.line_of(frame) for frame in running if frame.source.is_users}

    def trimmed(self, stack: RawStack) -> tuple[RawStack, Code | None]:
        """Return the stack without a library's modules around its innermost one, and the program's innermost line.

        Most samples are of a model, and once trimmed there are few different ones. One call of a module is left, to
        show that there were others.
        """
        innermost = outermost = 0
        position = None
        for index, (code, offset) in enumerate(stack):
            if code.co_name == "_call_impl":
                innermost, outermost = innermost or index + 1, index + 1
            elif (source := source_of(code.co_filename)).is_program and not is_anonymous(code):
                position = self._places.line_of(Running(code, offset, source)).code
                break
        return stack[:innermost] + stack[outermost - (outermost > innermost) :], position

    def in_words(self, stack: RawStack) -> str:
        """Return the frames as Python prints them, but with no source line, which can hold a prompt or a secret."""
        theirs = [(code, offset) for code, offset in stack if not source_of(code.co_filename).is_ours]
        programs = [frame for frame in theirs if source_of(frame[0].co_filename).is_program]
        own = [frame for frame in programs if not is_anonymous(frame[0])][:1]
        kept = theirs[:40] + [frame for frame in own if frame not in theirs[:40]]
        places = (privacy.public_place(code, bytecode.line_at(code, offset)) for code, offset in reversed(kept))
        return "\n".join(f'  File "{file}", line {line}, in {function}' for function, file, line in places)

    def of(self, stack: RawStack, *, is_training_thread: bool = False) -> Site | None:
        """Return the stack's site, or None if it is empty or was in our own code."""
        codes, offsets = zip(*stack, strict=True) if stack else ((), ())
        key = tuple(map(id, codes)), offsets, is_training_thread
        if (known := self._sites.get(key)) is None:
            if len(self._sites) > _MAX_STACKS:
                self._sites.clear()
            known = self._sites[key] = codes, self._work_out(stack, self._loop if is_training_thread else ())
        return known[1]

    def _work_out(self, stack: RawStack, loop: RawStack) -> Site | None:
        shared = _shared_with(stack, loop)
        inside = stack[: len(stack) - max(shared - 1, 0)]
        frames = [Running(code, offset, source_of(code.co_filename)) for code, offset in reversed(inside)]
        ours = [frame for frame in frames if frame.source.is_ours]
        if len(ours) == len(frames) or (ours and ours[-1].code.co_name not in _PASS_THROUGH):
            return None
        top = frames[0] if shared else None
        frames = [frame for frame in frames if frame.source.module not in _DECORATORS] or frames
        hooked = _hooked(frames)
        frames = [frame for frame in frames if not frame.source.is_ours] or frames

        users = [index for index, frame in enumerate(frames) if frame.source.is_users]
        modules = [index for index, frame in enumerate(frames) if is_module_call(frame)]
        below = frames[users[-1] + 1 :] if users else frames
        if modules and modules[-1] > max(users, default=-1):
            caller, called = None, frames[modules[-1] + 1 :] or frames[-1:]
        else:
            caller, called = frames[users[-1]] if users else None, below
        # Every backend has a function of this name, and whatever runs under it is waiting for the device.
        waits_for_device = any(frame.code.co_name == "synchronize" for frame in frames[-_SYNC_DEPTH:])
        busy = Busy(Activity.SYNC) if waits_for_device else busy_with(caller, called, self._instructions)

        named = [frames[index] for index in users if not frames[index].is_anonymous] or [frames[i] for i in users[-1:]]
        named = named[-_USERS_FRAMES:]
        kept = [*named, *_essential(below, MAX_FRAMES - len(named))] or frames[-1:]
        facts = {
            Fact.IN_LOOP: bool(busy.loop) and not (caller is top and loop[-shared][1] in busy.loop),
            Fact.IN_MODULE: bool(modules),
            Fact.IN_LAYER: sum(frames[index].code.co_name == "_call_impl" for index in modules) > 1,
            Fact.IN_HOOK: bool(users) and is_in_users_hook(frames, self._instructions),
            Fact.IN_METHOD: busy.activity is Activity.SLEEP and is_in_models_method(frames),
            Fact.FROM_TOP: kept[0] is top,
        }
        outside = frames[: modules[0]] if modules else frames
        entries = [frame for frame in outside if frame.source.is_users][-1:] or hooked or _last_caller(outside or kept)
        true_facts = frozenset(fact for fact, is_true in facts.items() if is_true)
        seen = Observation(self._recorded(kept, top), busy.call, busy.activity, true_facts)
        if may_wait_for_device(seen) and Fact.IN_LAYER in true_facts:  # A library's read is named by its line, too.
            seen = seen._replace(frames=(*seen.frames[:-1], self._places.line_of(kept[-1])))
        return Site(seen, self._recorded(entries, top))

    def _recorded(self, frames: Sequence[Running], top: Running | None) -> tuple[Frame, ...]:
        """Return the frames as they are recorded. Only the user's and the loop's own have the line that they are at."""
        places = self._places
        return tuple(places.line_of(f) if f.source.is_users or f is top else places.function_of(f) for f in frames)


def _shared_with(stack: RawStack, loop: RawStack) -> int:
    """Return how many of the stack's outer frames are those of the stack on which a step begins."""
    shared = 0
    for (code, _), (loops_code, _) in zip(reversed(stack), reversed(loop), strict=False):
        if code is not loops_code:
            break
        shared += 1
    while shared and source_of(stack[-shared][0].co_filename).is_ours:
        shared -= 1  # The hook in which the step began wraps other calls too.
    return shared


def _hooked(frames: Sequence[Running]) -> list[Running]:
    """Return the frames of the functions that we hook, other than torch's."""
    plain = [frame for frame in frames if frame.source.is_ours or not frame.code.co_flags & inspect.CO_NESTED]
    hooked = [inner for outer, inner in pairwise(plain) if outer.code.co_name == "traced" and outer.source.is_ours]
    return [frame for frame in hooked if frame.source.package not in ("torch", "otel_train")]


def _last_caller(frames: Sequence[Running]) -> Sequence[Running]:
    """Return the innermost frame that is neither torch's nor the standard library's, or else the innermost of all."""
    callers = [frame for frame in frames if frame.source.package != "torch" and not frame.source.is_standard]
    return (callers or frames)[-1:]


def _essential(below: Sequence[Running], most: int) -> list[Running]:
    """Return at most `most` of a library's frames, without plumbing, recursion, and the standard library's insides."""
    telling = [frame for frame in below if not (frame.is_anonymous or frame.is_decorator or is_module_call(frame))]
    runs = [list(run) for _, run in groupby(telling, lambda frame: frame.source.is_standard or frame.source.package)]
    runs = [run[:1] if run[0].source.is_standard else run for run in runs]
    frames = _once_each([frame for run in runs for frame in run])
    if len(frames) > most:
        # What tells most is where each package was entered, and from where it called the next.
        frames = _once_each([*(frame for run in runs[:-1] for frame in (run[0], *run[1:][-3:])), *runs[-1]])
    return frames if len(frames) <= most else frames[:_OUTER_FRAMES] + frames[_OUTER_FRAMES - most :]


def _once_each(frames: list[Running]) -> list[Running]:
    """Return the first frame of each function. The innermost frame stays last, even if its function came before."""
    first = {id(frame.code): frame for frame in reversed(frames)}
    kept = [frame for frame in frames if first[id(frame.code)] is frame]
    return kept if not kept or kept[-1].code is frames[-1].code else [*kept, frames[-1]]
