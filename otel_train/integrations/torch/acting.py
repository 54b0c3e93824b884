"""Notices that a loop which learns from batches has begun to act on one observation at a time.

Off-policy RL begins with random actions, so no such call comes before its first update. And some code acts with
gradients on, although it never uses them.
"""

from typing import Any
from weakref import ref

import torch

from otel_train.integrations.torch.inputs import tensors_in
from otel_train.signal_safe import WeakMap

_MOST_UPDATES = 4  # Between two calls without gradients. An evaluation is rarer than that.
_FEWEST_UNUSED, _MOST_FOLLOWED = 4, 64


class LoneCalls:
    """The calls of a trainable model on one new observation that came from no DataLoader."""

    def __init__(self) -> None:
        self.learns_from_batches = False
        self.is_ruled_out = False  # It is once a loss is taken of such a call's result, or its gradient.
        self._inputs: WeakMap[None] = WeakMap()
        self._latest_at: int | None = None  # The number of updates before the latest call without gradients.
        self._graphs: list[ref[Any]] = []  # Each lives as long as the graph of one call with gradients.

    def is_acting_without_gradients(self, observation: Any, updates: int) -> bool:
        """Return whether such calls come with nearly every update, by this one and the last."""
        if self.is_ruled_out or not self.learns_from_batches or not self._is_new(observation):
            return False
        before, self._latest_at = self._latest_at, updates
        return updates == 1 if before is None else 0 < updates - before <= _MOST_UPDATES

    def loss_taken(self) -> None:
        self.is_ruled_out |= self._latest_at is not None

    def is_acting_with_gradients(self) -> bool:
        """Return whether the graphs of the calls so far were dropped, with no backward pass through any."""
        dropped = sum(graph() is None for graph in self._graphs)
        return self.learns_from_batches and not self.is_ruled_out and dropped >= _FEWEST_UNUSED

    def follow(self, observation: Any, output: Any) -> None:
        """Find out what becomes of the graph of a call with gradients."""

        def reached(gradients: Any) -> None:
            self.is_ruled_out = True

        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if nodes and self._is_new(observation):
            self._graphs = [*self._graphs[-_MOST_FOLLOWED:], ref(reached)]
            for node in nodes:
                node.register_prehook(reached)

    def _is_new(self, observation: Any) -> bool:
        """Return whether it is neither a row of stored data nor a tensor that the model has been given before."""
        if observation is None or observation.is_nested or observation.layout is not torch.strided:
            return False
        is_row = observation.untyped_storage().nbytes() > observation.nbytes
        was_given, self._inputs = observation in self._inputs, WeakMap()
        self._inputs[observation] = None
        return not (is_row or was_given)
