"""Reads what a frame is doing from its instruction. A function written in C has no frame, so only this can name it."""

import dis
import enum
import functools
import sys
from bisect import bisect_left, bisect_right
from operator import attrgetter, itemgetter
from types import CodeType
from typing import NamedTuple

CALL, OPERATOR, MATMUL = "call", "operator", "matmul"
INTERPRETING = "interpreting"  # At a function's start or a loop's end, where Python pauses a thread that keeps the GIL.
TRUTH = "__bool__"  # At the test of an `if` or an `assert`, which reads a tensor.
OTHER = "other"  # Such as storing a name, which may free a tensor.

_MAX_CACHED = 10_000
_MAX_LISTINGS = 40  # Each takes about 100 kB.

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
# Python does not pause a thread at these. One that is found there has let go of the GIL, as tensors' operators do.
_OPERATORS = ("BINARY", "INPLACE", "UNARY", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE", "FORMAT")
# Nor at these, except in Python 3.10, which pauses a thread at any jump.
_TESTS = ("TO_BOOL",) if sys.version_info < (3, 11) else ("TO_BOOL", "POP_JUMP", "JUMP_IF")
_ENDS_A_BLOCK = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")


class Doing(NamedTuple):
    """What one instruction does."""

    operation: str
    root: str = ""  # The global name that a call's function starts with, if it does.
    attributes: tuple[str, ...] = ()  # Those that lead from there, or from some other value, to the function.
    loop: range = range(0)  # The offsets of the innermost `for` around it, unless that one trains.
    unpacks: bool = False  # Whether it is a call that passes `*args` or `**kwargs`.


def line_at(code: CodeType, offset: int) -> int:
    """Return the line of the instruction at this offset. One that has no line takes that of the one before."""
    ranges = list(code.co_lines())
    reached = ranges[: bisect_right(ranges, offset, key=itemgetter(0))]
    return next((line for _, _, line in reversed(reached) if line), code.co_firstlineno)


class Loop(enum.Enum):
    """The two kinds of loop."""

    FOR = enum.auto()
    WHILE = enum.auto()


@functools.lru_cache(maxsize=500)
def loop_around(code: CodeType, offset: int) -> Loop | None:
    """Return the kind of the innermost loop around the instruction at this offset, if there is one.

    A loop is a jump back that can be reached from there. Python 3.12 also jumps back from each exception handler.
    """
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    first = max(bisect_right(instructions, offset, key=attrgetter("offset")) - 1, 0)
    ahead, starts, falls_through = set(), [], True
    for index in range(first, len(instructions)):
        if not (falls_through or index in ahead):
            continue
        instruction = instructions[index]
        falls_through = not instruction.opname.startswith(_ENDS_A_BLOCK)
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            target = bisect_left(instructions, instruction.argval, key=attrgetter("offset"))
            ahead.add(target)
            if target <= first and instructions[target].opname != "SEND":  # That is an `await` or a `yield from`.
                starts.append(target)
    if not starts:
        return None
    return Loop.FOR if instructions[max(starts)].opname == "FOR_ITER" else Loop.WHILE


class Instructions:
    """Tells what an instruction does, and remembers it."""

    def __init__(self) -> None:
        # Each key has the id of a code object, and the value holds that so that the id stays its own.
        self._doings: dict[tuple[int, int], tuple[CodeType, Doing]] = {}
        self._listings: dict[int, tuple[CodeType, _Listing]] = {}

    def at(self, code: CodeType, offset: int) -> Doing:
        """Return what the instruction at this offset does."""
        if (known := self._doings.get((id(code), offset))) is None:
            if len(self._doings) > _MAX_CACHED:
                self._doings.clear()
            if (listing := self._listings.get(id(code))) is None:
                if len(self._listings) > _MAX_LISTINGS:
                    self._listings.clear()
                listing = self._listings[id(code)] = code, _Listing(code)
            known = self._doings[id(code), offset] = code, listing[1].at(offset)
        return known[1]


class _Listing:
    """Holds the disassembled instructions of one function."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in self._instructions]
        self._loops = [range(i.offset, i.argval) for i in self._instructions if i.opname == "FOR_ITER"]
        self._backwards = [i.offset for i in self._instructions if i.opname in _ATTRIBUTES and i.argval == "backward"]

    def at(self, offset: int) -> Doing:
        index = max(bisect_right(self._offsets, offset) - 1, 0)
        instruction = self._instructions[index]
        loop = self._loop_around(instruction.offset)
        if "CALL" in instruction.opname:
            return Doing(CALL, *self._callee(index), loop, unpacks=instruction.opname.endswith("FUNCTION_EX"))
        if instruction.argrepr in ("@", "@=") or "MATRIX" in instruction.opname:
            return Doing(MATMUL, loop=loop)
        jumps_back = "JUMP" in instruction.opname and instruction.argval <= instruction.offset
        if jumps_back or offset < 0 or instruction.opname == "RESUME":
            return Doing(INTERPRETING, loop=loop)
        if instruction.opname.startswith(_TESTS):
            return Doing(TRUTH, loop=loop)
        return Doing(OPERATOR if instruction.opname.startswith(_OPERATORS) else OTHER, loop=loop)

    def _loop_around(self, offset: int) -> range:
        loop = next((loop for loop in reversed(self._loops) if offset in loop and offset != loop.start), range(0))
        return range(0) if any(backward in loop for backward in self._backwards) else loop

    def _callee(self, call: int) -> tuple[str, tuple[str, ...]]:
        index = self._end_of_callee(call)
        attributes: list[str] = []
        while index >= 0 and self._instructions[index].opname in _ATTRIBUTES:
            attributes.insert(0, self._instructions[index].argval)
            index -= 1
        is_global = index >= 0 and self._instructions[index].opname in _GLOBALS
        return self._instructions[index].argval if is_global else "", tuple(attributes)

    def _end_of_callee(self, call: int) -> int:
        """Return the index of the instruction that loads the called function, or -1 if it cannot be found."""
        place = getattr(self._instructions[call], "positions", None)
        if place is None:  # Python 3.10 has no columns. The function is what lies under the arguments on the stack.
            arguments = -self._effect(call) - (1 if self._instructions[call].opname == "CALL_METHOD" else 0)
            index = call - 1
            while arguments > 0 and index >= 0:
                arguments -= self._effect(index)
                index -= 1
            return index if arguments == 0 else -1
        # The function starts where the call does, and the arguments start later.
        for index in reversed(range(call)):
            other = getattr(self._instructions[index], "positions", None)
            if other and (other.lineno, other.col_offset) == (place.lineno, place.col_offset) and self._is_load(index):
                return index
        return -1

    def _is_load(self, index: int) -> bool:
        name = self._instructions[index].opname
        return name.startswith("LOAD") and not name.startswith("LOAD_CONST")

    def _effect(self, index: int) -> int:
        instruction = self._instructions[index]
        return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
