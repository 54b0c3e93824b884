"""Reads work off an autograd graph, which has a node for every operation that takes part in learning.

The graph is the evidence that a count is whole: a matmul that ran where we were not looking still has its node there,
and so does a kernel that torch did not write.
"""

import functools
import gc
import math
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch.autograd.function import BackwardCFunction

from otel_train.counting import custom_functions, operators
from otel_train.counting.operators import Flops
from otel_train.counting.structure import UncountableError

T = TypeVar("T")

MAX_NODES = 30_000

_MATMUL = re.compile(r"(Mm|Bmm|Mv|Dot|Addmm|Baddbmm|Addmv)Backward0")
_ATTENTION = re.compile(r"ScaledDotProduct\w+Backward0")
_TORCHS_OWN = re.compile(r"\w+Backward\w*|torch::autograd::(AccumulateGrad|CopySlices|CopyBackwards|Error)")


# It returns the number that this thread's next node will get. Autograd numbers them in the order they are made.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


class NodeRanges(msgspec.Struct, Generic[T], eq=False):
    """Values for stretches of node numbers. Unlike the nodes themselves, numbers keep no tensor alive."""

    _starts: list[int] = []
    _ends: list[int] = []
    _values: list[T] = []

    def add(self, start: int, end: int, value: T) -> None:
        """Add a stretch that begins after all the others have ended."""
        if end > start:
            self._ends += (end,)  # With no call between the three, a signal's handler cannot put them out of step.
            self._values += (value,)
            self._starts += (start,)

    def get(self, number: int) -> T | None:
        index = bisect_right(self._starts, number) - 1
        return self._values[index] if index >= 0 and number < self._ends[index] else None


def nodes_behind(outputs: Iterable[Any], ends_walk: Callable[[int], object] | None = None) -> list[Any]:
    """Return the nodes that a backward pass from these tensors will run, nearest first, and stop past MAX_NODES.

    A node is left out, with all that lies only behind it, if `ends_walk` holds of its number.
    """
    nodes = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    nodes = [node for node in dict.fromkeys(nodes) if node is not None]
    seen = set(nodes)
    nodes = [node for node in nodes if ends_walk is None or not ends_walk(node._sequence_nr())]
    for node in nodes:
        if len(nodes) > MAX_NODES:
            break
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                if ends_walk is None or not ends_walk(source._sequence_nr()):
                    nodes.append(source)
    return nodes


def with_collector_paused(walk: Callable[..., T], *args: Any) -> T:
    """Call `walk` with the garbage collector off, since its object for each node would set off needless collections."""
    restore = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()
        return walk(*args)
    finally:
        restore()


def compiles_backward() -> bool:
    """Return whether autograd compiles each backward pass as a whole. It would compile one anew for a hook of ours."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def is_checkpoint(node: Any) -> bool:
    """Return whether the node makes its part of the graph only during backward, as re-entrant checkpointing does."""
    return issubclass(type(node), BackwardCFunction) and custom_functions.is_checkpoint(type(node)._forward_cls)


def is_opaque(node: Any) -> bool:
    """Return whether the node is a kernel from outside torch, which may do any amount of work."""
    if issubclass(type(node), BackwardCFunction):
        return not custom_functions.is_light(type(node)._forward_cls)
    return not _TORCHS_OWN.fullmatch(node.name())


def may_have_flops(node: Any) -> bool:
    """Return False if the node's class is enough to tell that `flops_of` would find none. Most nodes are such."""
    return issubclass(type(node), BackwardCFunction) or _may_have_flops(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _may_have_flops(class_name: str) -> bool:
    return not _TORCHS_OWN.fullmatch(class_name) or operators.multiplies_matrices(class_name)


def name_of(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())[:80]


def takes_a_matrix(node: Any) -> bool:
    """Return whether a trained matrix is an operand of the node, directly or after a transpose or a cast."""
    sources = [source for source, _ in node.next_functions if source is not None]
    sources += [source.next_functions[0][0] for source in sources if len(source.next_functions) == 1]
    return any(type(source).__name__ == "AccumulateGrad" and source.variable.ndim > 1 for source in sources)


def flops_of(node: Any) -> Flops:
    """Return the work of the operation that made the node. Raise UncountableError if the node does not tell."""
    if is_opaque(node):
        raise UncountableError(f"we cannot see into `{name_of(node)}`")
    if issubclass(type(node), BackwardCFunction) or not operators.multiplies_matrices(name := node.name()):
        return Flops()
    outputs = math.prod(node._input_metadata[0].shape)
    needs_gradient = [source is not None for source, _ in node.next_functions]
    if _MATMUL.fullmatch(name):
        left, right = list(_operand_shapes(node))[-2:]
        if left is not None:
            return operators.matmul(outputs, left[-1], *needs_gradient[-2:])
        if right is not None:
            return operators.matmul(outputs, right[-2:][0], *needs_gradient[-2:])
    if name == "ConvolutionBackward0":
        positions = math.prod(_shape_of(node, 0, "input")) if node._saved_transposed else outputs
        return operators.matmul(positions, math.prod(_shape_of(node, 1, "weight")[1:]), *needs_gradient[:2])
    if _ATTENTION.fullmatch(name):
        key, value = _shape_of(node, 1, "key"), _shape_of(node, 2, "value")
        return operators.attention(outputs // value[-1], key[-2], (key[-1], value[-1]), needs_gradient[:3])
    raise UncountableError(f"there is no formula for `{name_of(node)}`")


def _operand_shapes(node: Any) -> Iterator[list[int] | None]:
    """Yield each operand's shape, or None if it needs no gradient, in which case the graph does not know it."""
    for source, output in node.next_functions:
        yield None if source is None else source._input_metadata[output].shape


def _shape_of(node: Any, position: int, name: str) -> list[int]:
    """Return an operand's shape, from the graph or else from the saved tensor.

    Raise UncountableError if that tensor has a hook, since reading it would run the hook and might set off a
    recomputation.
    """
    if (shape := list(_operand_shapes(node))[position]) is not None:
        return shape
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", True) is not None:
        raise UncountableError(f"the {name} of `{name_of(node)}` is out of reach")
    return list(getattr(node, f"_saved_{name}").shape)
