"""Adds up what all the models of a step did: their parameters, their samples and, if need be, their operators."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from otel_train import names
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.counting.models import NEGLIGIBLE, Model
from otel_train.counting.structure import UncountableError
from otel_train.integrations.hooks import Call
from otel_train.integrations.torch import backward, inputs
from otel_train.integrations.torch.batches import Counts, MicroBatch
from otel_train.integrations.torch.calls import ModelCall
from otel_train.integrations.torch.counter import OperatorCounter
from otel_train.integrations.torch.samples import samples_in
from otel_train.integrations.torch.state import thread
from otel_train.passive import fields
from otel_train.record.spans import Attributes
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span
from otel_train.tracing.trace import Trace

PARTIAL_BACKWARD = "a backward pass took only some gradients, or built a graph of its own"

_MAX_LOSSES = 8  # Kinds of loss whose graphs are looked over in a training.
_MEASURED, _PARAMETERS = attrgetter("measured"), attrgetter("parameters")


class StepWork(msgspec.Struct, eq=False):
    """One step's calls of models and of backward."""

    trace: Trace
    updates: int  # How many updates the process had made when the step began.
    obstacle: str | None
    inside_calls: graph.NodeRanges[MicroBatch]
    batches: list[MicroBatch] = []
    open_batch: MicroBatch | None = None  # The last one, until its backward pass begins.
    counter: OperatorCounter | None = None
    models: dict[Model, bool] = {}  # Whether each has learned.
    trained: dict[Model, int] = {}  # The weights that take gradients, of each that has.
    counts_fetches: bool = True  # A trainer may fetch all of a step's micro-batches in one span.
    needs_count: bool = False
    needs_check: bool = False  # Whether a count by structure was withheld only for want of a check.

    def add_model(self, seen: ModelCall, call: Call, updates: int) -> None:
        """Note the model of a forward pass, and the size of its batch. The process has made `updates` by now."""
        model = seen.model
        self.models[model] = has_learned = seen.learns or self.models.get(model, False)
        if seen.learns:
            self.trained[model] = model.trained_sizes.get(seen.state.trained) or model.count_trained(seen.state.trained)
        if not has_learned or model.is_lookup or seen.is_shell or updates != self.updates:
            return
        batch = inputs.batch_of(call) if seen.measured is None else None
        if batch is None or batch.is_nested or batch.ndim < 2 or not (model.is_batch_first or batch.ndim > 3):
            seen.rows = None
        else:
            seen.rows = batch.shape[0]

    def attributes(self) -> Attributes:
        """Return the step's model, parameters and samples. A model that is part of another counts once."""
        whole = [
            m
            for m in self.models
            if not any(m is not other and m.module_ids <= other.module_ids for other in self.models)
        ]
        spans = self.trace.spans if self.counts_fetches else ()
        fetches = sum(span.phase == names.DATA and span.starts_step for span in spans)
        learners = [model for model in whole if self.models[model]]
        others = f" and {len(learners) - 1} more" if len(learners) > 1 else ""
        largest = max(learners, key=_PARAMETERS, default=None)
        sums = {
            **(largest.settings if largest else {}),
            names.MODEL_NAME: largest and largest.public_name + others,
            names.TRAINED_PARAMETERS: sum(self.trained[model] for model in learners),
            names.PARAMETERS: sum(model.parameters for model in learners),
            names.FROZEN_PARAMETERS: sum(model.parameters for model in whole if not self.models[model]),
            names.SAMPLES: samples_in(self.batches, fetches),
        }
        return {key: value for key, value in sums.items() if value}

    def flops_by_span(self, counts: Counts) -> dict[int, int] | str:
        """Return the FLOPs by operators of each span by its id, or why there are none."""
        if self.obstacle is not None:
            return self.obstacle
        flops: Counter[int] = Counter()
        for batch in self.batches:
            if isinstance(found := counts.flops_of(batch), str):
                return found
            for span, amount in zip(batch.spans(), found, strict=True):
                flops[span.span_id] += amount
        return flops if any(flops.values()) else "it ran no matrix product or convolution"


