"""Tells the autograd functions that do no countable work, such as a gradient's reversal, from those that may.

An autograd function is how a Triton kernel or a C++ extension joins the graph. Nothing that it calls need pass
through torch, so we read its code instead of watching it run.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from otel_train import passive
from otel_train.counting.operators import FORMULAS, multiplies_matrices

# These move, gather or normalise tensors, or only mark a place in the graph.
_KNOWN_TO_BE_LIGHT = (
    *("torch.nn.", "torch.distributed.", "torch.utils.checkpoint", "torch.utils.hooks"),
    "deepspeed.runtime.zero.parameter_offload",
)
_PLAIN_PACKAGES = ("torch", "math", "builtins", "typing", "operator", "functools")
_WAYS_OUT_OF_TORCH = ("numpy", "data_ptr", "ops", "__dlpack__", "apply", "compile")


def is_checkpoint(function: type) -> bool:
    """Return whether its backward makes a graph and runs through that, as re-entrant checkpointing does."""
    owner = passive.owner_of(function, "backward")
    backward = passive.function_behind(getattr(owner.__dict__["backward"], "__func__", None)) if owner else None
    return backward is not None and "autograd" in passive.undecorated(backward).__code__.co_names


@functools.lru_cache(maxsize=1024)
def has_matmul(code: CodeType) -> bool:
    """Return whether the function's own lines have an `@`, or name one of torch's matmuls."""
    return any(
        _is_operator(item) or (item.opcode in dis.hasname and item.argval in FORMULAS) for item in _instructions(code)
    )


def _is_operator(instruction: dis.Instruction) -> bool:
    return instruction.argrepr in ("@", "@=") or "MATRIX" in instruction.opname


@functools.lru_cache(maxsize=256)
def is_light(function: type) -> bool:
    """Return whether both its passes call nothing but torch, and nothing there that multiplies matrices."""
    if multiplies_matrices(function.__name__):
        return False
    if function.__module__.startswith(_KNOWN_TO_BE_LIGHT):
        return True
    if passive.package_of(function) == "torch":
        return False  # It runs a compiled graph, a captured one, or a custom operator.
    owners = {name: passive.owner_of(function, name) for name in ("forward", "backward")}
    return all(_is_plain(owner.__dict__[name], set()) for name, owner in owners.items() if owner is not None)


def _is_plain(value: object, seen: set[int]) -> bool:
    """Return whether nothing that this value can lead to is a matmul, or native code from outside torch."""
    if id(value) in seen or value is None or type(value) in (bool, int, float, str):
        return True
    seen.add(id(value))
    if type(value) is staticmethod or type(value) is classmethod:
        return _is_plain(value.__func__, seen)
    if passive.is_a(value, ModuleType):
        return str(passive.fields(value).get("__name__")).partition(".")[0] in _PLAIN_PACKAGES
    if type(value) is FunctionType:
        return _is_plain_function(passive.undecorated(value), seen)
    return passive.package_of(type(value)) == "torch" and not callable(value)


def _is_plain_function(function: FunctionType, seen: set[int]) -> bool:
    for instruction in _instructions(function.__code__):
        name = instruction.argval if instruction.opcode in dis.hasname else ""
        is_matmul = _is_operator(instruction) or multiplies_matrices(name)
        if is_matmul or name in _WAYS_OUT_OF_TORCH or instruction.opname == "IMPORT_NAME":
            return False
        if instruction.opname == "LOAD_GLOBAL" and not _is_plain(function.__globals__.get(name), seen):
            return False
    return all(_is_plain(value, seen) for value in passive.closed_over(function))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
