"""Notices that a loop which learns from batches has begun to act on one observation at a time.

Off-policy RL begins with random actions, so no such call comes before its first update. And some code acts with
gradients on, although it never uses them.
"""

from typing import Any
from weakref import ref

from otel_train.integrations.torch.inputs import tensors_in
from otel_train.memory.storages import is_dense

_MOST_UPDATES = 4  # Between two stretches of such calls. An evaluation is rarer than that.
_FEWEST_UNUSED, _MOST_FOLLOWED = 4, 64


class LoneCalls:
    """The calls of a trainable model on one new observation that came from no DataLoader."""

    def __init__(self) -> None:
        self.is_ruled_out = False  # It is once a loss is taken of such a call's result, or its gradient.
        self.acts_with_gradients = False
        self.last_batch: ref[Any] | None = None
        self.learns_from_new_batches = False  # A loop that fits one stored batch collects no data.
        self._last_input: ref[Any] | None = None
        self._latest_at: int | None = None  # The number of updates before the latest call.
        self._graphs: list[ref[Any]] = []  # Each lives as long as the graph of one call with gradients.

    def is_acting_without_gradients(self, observation: Any, updates: int) -> bool | None:
        """Return whether such calls come with nearly every update. Return None for one that follows the very first."""
        if self.is_ruled_out or not self.learns_from_new_batches or not self._is_new(observation):
            return False
        is_first = self._latest_at is None and updates == 1
        return self._recurs(updates) or (None if is_first else False)

    def loss_taken(self) -> None:
        self.is_ruled_out |= self._latest_at is not None

    def is_acting_with_gradients(self, updates: int) -> bool:
        """Return whether such calls recur, and their graphs are dropped with no backward pass through any."""
        if not self.acts_with_gradients and self._recurs(updates) and self.learns_from_new_batches:
            self.acts_with_gradients = sum(graph() is None for graph in self._graphs) >= _FEWEST_UNUSED
        return self.acts_with_gradients

    def follow(self, observation: Any, output: Any) -> None:
        """Find out what becomes of the graph of a call with gradients."""

        def reached(gradients: Any) -> None:
            self.is_ruled_out = True

        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if nodes and (self.acts_with_gradients or self._is_new(observation)):
            self._graphs = [*self._graphs[-_MOST_FOLLOWED:], ref(reached)]
            for node in nodes:
                node.register_prehook(reached)

    def _recurs(self, updates: int) -> bool:
        before, self._latest_at = self._latest_at, updates
        return before is not None and 0 < updates - before <= _MOST_UPDATES

    def _is_new(self, observation: Any) -> bool:
        """Return whether it is neither a row of stored data nor the tensor that the last such call was given."""
        if observation is None or not is_dense(observation):
            return False
        is_row = observation.untyped_storage().nbytes() > observation.nbytes
        was_given = self._last_input is not None and self._last_input() is observation
        self._last_input = ref(observation)
        return not (is_row or was_given)