class Work:
    """Follows one training. Where the models' structure gives no FLOPs, it has operators counted."""

    def __init__(self) -> None:
        self._step: StepWork | None = None
        self._steps = 0
        self._needs_count = self._needs_check = False
        self._checks_agree = True
        self._has_loss_flops = False
        self._reshapes_batches = False  # Whether a sample has several rows, such as two views of it.
        self._obstacle: str | None = None
        self._counts = Counts()
        self._losses: dict[int, str | None] = {}  # What each kind of loss does that a count by structure would miss.

    def rule_out(self, reason: str) -> None:
        """Stop counting this training's operators, since for this reason the count would be wrong."""
        self._obstacle = self._obstacle or reason
        if self._step is not None:
            self._step.obstacle = self._obstacle
        if thread.counter is not None:
            thread.counter.give_up(reason)

    def call_begins(self, recorder: Recorder, seen: ModelCall, call: Call, loaders_batch: int | None) -> None:
        trace, step = seen.span.trace, self._step
        if trace is None or trace.step is None or seen.span.thread is not None:
            return
        if step is None or step.trace is not trace:
            step = self._begin_step(trace, recorder.steps.updates)
            step.counts_fetches = not recorder.steps.trainers
        numbers: list[int] = []
        if self._needs_count and self._obstacle is None:
            is_bare = call.instance is seen.model.module()
            shapes, numbers = inputs.describe(call, (seen.model.fields_of if is_bare else fields)(call.instance))
            seen.inputs = hash((id(seen.model), seen.learns and seen.state.trained, seen.state.is_training, shapes))
        batch = step.open_batch or self._begin_batch(step, seen.inputs)
        batch.calls.append(seen)
        batch.numbers += numbers
        if batch.is_counted and step.counter is not None:
            seen.count_with(step.counter)
        if seen.span.phase == names.FORWARD and not seen.model.is_shell:
            step.add_model(seen, call, recorder.steps.updates)
            if loaders_batch and seen.rows and len(batch.calls) == 1:
                self._reshapes_batches |= seen.rows > loaders_batch
            seen.rows = None if self._reshapes_batches and seen.rows else seen.rows

    def call_ended(self, recorder: Recorder, seen: ModelCall, *, has_flops: bool) -> None:
        step = self._step
        if step is None or step.trace is not seen.span.trace or (batch := step.open_batch) is None:
            return
        step.needs_count |= not has_flops
        step.needs_check |= not has_flops and seen.measured is not None and seen.awaits_check
        if not seen.is_shell:
            step.inside_calls.add(seen.first_node, seen.first_node + seen.nodes, batch)
        if seen.counter is not None:
            recorder.session.background.charge(seen.settle_count())
            if seen.counter.obstacle is not None:
                self.rule_out(seen.counter.obstacle)

    def backward_begins(self, span: Span, outputs: Sequence[Any], root: Any, *, is_whole: bool) -> None:
        """Add a backward pass to its micro-batch. It starts from `outputs`, and `root` is the first one's node."""
        if (step := self._step) is None or step.trace is not span.trace:
            return
        batch = step.open_batch or self._begin_batch(step, None)
        batch.backward, step.open_batch = span, None
        batch.loss_node = 0 if root is None else root._sequence_nr() - batch.first_node
        if not is_whole:
            self.rule_out(PARTIAL_BACKWARD)
            return
        if batch.is_counted:
            self._count(backward.count_pass, step, batch, outputs)
        if self._needs_count and self._obstacle is None and (batch.is_counted or self._has_loss_flops):
            batch.loss_flops = graph.with_collector_paused(backward.flops_of_loss, step.inside_calls, outputs)
            self._has_loss_flops |= batch.loss_flops > 0
        if any(map(_MEASURED, batch.calls)) and (missed := self._missed_by_structure(step, batch, outputs)):
            span.measure({names.FLOPS_UNKNOWN: missed}.copy)
            step.needs_count = True

    def recomputed(self, outputs: Sequence[Any], wanted: Sequence[Any]) -> None:
        """Count a part of the graph that checkpointing has made anew, for the gradients of `wanted` or else of all."""
        if (step := self._step) is not None and step.batches and step.batches[-1].is_counted:
            self._count(partial(backward.count_recomputed, wanted=wanted), step, step.batches[-1], outputs)

    def backward_ended(self) -> None:
        """End the micro-batch, whose backward pass has run to its end."""
        if (step := self._step) is not None and not step.trace.closed and step.batches and step.open_batch is None:
            self._end(step, step.batches[-1])

    def _begin_step(self, trace: Trace, updates: int) -> StepWork:
        if (last := self._step) is not None and last.open_batch is not None:
            self._end(last, last.open_batch)
        if last is not None and not trace.serves_remote_calls:
            self._needs_count |= last.needs_count
            self._needs_check = last.needs_check and self._checks_agree
        self._step = step = StepWork(trace, updates, self._obstacle, graph.NodeRanges())
        self._steps += 1
        trace.root.measures += (step.attributes,)
        if self._needs_count:
            trace.recount = partial(step.flops_by_span, self._counts)
        return step

    def _begin_batch(self, step: StepWork, first_inputs: object) -> MicroBatch:
        """Begin a micro-batch whose first call has these inputs, and decide on counting its operators."""
        context = step.batches[-1].outline() if step.batches else None
        step.open_batch = batch = MicroBatch(context, graph.next_node_number(), (context, first_inputs))
        step.batches.append(batch)
        may_count = self._needs_count and self._obstacle is None
        if may_count and self._counts.is_due(batch, self._steps, whatever_its_shapes=self._needs_check):
            step.counter = step.counter or OperatorCounter()
            batch.is_counted = not step.counter.is_over_budget and not step.trace.device.capturing()
        return batch

    def _count(self, walk: Callable[..., None], step: StepWork, batch: MicroBatch, outputs: Sequence[Any]) -> None:
        if self._obstacle is None and step.counter is not None:
            began = clock.nanoseconds()
            try:
                graph.with_collector_paused(walk, step.counter, step.inside_calls, batch, outputs)
            except UncountableError as error:
                self.rule_out(str(error))
            step.counter.add_cost(clock.nanoseconds() - began)

    def _missed_by_structure(self, step: StepWork, batch: MicroBatch, outputs: Sequence[Any]) -> str | None:
        """Return what the graph shows to have run outside the models' calls, such as a head that is only a function."""
        kind, learns = batch.loss_node, False  # A kind of loss is known by the number of its nodes.
        for call in batch.calls:
            kind -= 0 if call.is_shell else call.nodes
            if call.measured is not None and call.learns:
                if call.measured.has_fused_head or not call.measured.has_flops:
                    return None
                learns = True
        if not learns:
            return None
        if kind not in self._losses and len(self._losses) < _MAX_LOSSES:
            walk = backward.work_outside_calls
            self._losses[kind] = graph.with_collector_paused(walk, step.inside_calls, batch, outputs)
        return self._losses.get(kind, next(filter(None, self._losses.values()), None))

    def _end(self, step: StepWork, batch: MicroBatch) -> None:
        if not self._needs_count or step.obstacle is not None:
            return
        batch.is_counted = batch.is_counted and all(call.has_returned for call in batch.calls)
        self._counts.ended(batch, self._steps)
        if batch.is_counted and (unchecked := [call for call in batch.calls if call.awaits_check]):
            if math.isclose(sum(batch.counted_flops()), batch.flops_by_structure(), rel_tol=NEGLIGIBLE / 2):
                for call in unchecked:
                    call.structure_confirmed()
                step.needs_check = False
            else:
                self._checks_agree = self._needs_check = False
