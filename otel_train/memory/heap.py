"""Finds objects in Python's heap by their type. It runs none of their code, nor that of their classes."""

import gc
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, starmap
from types import FrameType
from typing import Any

import torch

from otel_train.passive import fields, is_a

CONTAINERS = (list, tuple, dict, set, deque)

_MANY_FROZEN = 10_000  # Python 3.12 freezes a few hundred objects of its own.
_READS_ITS_LOCALS = frozenset(("locals", "vars", "exec"))
_HAS_FAST_LOCALS = 0x1  # The flag of a function's code, as against a module's or a class's.


def instances(kinds: Iterable[type]) -> list[Any]:
    """Return every object that has one of these types, or a subclass of one."""
    wanted = _with_subclasses(kinds)
    # The copy of the heap is made, searched and emptied within one call of C functions. So no other thread runs while
    # we hold a tuple that it has half built, and the copy, which has these very iterators in it, leaves no cycle.
    everything: list[Any] = []
    fill: Iterator[Any] = filter(None, map(everything.extend, starmap(gc.get_objects, [()])))
    empty: Iterator[Any] = filter(None, starmap(everything.clear, [()]))
    found = list(chain(fill, of_types(everything, wanted), empty))
    if gc.get_freeze_count() > _MANY_FROZEN:  # vLLM freezes the heap, which hides it from `get_objects`.
        variables = [variables_of(frame) for frame, _ in traceback.walk_stack(sys._getframe(1))]
        return list(of_types(_reachable([*found, sys.modules, variables]), wanted))
    return found


def of_types(objects: list[Any], type_ids: set[int]) -> Iterator[Any]:
    """Yield the objects whose type has one of these ids. Hashing the type itself could run its metaclass's code."""
    return compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))


def _with_subclasses(kinds: Iterable[type]) -> set[int]:
    found = {id(kind): kind for kind in kinds}
    waiting = list(found.values())
    for kind in waiting:
        subclasses: list[type] = type.__subclasses__(kind)
        new = [subclass for subclass in subclasses if id(subclass) not in found]
        found.update(zip(map(id, new), new, strict=True))
        waiting += new
    return set(found)


def _reachable(roots: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    while roots:
        level = dict(zip(map(id, roots), roots, strict=True))
        new = {number: value for number, value in level.items() if number not in found}
        found |= new
        roots = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
    return list(found.values())


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the variables of a function's frame.

    Before Python 3.13, reading them leaves a copy on the frame, which would keep their tensors alive. That copy is
    emptied here. It is also what `locals()` returns, so a function that may use that is left alone.
    """
    if not frame.f_code.co_flags & _HAS_FAST_LOCALS or not _READS_ITS_LOCALS.isdisjoint(frame.f_code.co_names):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and frame.f_trace is None:  # A debugger writes the copy back to the frame.
        snapshot.clear()
    return variables


def tensors_under(value: object, depth: int) -> Iterator[Any]:
    """Yield the value if it is a tensor, and otherwise the tensors in its items and attributes, down to a depth."""
    if is_a(value, torch.Tensor):
        yield value
    elif depth and not is_a(value, type | torch.nn.Module):
        parts = gc.get_referents(value) if is_a(value, CONTAINERS) else list(fields(value).values())
        for part in parts:
            yield from tensors_under(part, depth - 1)
