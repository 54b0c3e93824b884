"""Tells what the innermost frame of a stack was doing, from its instruction and the names in its file."""

import sys
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from otel_train import names, privacy
from otel_train.monitor.stacks import bytecode
from otel_train.monitor.stacks.bytecode import Doing, Instructions
from otel_train.monitor.stacks.places import Running
from otel_train.monitor.stacks.sources import imported_name, namespace_of, source_of, uses_torch
from otel_train.record.samples import Activity, Fact, Observation

# The Python in these packages is how a tensor operation or an engine's step is carried out.
_RUNTIMES = ("torch", "triton", "vllm", "sglang", "deepspeed")
_BLOCKING_MODULES = ("threading", "selectors", "queue", "multiprocessing.connection", "concurrent.futures.thread")
_BLOCKING_CALLS = ("wait", "acquire", "get", "join", "result", "recv", "select", "poll")
_SYNCS = ("item", "tolist", "cpu", "numpy", "synchronize", "float", "int", "bool", "print", "__format__", "__repr__")
# On an accelerator these wait too: a copy, and any operation of whose result the host must know the size or the truth.
_MAY_SYNC = (
    *("to", "cuda", "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"),
    *("equal", "allclose", "is_nonzero", bytecode.TRUTH),
)
_CONVERSIONS = ("tensor", "as_tensor", "from_numpy", "load", "save", "empty_cache")
_MATMULS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "backward", "grad", "apply")
_TAKE_TENSORS = ("sum", "max", "min", "any", "all", "abs", "pow", "list", "tuple", "next")
_CONTAINER_METHODS = frozenset(name for kind in (list, dict, set, str) for name in dir(kind))
_OF_OPERATION = {bytecode.OPERATOR: Activity.TENSORS, bytecode.TRUTH: Activity.TENSORS, bytecode.MATMUL: Activity.LAYER}


class Busy(NamedTuple):
    """An activity, the native function that was being called, and the offsets of the user's loop around it."""

    activity: Activity
    call: str = ""
    loop: range = range(0)


def is_blocking(code: CodeType) -> bool:
    """Return whether a thread whose innermost frame is this one is waiting for another thread or process."""
    source = source_of(code.co_filename)
    return source.is_standard and source.module in _BLOCKING_MODULES


def may_wait_for_device(seen: Observation) -> bool:
    """Return whether a stack is at an operation that, on an accelerator, waits for the work that is queued."""
    return seen.activity is Activity.SYNC or seen.call.rpartition(".")[2] in _MAY_SYNC


def without_tensors(seen: Observation) -> Observation:
    """Return the stack of a thread that was made to give the GIL up, and so was not inside a tensor's operation.

    Python also pauses a thread just after a call such as `int(x)` or `max(a, b)`, whatever its arguments were.
    """
    if not seen.call.startswith("builtins.") or seen.activity is Activity.PYTHON:
        return seen
    call = "" if seen.activity is Activity.SYNC else seen.call  # A conversion is too quick to be where the time goes.
    return seen._replace(call=call, activity=Activity.PYTHON, facts=seen.facts - {Fact.IN_LOOP})


