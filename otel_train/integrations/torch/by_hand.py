"""Sees the updates of a loop that has no optimizer, by what becomes of one weight between two backward passes.

No value is read. An update has happened if the weight has been written, or if its gradient has been dropped, replaced
or written. A write through `.data` leaves no trace, so a loop that does both in that way has no steps.
"""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch

from otel_train.counting import graph
from otel_train.passive import is_a


class Witness:
    """One weight, with the marks that it had as the latest backward pass ended."""

    def __init__(self, weight: Any) -> None:
        self._weight = ref(weight)
        self._marks = self._present_marks()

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

    def backward_ended(self) -> None:
        self._marks = self._present_marks()

    def has_changed(self) -> bool:
        return self._present_marks() != self._marks

    def _present_marks(self) -> tuple[int, ...] | None:
        if (weight := self._weight()) is None:
            return None
        with torch._C.DisableTorchFunction():
            gradient = weight.grad
            return weight._version, id(gradient), -1 if gradient is None else gradient._version
