"""Finds the function that holds most of some sampled time, and the library's function under it."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from otel_train import names
from otel_train.analysis.model.trails import main_trail, trails_of
from otel_train.passive import LIBRARIES
from otel_train.record import stacks
from otel_train.record.breakdown import Part
from otel_train.record.samples import Frame, Origin, package_in
from otel_train.record.stacks import Code, Stack

T = TypeVar("T")

Seconds = dict[Stack, float]
# A function, or one line where the function is the training loop's own.
Key = tuple[str, str, int]


@dataclass
class Cause:
    """A function that holds much of some time, and the trail from it down to where that time goes."""

    key: Key
    code: Code  # The user's line that holds most, or a library's function where no frame is the user's.
    call: str  # The call under that line, if one holds most. In a wait it is the collective.
    stacks: Seconds
    library: Code | None = None  # The innermost function of a library that still holds most of the time.
    is_users: bool = True
    caller: Code | None = None  # Where `code` is a helper library's: the trainer's function that mostly leads to it.

    @property
    def seconds(self) -> float:
        return sum(self.stacks.values())

    @property
    def part(self) -> Part:
        """Return the part that holds most of the cause's time."""
        return _heaviest((stack.part, seconds) for stack, seconds in self.stacks.items())[0]

    @property
    def package(self) -> str:
        """Return the top-level package of `library`, or an empty string if there is none."""
        return "" if self.library is None else package_in(self.library.file)

    @property
    def deeper(self) -> Code | None:
        """Return `library`, unless `code` or `call` names that function already."""
        library = self.library
        if library is None or library == self.code:
            return None
        return (
            None
            if Frame(library.function, library.file, library.line, Origin.LIBRARY).as_called == self.call
            else library
        )

    def __str__(self) -> str:
        words = [str(self.code) if self.is_users else _with_package(self.code)]
        if self.caller is not None:
            words.append(f"called from {_with_package(self.caller)}")
        calling = [f"calling `{self.call}`"] if self.call else []
        if self.call == names.TENSOR_LOOP:
            words.append("a Python loop of tensor operations")
        elif self.call == names.SHORT_PYTHON:
            words.append("in short stretches of plain Python just before that line")
        elif self.deeper is None:
            words += calling
        elif all(stack.kind == stacks.WAIT for stack in self.stacks):
            words += [f"and under it {_with_package(self.deeper)}", *calling]
        else:  # A special method, such as a loader's `__next__`, is not a call that the user wrote.
            is_written = self.is_users and not self.call.endswith("__")
            words += [*(calling if is_written else ()), f"and under it {_with_package(self.deeper)}"]
        return ", ".join(words)


def _with_package(code: Code) -> str:
    package = package_in(code.file)
    if not package or not code.line:
        return str(code)
    return f"`{code.function}` of {package} ({os.path.basename(code.file)}:{code.line})"


def keys_of(stack: Stack) -> list[Key]:
    """Return the key of each of the stack's frames, outermost first."""
    by_line = stack.kind in (stacks.LINE, stacks.MODEL, stacks.WAIT)
    return [(frame.function, frame.file, frame.line if by_line else 0) for frame in stack.frames]


def leading_cause(seconds: Seconds, at_least: float = 0.0) -> Cause | None:
    """Return the function with the most time, or the innermost under it that holds most of that.

    Return None if no function has `at_least` seconds.
    """
    inclusive: defaultdict[Key, float] = defaultdict(float)
    for stack, value in seconds.items():
        for key in dict.fromkeys(keys_of(stack)):
            inclusive[key] += value
    best = max(inclusive, key=inclusive.__getitem__, default=None)
    if best is None or inclusive[best] <= 0 or inclusive[best] < at_least:
        return None
    under = {stack: value for stack, value in seconds.items() if best in keys_of(stack)}
    half = inclusive[best] / 2
    for _ in range(max(len(stack.frames) for stack in under)):
        best = _holding_most(under, best, half) or best
        under = {stack: value for stack, value in under.items() if best in keys_of(stack)}

    def frame_of(stack: Stack) -> Code:
        return stack.frames[_last_index(keys_of(stack), best)]

    code, at_line = _heaviest((frame_of(stack), value) for stack, value in under.items())
    call, in_call = _heaviest((stack.call, value) for stack, value in under.items() if frame_of(stack) == code)
    is_users = next(stack.is_users for stack in under if frame_of(stack) == code)
    trail = main_trail((t, share * value) for stack, value in under.items() for t, share in trails_of(stack))
    cause = Cause(best, code, call if in_call > at_line / 2 else "", under, _innermost(trail), is_users)
    if not is_users:
        at = trail.index(code) if code in trail else len(trail)
        cause.library = _innermost(trail[at:]) or code
        if code in trail and package_in(code.file) not in LIBRARIES:
            others = ("torch", package_in(code.file))
            cause.caller = _innermost([caller for caller in trail[:at] if package_in(caller.file) not in others])
    return cause


def _innermost(trail: Sequence[Code]) -> Code | None:
    """Return the last function of an installed library, or else the first of the standard library."""
    named = [code for code in trail if code.line]
    installed = [code for code in named if package_in(code.file) not in sys.stdlib_module_names]
    return installed[-1] if installed else next(iter(named), None)


def _holding_most(seconds: Seconds, outer: Key, half: float) -> Key | None:
    """Return the function that `outer` calls, if one holds over `half`."""
    called: defaultdict[Key, float] = defaultdict(float)
    for stack, value in seconds.items():
        keys = keys_of(stack)
        for key in keys[_last_index(keys, outer) + 1 :][:1]:
            called[key] += value
    return next((key for key, value in called.items() if value > half), None)


def _last_index(keys: list[Key], key: Key) -> int:
    return len(keys) - 1 - keys[::-1].index(key)


def _heaviest(pairs: Iterable[tuple[T, float]]) -> tuple[T, float]:
    sums: defaultdict[T, float] = defaultdict(float)
    for item, value in pairs:
        sums[item] += value
    return max(sums.items(), key=lambda pair: pair[1])
