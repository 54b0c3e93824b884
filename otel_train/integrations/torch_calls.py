"""One call of a model, with the signs of how much work it did that every call shows at next to no cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from otel_train.counting import graph
from otel_train.counting.flops import Cost
from otel_train.counting.layers import is_training
from otel_train.counting.measures import Pass
from otel_train.counting.models import NEGLIGIBLE, UNCHECKED, Model
from otel_train.integrations.patching import Call
from otel_train.integrations.torch_counter import OperatorCounter
from otel_train.integrations.torch_state import thread
from otel_train.passive import contents, fields, is_a
from otel_train.tracing.eager import never_compiled
from otel_train.tracing.span import Span

_MAX_ITEMS = 256  # That are looked at in a list.
_SCALARS = (bool, int, float, str)
_ONLY_SCALES_THE_LOSS = "num_items_in_batch"


class ModelCall:
    """A context manager around the call. `measured` is the count by structure, if the model has one."""

    def __init__(
        self, span: Span, model: Model, measured: Pass | None, *, learns: bool, is_shell: bool = False
    ) -> None:
        self.span = span
        self.model = model
        self.measured = measured
        self.learns = learns
        self.is_shell = is_shell  # Whether it is measured through the calls of the models inside it.
        self.inputs: object = None  # Described only in a training that needs a count of operators.
        self.counter: OperatorCounter | None = None  # Set if this call is the one that puts it in force.
        self.first_node = self.nodes = 0  # Of the autograd graph.
        self.has_returned = False
        self.counted_flops = self.cost_before = 0
        self._cost = measured.cost if measured is not None and isinstance(measured.cost, Cost) else Cost()
        self._linear_weights = 0  # Summed over the calls of linear layers.
        self._layer_inputs = 0  # Likewise, the elements of each layer's first argument.
        self._outer: ModelCall | None = None

    def describe_inputs(self, call: Call) -> None:
        """Note all that the caller has given which may decide the work: shapes, and numbers such as a depth."""
        given = [*call.args[1:], *(value for name, value in call.kwargs.items() if name != _ONLY_SCALES_THE_LOSS)]
        described = [hash(value) if type(value) in _SCALARS else _shapes_in(value) for value in given]
        trained = self.learns and self.model.trained()
        self.inputs = hash((id(self.model), trained, is_training(call.instance), *call.kwargs, *described))

    def outline(self) -> object:
        """Return what two calls must share before the count of one is believed of the other."""
        return self.inputs, self.has_returned, self.nodes, self._layer_inputs

    def __enter__(self) -> None:
        self._outer, thread.model_call = thread.model_call, self
        self.first_node = graph.next_node_number()
        if self.counter is not None:
            self.counter.enter()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self.counter is not None:
            self.counter.call_ended()
        thread.model_call, self._outer = self._outer, None
        self.nodes = graph.next_node_number() - self.first_node
        self.has_returned = error is None

    @never_compiled
    def layer_runs(self, layer: Any, args: tuple[Any, ...]) -> None:
        self._linear_weights += self._cost.linear_sizes.get(id(layer), 0)
        if self.inputs is not None:
            with torch._C.DisableTorchFunction():
                self._layer_inputs += args[0].numel() if args and is_a(args[0], torch.Tensor) else 1
                if thread.counter is not None:
                    thread.counter.layer_runs(layer)

    def check_structure(self, *, may_be_compiled: bool) -> None:
        """Withhold the count by structure, unless the call has run each layer once, as that count takes it to."""
        if self.measured is None or not isinstance(self.measured.cost, Cost):
            return
        expected, ran = self._cost.linear_weights, self._linear_weights
        is_out_of_sight = ran < expected and (may_be_compiled or not ran) and not self.model.drops_layers
        if abs(ran - expected) > NEGLIGIBLE * expected and not is_out_of_sight:
            self.measured.cost = "it skips some of its layers, or runs some more than once"
        elif not self.model.is_stock:
            self.measured.doubt = None if self._kind() in self.model.checked_calls else UNCHECKED

    @property
    def awaits_check(self) -> bool:
        """Whether its count by structure is withheld only until a count of operators has agreed with it."""
        return self.measured is not None and isinstance(self.measured.cost, Cost) and self.measured.doubt is not None

    def structure_confirmed(self) -> None:
        """A count of operators has agreed with the count by structure."""
        if self.measured is not None:
            self.measured.doubt = None
            self.model.checked_calls.add(self._kind())

    def _kind(self) -> object:
        return self.learns, self.nodes, self._cost.linear_weights


def _shapes_in(value: Any, depth: int = 4) -> object:
    if is_a(value, torch.Tensor):
        return graph.next_node_number() if value.is_nested else (tuple(value.shape), value.requires_grad)
    if is_a(value, np.ndarray):
        return np.ndarray.__dict__["shape"].__get__(value)
    if not depth or type(value) in _SCALARS or is_a(value, torch.nn.Module):
        return None
    items = contents(value) or list(fields(value).values())
    return len(items), *(_shapes_in(item, depth - 1) for item in items[:_MAX_ITEMS])


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yield the tensors in nested lists and dicts."""
    if is_a(value, torch.Tensor):
        yield value
    elif depth:
        for item in contents(value)[:_MAX_ITEMS]:
            yield from tensors_in(item, depth - 1)


def batch_of(call: Call) -> Any:
    """Return the first tensor that the model is given, or None."""
    return next(tensors_in([call.args[1:], call.kwargs]), None)
