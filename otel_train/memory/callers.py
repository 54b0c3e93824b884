"""Reads the stack at an error: what it is inside, and what the user's functions have yet to do before backward."""

import dis
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

from otel_train.memory import heap
from otel_train.monitor.stacks.sources import source_of
from otel_train.passive import contents, fields

_TAKES_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def is_inside(frames: Iterable[FrameType], module: str, function: str) -> bool:
    return any(frame.f_code.co_name == function and frame.f_globals.get("__name__") == module for frame in frames)


def further_work(frames: Iterable[FrameType], modules: set[int]) -> str | None:
    """Return what the callers of a model go on to do that its layers do not show, or None if there is nothing.

    `frames` are innermost first, and `modules` has the ids of the model and of its wrappers.
    """
    for frame in (frame for frame in frames if source_of(frame.f_code.co_filename).is_users):
        variables = heap.variables_of(frame)
        if id(variables.get("self")) in modules:
            continue
        ahead = [one for one in dis.get_instructions(frame.f_code) if one.offset > frame.f_lasti]
        end = next((at for at, one in enumerate(ahead) if _names(one, "backward")), None)
        aliases = set(_aliases([frame.f_globals, variables, fields(variables.get("self"))], modules))
        for one, following in pairwise(ahead[:end]):
            if _names(one, "autograd") and _names(following, "grad"):
                return "the loop takes gradients of its own, and no pass had finished"
            is_called = following.opname not in _TAKES_ATTRIBUTE and any(_names(one, name) for name in aliases)
            loops = end is not None and "JUMP" in following.opname and following.argval <= frame.f_lasti
            if is_called or loops:
                return "the loop may call the model again, and no pass had finished"
        if end is not None:
            break
    return None


def _names(instruction: dis.Instruction, name: str) -> bool:
    """Return whether the instruction loads this name. Since Python 3.13, one may load two."""
    is_load = instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST"
    return is_load and name in (contents(instruction.argval) or [instruction.argval])


def _aliases(namespaces: list[dict[str, Any]], modules: set[int]) -> Iterator[str]:
    for namespace in (*namespaces, namespaces[-1].get("_modules") or {}):
        yield from (name for name, value in list(namespace.items()) if id(value) in modules)
