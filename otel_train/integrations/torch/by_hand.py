"""Sees the updates of a loop that has no optimizer, by what becomes of one weight between two backward passes.

Torch counts the writes to a tensor, except those through `.data`. For those, a few of the weight's elements are
compared, at the moments when its gradient has been dropped or written.
"""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch

from otel_train.counting import graph
from otel_train.passive import is_a

_ELEMENTS = 256
# A comparison waits for an accelerator, so there are only a few. If all agree, the gradient alone is believed.
_COMPARISONS_ON_A_DEVICE = 3


class Witness:
    """One weight, with the marks that it had as the latest backward pass ended."""

    def __init__(self, weight: Any) -> None:
        self._weight = ref(weight)
        self._version = 0
        self._gradient: object = None
        self._elements: Any = None
        self._counts_writes = False  # Whether the loop's updates have been seen to raise the version.
        self._comparisons, self._all_differed = 0, True

    @classmethod
    def behind(cls, outputs: Sequence[Any]) -> "Witness | None":
        """Choose among the tensors that a backward pass from these outputs will give gradients. A parameter is best."""
        nodes = graph.with_collector_paused(graph.nodes_behind, outputs)
        leaves = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
        parameters = [leaf for leaf in leaves if is_a(leaf, torch.nn.Parameter)]
        return cls((parameters or leaves)[0]) if leaves else None

    @property
    def is_gone(self) -> bool:
        return self._weight() is None

    def backward_ended(self, *, is_capturing: bool) -> None:
        if (weight := self._weight()) is None:
            return
        self._version, self._gradient, self._elements = weight._version, _marks_of(weight.grad), None
        is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_contiguous()
        may_compare = weight.is_cpu or (self._comparisons < _COMPARISONS_ON_A_DEVICE and not is_capturing)
        if is_plain and may_compare and not self._counts_writes:
            self._elements = _first_elements(weight).clone()

    def has_changed(self) -> bool:
        if (weight := self._weight()) is None:
            return False
        with torch._C.DisableTorchFunction():
            if weight._version != self._version:
                self._counts_writes = True
                return True
            if self._counts_writes or (_marks_of(weight.grad) == self._gradient and not weight.is_cpu):
                return False
            if self._elements is None:
                return self._comparisons > 0 and self._all_differed
            differs = not torch.equal(self._elements, _first_elements(weight))
        self._comparisons, self._all_differed = self._comparisons + 1, self._all_differed and differs
        return differs


def _marks_of(gradient: Any) -> Any:
    return None if gradient is None else (id(gradient), gradient._version)


def _first_elements(weight: Any) -> Any:
    return weight.detach().view(-1)[:_ELEMENTS]
