"""Tells a hand-written loop's rollouts from its evaluation. Both call the trained model without gradients.

No value is ever read, so we cannot follow a result through an environment into a later batch. Calls are a rollout only
if all that we can see says that they produce the training data:

- They come before the first update, and read no DataLoader.
- They act on a few observations at a time, fewer than are then learned from.
- They act on one at a time, or else on enough in all to fill the batch that is learned from.
- Their inputs are new, and so can have come of earlier results. Slices of one unchanged tensor are not, and neither are
  batches that the program keeps and gives to a model in eval mode.
- They do not end in one short batch, as a data set does.
- No loss is taken of their results.

acting.py has the two other ways in which a loop is seen to act.
"""

from typing import Any
from weakref import ref

import torch

from otel_train import names
from otel_train.counting.layers import is_training
from otel_train.integrations.hooks import Around, Call
from otel_train.integrations.torch.acting import LoneCalls
from otel_train.integrations.torch.inputs import batch_of
from otel_train.integrations.torch.state import unobserved
from otel_train.passive import is_a
from otel_train.signal_safe import WeakMap
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_FEWEST_CALLS = 4


class Rollouts:
    """Gives one `generate rollout` span to each stretch of such calls, with the environment's time between them."""

    def __init__(self) -> None:
        self.is_undecided = True  # It is until the first call with gradients.
        self._first: list[Span] = []  # The spans before that call.
        self._calls = self._stored_calls = 0  # Of those spans, and how many were given the next slice of one tensor.
        self._rows = 0  # The most in one of those calls.
        self._first_short_call = 0  # The number of the first with fewer rows than that, counted from 1.
        self._has_loss = False
        self._collects = False
        self._is_on_trial = False  # Whether the latest span is of one call that has only been taken for acting.
        self.lone_calls = LoneCalls()
        self._latest: Span | None = None
        self._last_slice: tuple[int, int, int] | None = None
        self._kept_inputs: WeakMap[None] = WeakMap()  # Of the first few calls in eval mode, while they live.

    def may_include(self, call: Call, updates: int) -> bool:
        """Return True if this call of a trainable model, without gradients and in no phase, may be a rollout's."""
        if self.is_undecided:
            return True
        rows = _rows(batch := batch_of(call))
        if self._collects or rows > 1:
            return self._collects and rows <= self._rows
        is_acting = self.lone_calls.is_acting_without_gradients(batch, updates)
        if self._is_on_trial and is_acting is False and self._latest is not None:
            _rename_as_evaluation(self._latest)  # More calls follow it at once, as they do in a first evaluation.
        self._is_on_trial = is_acting is None
        if is_acting:
            self._collects, self._rows = True, 1
        return is_acting is not False

    def includes_with_gradients(self, call: Call, updates: int) -> bool | None:
        """Return whether this call with gradients, in no phase, is a rollout's. Return None if that is yet unknown."""
        lone, self._is_on_trial = self.lone_calls, False
        batch = call.args[1] if len(call.args) > 1 and type(call.args[1]) is torch.Tensor else batch_of(call)
        if batch is None or batch.is_nested or lone.is_ruled_out or torch._C._are_functorch_transforms_active():
            return False
        if batch.ndim > 1 and batch.shape[0] > 1:
            lone.learns_from_new_batches = lone.last_batch is None or lone.last_batch() is not batch
            lone.last_batch = ref(batch)
            return False
        return lone.is_acting_with_gradients(updates) or None

    def act(self, recorder: Recorder, call: Call) -> Around:
        """Run the call inside a new `generate rollout` span, or extend the last if nothing has come between them."""
        latest, step = self._latest, recorder.steps.trace
        if latest is not None and step is not None and step.spans[-1] is latest:
            with unobserved():
                output = yield
            recorder.extend(latest)
        else:
            with Span(names.GENERATE, names.ROLLOUT) as self._latest, unobserved():
                self._latest.measure({names.FLOPS_UNKNOWN: "the calls of a rollout are not counted"}.copy)
                output = yield
            if self.is_undecided:
                self._first.append(self._latest)
        if self.is_undecided:
            self._note_input(call)
        if torch.is_grad_enabled():
            self.lone_calls.follow(None, output)

    def weightless_module_ran(self, module: Any) -> None:
        """Take the calls so far for evaluation if this module is a loss, and has run without gradients."""
        if not torch.is_grad_enabled() and is_a(module, torch.nn.modules.loss._Loss):
            self._has_loss |= bool(self._first)
            self.lone_calls.loss_taken()

    def decide(self, call: Call) -> None:
        """At the first call with gradients, judge the calls before it. If they were evaluation, rename their spans."""
        first, self._first, self.is_undecided = self._first, [], False
        learned = _rows(batch_of(call))
        fills_the_batch = self._rows < learned and (self._rows == 1 or self._rows * self._calls >= learned)
        has_new_inputs = 2 * self._stored_calls < self._calls and len(self._kept_inputs) < _FEWEST_CALLS
        self._kept_inputs.clear()
        is_evaluation = self._has_loss or self._first_short_call == self._calls
        self._collects = self._calls >= _FEWEST_CALLS and fills_the_batch and has_new_inputs and not is_evaluation
        for span in () if self._collects else first:
            _rename_as_evaluation(span)

    def _note_input(self, call: Call) -> None:
        rows = _rows(batch := batch_of(call))
        self._calls, self._rows = self._calls + 1, max(self._rows, rows)
        if rows < self._rows and not self._first_short_call:
            self._first_short_call = self._calls
        before, self._last_slice = self._last_slice, _slice_of(batch)
        if before is not None and (now := self._last_slice) is not None:
            self._stored_calls += before[:2] == now[:2] and before[2] < now[2]
        if self._calls <= _FEWEST_CALLS and rows > 1 and not is_training(call.instance):
            self._kept_inputs[batch] = None


def _rename_as_evaluation(span: Span) -> None:
    span.phase, span.target = names.FORWARD, None
    span.set_attribute(names.EVALUATION, True)


def _rows(batch: Any) -> int:
    return int(batch.shape[0]) if batch is not None and not batch.is_nested and batch.ndim > 1 else 1


def _slice_of(batch: Any) -> tuple[int, int, int] | None:
    """Return the id of the tensor that the batch is a view of, how often that has been written, and the offset."""
    if batch is None or batch.is_nested or batch.layout is not torch.strided or batch.is_inference():
        return None
    return id(batch._base), batch._version, batch.storage_offset()
