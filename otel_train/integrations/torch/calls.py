"""Follows one call of a model, and notes the signs of its work that can be had at next to no cost."""

import sys
import traceback
from types import CodeType
from typing import Any

import msgspec
import torch

from otel_train.counting import graph
from otel_train.counting.flops import Cost
from otel_train.counting.layers import own_weights, size_of
from otel_train.counting.measures import Pass
from otel_train.counting.models import NEGLIGIBLE, UNCHECKED, Model, ModelState
from otel_train.integrations.torch.counter import OperatorCounter
from otel_train.integrations.torch.state import thread
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.span import Span

_PLUMBING = ("otel_train.", "torch.")
_NO_COST = Cost()


class ModelCall(msgspec.Struct, eq=False):
    """A context manager around the call, which hides the calls of its layers from tracing and adds them up."""

    span: Span
    model: Model
    state: ModelState
    measured: Pass | None  # The count by structure, if the model has one.
    learns: bool
    is_shell: bool  # Whether it is measured through the calls of the models inside it.
    inputs: object = None  # Described only in a training that needs a count of operators.
    caller: CodeType | None = None  # Noted only in a call that is counted.
    counter: OperatorCounter | None = None  # Set if this call is the one that puts it in force.
    first_node: int = 0  # The number of its first autograd node, and then how many it made.
    nodes: int = 0
    rows: int | None = 0  # Of a call that may have the step's samples. It is None if they cannot be told.
    has_returned: bool = False
    counted_flops: int = 0
    expected: Cost = _NO_COST  # What the count by structure takes it to run.
    linear_weights: int = 0  # Summed over the calls of linear layers.
    layer_inputs: int = 0  # Summed over all layers' calls: the elements of one's first argument.
    _foreign_weights: int = 0  # Of layers that are no part of the model, as when a hook runs one.
    _input_learns: bool = False  # Whether the first linear layer's input needed a gradient.
    _flops_before: int = 0
    _nanoseconds_before: int = 0
    _outer: "ModelCall | None" = None
    _was_unobserved: bool = False

    def count_with(self, counter: OperatorCounter) -> None:
        """Have its operators counted, unless it is inside a call that has them counted already."""
        if thread.counter is None:
            self._flops_before, self._nanoseconds_before = counter.flops, counter.nanoseconds
            self.counter, self.caller = counter, _calling_code()

    def settle_count(self) -> int:
        """Take what the counter has found during the call, and return the nanoseconds that counting has cost."""
        if self.counter is None:
            return 0
        self.counted_flops = self.counter.flops - self._flops_before
        return self.counter.nanoseconds - self._nanoseconds_before

    def __enter__(self) -> None:
        if self.measured is not None and isinstance(self.measured.cost, Cost):
            self.expected = self.measured.cost
        self._outer, self._was_unobserved = thread.model_call, thread.is_unobserved
        thread.model_call, thread.is_unobserved = self, self._was_unobserved or not self.is_shell
        self.first_node = graph.next_node_number()
        if self.counter is not None:
            self.counter.enter()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self.counter is not None:
            self.counter.call_ended()
        thread.model_call, thread.is_unobserved, self._outer = self._outer, self._was_unobserved, None
        self.nodes = graph.next_node_number() - self.first_node
        self.has_returned = error is None

    @never_compiled
    def look_closely(self, layer: Any, args: tuple[Any, ...]) -> None:
        """Note a layer that is about to run and may be the first linear one, no part of the model, or counted."""
        with torch._C.DisableTorchFunction():
            size = self.expected.linear_sizes.get(id(layer), 0)
            if size and not self.linear_weights and args and type(args[0]) is torch.Tensor:
                self._input_learns = args[0].requires_grad
            if not size and self.measured is not None and id(layer) not in self.model.module_ids:
                self._foreign_weights += sum(map(size_of, own_weights(layer).values()))
            self.linear_weights += size
            if self.inputs is not None and thread.counter is not None:
                thread.counter.layer_runs(layer)

    def check_structure(self, *, may_be_compiled: bool) -> None:
        """Withhold the count by structure, unless the call has run each layer once, as that count takes it to."""
        if self.measured is None or not isinstance(self.measured.cost, Cost):
            return
        expected, ran = self.expected.linear_weights, self.linear_weights
        is_out_of_sight = ran < expected and (may_be_compiled or not ran) and not self.model.drops_layers
        if self._foreign_weights > NEGLIGIBLE * expected:
            self.measured.cost = "it runs layers that are no part of it"
        elif abs(ran - expected) > NEGLIGIBLE * expected and not is_out_of_sight:
            self.measured.cost = "it skips some of its layers, or runs some more than once"
        elif self._input_learns and not self.expected.input_learns:
            self.measured.cost = self.model.cost(trained=self.state.trained, input_learns=True)
        if not self.model.is_stock:
            self.measured.doubt = None if self._kind() in self.model.checked_calls else UNCHECKED

    @property
    def awaits_check(self) -> bool:
        """Return whether the count by structure is withheld only until a count of operators has agreed with it."""
        return self.measured is not None and isinstance(self.measured.cost, Cost) and self.measured.doubt is not None

    def structure_confirmed(self) -> None:
        """Believe the count by structure for calls of this kind, since a count of operators has agreed with it."""
        if self.measured is not None:
            self.measured.doubt = None
            self.model.checked_calls.add(self._kind())

    def _kind(self) -> object:
        return self.learns, self.nodes, self.expected.linear_weights


def _calling_code() -> CodeType:
    """Return the code of the function that has called the model."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame.f_code for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING))
