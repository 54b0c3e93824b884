"""Names the attribute or the variable that keeps some objects alive.

Only names that are written in a file of code are given. A dictionary's key may be data, and so may the name of an
attribute that was set with `setattr`.
"""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FrameType
from typing import Any

from otel_train import privacy
from otel_train.memory import heap
from otel_train.monitor.stacks.sources import source_of
from otel_train.passive import fields, function_behind, is_a, package_of

_MAX_LEVELS = 6
_MAX_WIDTH = 8  # Each search of the heap takes longer for each object that it looks for.
_FIRST, _SECOND, _BOTH = 1, 2, 3


def holder_of(first: Any, second: Any, frames: list[FrameType]) -> str | None:
    """Return the nearest name from which both objects are reached, in words, or None if none is found.

    Two are followed, so that a list of records is named and not the field of one record.
    """
    variables, reaches = _variables(frames), {id(first): _FIRST}
    reaches[id(second)] = reaches.get(id(second), 0) | _SECOND
    level = [first, second]
    for _ in range(_MAX_LEVELS):
        for value in level:
            if reaches[id(value)] == _BOTH and (name := _attribute(value, reaches, frames) or variables.get(id(value))):
                return name
        level = _referrers(level, reaches)
    return None


def _referrers(level: list[Any], reaches: dict[int, int]) -> list[Any]:
    """Return the objects that refer to these, and note in `reaches` which of the two each one leads to."""
    found = []
    for referrer in gc.get_referrers(*level) if level else ():
        if referrer is level or package_of(type(referrer)) == "otel_train" or type(referrer) is FrameType:
            continue
        before = reached = reaches.get(id(referrer), 0)
        for number in reaches.keys() & map(id, gc.get_referents(referrer)):
            reached |= reaches[number]
        if reached != before:
            reaches[id(referrer)] = reached
            found.append(referrer)
    return sorted(found, key=lambda referrer: -reaches[id(referrer)])[:_MAX_WIDTH]


def _variables(frames: list[FrameType]) -> dict[int, str]:
    """Return the name of each value of the user's functions on the stack, by its id."""
    found: dict[int, str] = {}
    for frame in frames:
        if source_of((code := frame.f_code).co_filename).is_users and privacy.has_file(code):
            where = f"{code.co_name} ({os.path.basename(code.co_filename)})"
            found |= {id(value): f"`{name}` in {where}" for name, value in heap.variables_of(frame).items()}
    return found


def _attribute(value: Any, reaches: dict[int, int], frames: list[FrameType]) -> str | None:
    """Return the name of the attribute of an object, a class or a module that leads to both objects."""
    if type(value) is dict:
        return _global(value, reaches, frames)
    if type(value) in (*heap.CONTAINERS, CellType):
        return None
    leading, kind = _leading(fields(value), reaches), value if is_a(value, type) else type(value)
    if not leading or (class_name := privacy.public_class_name(kind)) is None:
        return None
    is_written = leading[0] in _names_in_code(map(fields, type.__dict__["__mro__"].__get__(kind)), frames)
    return f"`{class_name}.{leading[0]}`" if is_written else f"an attribute of `{class_name}`"


def _global(namespace: dict[Any, Any], reaches: dict[int, int], frames: list[FrameType]) -> str | None:
    """Return the name of the variable that leads to both objects, if this dictionary is a module's."""
    if not any(fields(module) is namespace for module in list(sys.modules.values())):
        return None
    leading, file = _leading(namespace, reaches), namespace.get("__file__")
    where = f" in {os.path.basename(file)}" if type(file) is str else ""
    if not leading:
        return None
    classes = [fields(value) for value in list(namespace.values()) if is_a(value, type)]
    is_written = leading[0] in _names_in_code([namespace, *classes], frames)
    return f"`{leading[0]}`{where}" if is_written else f"a global variable{where}"


def _leading(namespace: dict[Any, Any], reaches: dict[int, int]) -> list[str]:
    names = (name for name, held in list(namespace.items()) if reaches.get(id(held)) == _BOTH)
    return [name for name in names if type(name) is str and name.isidentifier()]


def _names_in_code(namespaces: Iterable[Mapping[str, Any]], frames: list[FrameType]) -> Iterator[str]:
    """Yield the names that the functions in these namespaces, and those on the stack, use."""
    for namespace in namespaces:
        for member in list(namespace.values()):
            if (function := function_behind(member)) is not None and privacy.has_file(function.__code__):
                yield from function.__code__.co_names
    for frame in frames:
        yield from frame.f_code.co_names if privacy.has_file(frame.f_code) else ()