def busy_with(caller: Running | None, below: Sequence[Running], instructions: Instructions) -> Busy:
    """Return what was being done in the library frames `below`, or if there are none, by the user's `caller`.

    Pass no caller where a module's call lies between the user's code and those frames.
    """
    if any(frame.source.module == "torch.fx.traceback" for frame in below):
        return Busy(Activity.PYTHON, names.ANOMALY_CALL)
    if caller is not None and not below:
        doing = instructions.at(caller.code, caller.offset)
        call = _native_name(caller, doing)
        is_call = doing.operation == bytecode.CALL
        activity = _activity_of_call(call) if is_call else _OF_OPERATION.get(doing.operation, Activity.PYTHON)
        return Busy(activity, call, doing.loop if _is_plain_tensor_operation(activity, call) else range(0))
    if is_blocking(below[-1].code):
        return Busy(Activity.BLOCKED)
    runtime = next((frame for frame in below if frame.source.package in _RUNTIMES), None)
    if runtime is None:
        return _in_library(below, instructions)
    leaf, name = below[-1], f"{runtime.source.package}.{runtime.code.co_name}"
    activity = _activity_of_call(name)
    # Reading instructions is dear, and inside torch it only serves to name a collective.
    may_communicate = "distributed" in leaf.source.module
    call = _native_name(leaf, instructions.at(leaf.code, leaf.offset)) if may_communicate else ""
    if caller is None or runtime is not below[0]:
        return Busy(activity if activity is Activity.SYNC else Activity.TENSORS, call)
    is_plain = runtime.source.package == "torch" and _is_plain_tensor_operation(activity, name)
    return Busy(activity, call, instructions.at(caller.code, caller.offset).loop if is_plain else range(0))


def _in_library(below: Sequence[Running], instructions: Instructions) -> Busy:
    """Return what a library was doing. If it works with tensors, anything in doubt is taken for a tensor operation."""
    leaf = below[-1]
    doing = instructions.at(leaf.code, leaf.offset)
    call = _native_name(leaf, doing)
    activity = _activity_of_call(call)
    if activity is Activity.SLEEP:
        return Busy(activity, call)
    if doing.operation == bytecode.INTERPRETING or not any(uses_torch(frame.source) for frame in below):
        return Busy(Activity.BLOCKED if activity is Activity.BLOCKED else Activity.PYTHON, call)
    package, name = call.partition(".")[0], call.rpartition(".")[2]
    if activity is Activity.PYTHON:
        is_known = package in ("", "numpy") or package in sys.stdlib_module_names
        may_be_tensors = not is_known or name in _CONVERSIONS or (package == "builtins" and name in _TAKE_TENSORS)
        return Busy(Activity.TENSORS if may_be_tensors else activity, call)
    return Busy(activity, call)


def _native_name(frame: Running, doing: Doing) -> str:
    """Return the name of the function being called: `time.sleep`, or `.item` where only the method is known."""
    if not privacy.has_file(frame.code):
        return ""
    if doing.operation == bytecode.TRUTH:
        return f".{bytecode.TRUTH}"
    root = imported_name(frame.source, doing.root) if doing.root else None
    if root is not None:
        return ".".join((root, *doing.attributes))
    return f".{doing.attributes[-1]}" if doing.attributes else ""


def _is_tensor_method(name: str) -> bool:
    """Return whether tensors have this method. Another thread may be in the middle of importing torch."""
    return hasattr(namespace_of("torch._tensor").get("Tensor"), name)


def _is_plain_tensor_operation(activity: Activity, call: str) -> bool:
    """Return whether it is an operator or one of torch's own functions, and neither a layer nor another's kernel."""
    is_torchs = not call or call.startswith(("torch.", "builtins.")) or _is_tensor_method(call.rpartition(".")[2])
    return activity in (Activity.TENSORS, Activity.SYNC) and is_torchs


def _activity_of_call(call: str) -> Activity:
    package, name = call.partition(".")[0], call.rpartition(".")[2]
    if name == "sleep" and package in ("time", "asyncio"):
        return Activity.SLEEP
    if name in _SYNCS and (package == "builtins" or name not in ("float", "int", "bool")):
        return Activity.SYNC
    if package and package not in _RUNTIMES and not uses_torch(package):
        return Activity.PYTHON
    if name in _MATMULS or name in namespace_of("torch.nn.functional"):
        return Activity.LAYER
    if not package and name in _BLOCKING_CALLS and name not in _CONTAINER_METHODS:
        return Activity.BLOCKED
    if name in _CONVERSIONS or (not package and name in _CONTAINER_METHODS and not _is_tensor_method(name)):
        return Activity.PYTHON
    return Activity.TENSORS
