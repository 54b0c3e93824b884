"""Turns sampled stacks into seconds, and finds the function that holds them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from otel_train import names
from otel_train.phases import phases_where
from otel_train.record import stacks
from otel_train.record.breakdown import Part
from otel_train.record.stacks import Code, Stack
from otel_train.record.summary import RankStep

T = TypeVar("T")

Seconds = dict[Stack, float]
# A function, or one line where the function is the training loop's own.
Key = tuple[str, str, int]

PROGRAMS_OWN = (stacks.OWN, stacks.LINE)
_BESIDE = (stacks.WORKER, stacks.THREAD)
_ON_DEVICE = phases_where(lambda phase: phase.runs_model or phase.is_update)


class Tally:
    """The stacks of some ranks' steps.

    Samples lean towards code that holds the GIL, so they give only the split of a part's time, and spans the total.
    """

    def __init__(self, ranks: Iterable[RankStep], *, on_cpu: bool) -> None:
        self.steps = 0
        self.sampled: defaultdict[Stack, float] = defaultdict(float)
        self.spent: defaultdict[Part, float] = defaultdict(float)
        for rank in ranks:
            self.steps += 1
            for part, seconds in rank.parts.items():
                self.spent[part] += seconds
            for stack, seconds in stacks.unfold(rank.stacks) if rank.stacks else ():
                self.sampled[stack] += seconds
        self._on_cpu = on_cpu
        self._on_host: defaultdict[Part, float] = defaultdict(float)
        for stack, seconds in self.sampled.items():
            if stack.kind not in (*_BESIDE, stacks.SYNC):
                self._on_host[stack.part] += seconds

    def seconds(self, part: Part | None = None, kinds: tuple[str, ...] = PROGRAMS_OWN) -> Seconds:
        """A mean for one rank's step, of each stack of these kinds."""
        chosen = (s for s in self.sampled if s.kind in kinds and s.frames and part in (None, s.part))
        return {stack: self._charge(stack) / self.steps for stack in chosen}

    def _charge(self, stack: Stack) -> float:
        sampled, on_host, spent = self.sampled[stack], self._on_host[stack.part], self.spent.get(stack.part, 0.0)
        if stack.kind in _BESIDE or not sampled:
            return sampled
        if self._on_cpu:
            return spent * sampled / on_host
        # The host runs ahead of a device. Code costs no more than the device's time in its span, and nothing where
        # the device had more to do there than the host.
        if stack.part.phase in _ON_DEVICE and on_host < 0.8 * spent:
            return 0.0
        return min(spent * sampled / on_host, sampled)

    def evidence(self, cause: "Cause") -> float:
        """The sampled seconds behind it, over all the steps."""
        return sum(self.sampled[stack] for stack in cause.stacks)


@dataclass
class Cause:
    """A function that holds much of some time."""

    key: Key
    code: Code  # With the line that holds most.
    call: str  # The library call under that line, if one holds most.
    stacks: Seconds

    @property
    def seconds(self) -> float:
        return sum(self.stacks.values())

    @property
    def part(self) -> Part:
        return _heaviest((stack.part, seconds) for stack, seconds in self.stacks.items())[0]

    def __str__(self) -> str:
        if self.call == names.TENSOR_LOOP:
            return f"{self.code}, a Python loop of small tensor operations"
        return f"{self.code}, calling `{self.call}`" if self.call else str(self.code)


def keys_of(stack: Stack) -> list[Key]:
    by_line = stack.kind in (stacks.LINE, stacks.MODEL)
    return [(frame.function, frame.file, frame.line if by_line else 0) for frame in stack.frames]


def leading_cause(seconds: Seconds, at_least: float = 0.0) -> Cause | None:
    """The function with the most time, if that is `at_least`; or the innermost under it that holds most of that."""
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
    return Cause(best, code, call if in_call > at_line / 2 else "", under)


def _holding_most(seconds: Seconds, outer: Key, half: float) -> Key | None:
    """The function that `outer` calls, if one holds over `half`."""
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
