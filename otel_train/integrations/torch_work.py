"""What all the models of a step did together: their parameters, their samples and, if need be, their operators."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from otel_train import names
from otel_train.clock import clock
from otel_train.counting import operators
from otel_train.counting.models import Model
from otel_train.counting.structure import UncountableError
from otel_train.devices.profiler import Operator
from otel_train.integrations.patching import Call
from otel_train.phases import STEP_PHASES, TRAINING_PASSES
from otel_train.record.spans import Attributes
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span
from otel_train.tracing.trace import Trace

_MAX_CAPTURES = 8  # In a training.
_MAX_SHAPES = 1000  # That are remembered as seen.
_MAX_LAYER_CALLS = 100_000  # In a step that is captured. The profiler holds each operator in memory.
_SPACING = 4  # Steps between two captures, for each that there has been.
_BACKWARD = "backward"
COMPILED = "compiled code hides its operators"

Count = list[int] | str  # The FLOPs of each of a step's pieces, or why there are none.


def tensors_in(values: Any, depth: int = 3) -> Iterator[Any]:
    if torch.is_tensor(values):
        yield values
    elif depth and isinstance(values, Mapping | list | tuple):
        for value in values.values() if isinstance(values, Mapping) else values[:256]:
            yield from tensors_in(value, depth - 1)


class StepWork:
    """One step's calls of models and of backward, which are its pieces."""

    def __init__(self, trace: Trace, updates: int) -> None:
        self.trace = trace
        self.updates = updates  # Of the process, as the step began.
        self.pieces: list[tuple[int, Span]] = []  # Each with its start.
        self.shapes: list[object] = []  # Of each piece. They are kept only in a training that needs a count.
        self.models: dict[Model, bool] = {}  # Whether each has learned.
        self.layer_calls = 0
        self.samples: int | None = 0
        self.has_batch = False  # Whether the samples of the next backward pass have been counted.
        self.needs_count = False
        self.differentiates_twice = False

    def outline(self) -> tuple[object, ...]:
        """Steps with the same outline do the same work. A signal's exception can leave a shape without its piece."""
        return len(self.pieces), *self.shapes

    def attributes(self) -> Attributes:
        """A model that is part of another counts once."""
        whole = [
            m
            for m in self.models
            if not any(m is not other and m.module_ids <= other.module_ids for other in self.models)
        ]
        sums = {
            names.PARAMETERS: sum(model.parameters for model in whole if self.models[model]),
            names.FROZEN_PARAMETERS: sum(model.parameters for model in whole if not self.models[model]),
            names.SAMPLES: self.samples,
        }
        return {key: value for key, value in sums.items() if value}


class Work:
    """Follows one training. Where the models' structure gives no FLOPs, it has the operators of a step counted."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._step: StepWork | None = None
        self._steps = 0
        self._needs_count = False
        self._obstacle: str | None = None
        self._counts: dict[tuple[object, ...], Count] = {}
        self._seen: dict[object, int] = {}  # The first shape of each step that had no count, with its pieces.
        self._expected = 0  # Pieces, in the step that is being captured.
        self._captures = 0
        self._next_capture = 2

    def rule_out(self, reason: str) -> None:
        """This training's operators would give a wrong count."""
        self._obstacle = reason

    def model_called(self, recorder: Recorder, span: Span, model: Model, call: Call, *, learns: bool) -> None:
        if (step := self._step_of(recorder, span)) is None:
            return
        if self._needs_count:
            inputs = [*call.args[1:], *call.kwargs.values()]
            sizes = [None if tensor.is_nested else tuple(tensor.shape) for tensor in tensors_in(inputs)]
            switches = [value for value in inputs if type(value) is bool]
            step.shapes.append((id(model), learns and model.trained(), call.instance.training, *sizes, *switches))
            if None in sizes:
                self.rule_out("the input is a nested tensor")
            if len(step.shapes) == 1:
                self._consider_capture(recorder, step)
        step.pieces.append((clock.nanoseconds(), span))
        step.layer_calls += len(model.module_ids)
        if span.phase == names.FORWARD and not model.is_shell:
            step.models[model] = learns or step.models.get(model, False)

    def model_measured(
        self, recorder: Recorder, model: Model, call: Call, *, has_tokens: bool, has_flops: bool
    ) -> None:
        """Call it after `model_called`, unless the model is measured through the calls that it makes."""
        if (step := self._step) is None or step.trace.closed:
            return
        step.needs_count |= not has_flops
        if not step.models.get(model) or step.samples is None or model.is_lookup:
            return
        if has_tokens:
            step.samples = None
        elif not step.has_batch and recorder.steps.updates == step.updates:
            batch: Any = next(tensors_in([call.args[1:], call.kwargs], depth=4), None)
            is_clear = batch is not None and batch.ndim > 1 and not batch.is_nested
            is_clear = is_clear and (model.is_batch_first or batch.ndim > 3)
            step.samples, step.has_batch = step.samples + len(batch) if is_clear else None, True

    def backward_began(self, span: Span, *, builds_graph: bool = False) -> None:
        if (step := self._step) is not None and step.trace is span.trace:
            step.pieces.append((clock.nanoseconds(), span))
            step.shapes += [_BACKWARD] * self._needs_count
            step.has_batch = False
            step.differentiates_twice |= builds_graph

    def update_begins(self, recorder: Recorder) -> None:
        """Ending the capture here leaves the next step undisturbed."""
        if self._step is not None and 0 < self._expected <= len(self._step.pieces):
            recorder.profiles.end_operators()

    def evaluation_begins(self, recorder: Recorder) -> None:
        recorder.profiles.end_operators()

    def _step_of(self, recorder: Recorder, span: Span) -> StepWork | None:
        trace = span.trace
        if trace is None or trace.step is None or not recorder.on_training_thread():
            return None
        if self._step is None or self._step.trace is not trace:
            if self._step is not None and self._step.needs_count and not trace.is_visit:
                self._note_need(self._step)
            self._step, self._steps = StepWork(trace, recorder.steps.updates), self._steps + 1
            trace.root.measure(self._step.attributes)
            if self._needs_count:
                recorder.recount(trace, partial(_flops_by_span, self._step, self._counts, self._obstacle))
        return self._step

    def _note_need(self, step: StepWork) -> None:
        self._needs_count = True
        if step.layer_calls > _MAX_LAYER_CALLS:
            self.rule_out("a step has too many operators to count")
        if not step.shapes:
            self._expected = len(step.pieces)
        elif step.outline() not in self._counts and len(self._seen) < _MAX_SHAPES:
            self._seen[step.shapes[0]] = len(step.pieces)

    def _consider_capture(self, recorder: Recorder, step: StepWork) -> None:
        """After the first, only a shape that comes again is worth a step."""
        if self._obstacle or self._captures >= _MAX_CAPTURES or self._steps < self._next_capture:
            return
        if self._captures and step.shapes[0] not in self._seen:
            return
        self._expected = self._seen.pop(step.shapes[0], self._expected)
        recorder.profiles.capture_operators(step.trace, partial(self._take, step))

    def _take(self, step: StepWork, found: list[Operator]) -> None:
        self._captures, self._next_capture = self._captures + 1, self._steps + _SPACING * (self._captures + 1)
        try:
            self._counts[step.outline()] = _by_piece(step, operators.count(found))
        except UncountableError as error:
            self._counts[step.outline()] = self._obstacle = str(error)


def _by_piece(step: StepWork, counted: list[operators.Counted]) -> list[int]:
    """An operator belongs to the latest piece, as a loss does to its forward pass, unless another phase is open."""
    starts, flops = [start for start, _ in step.pieces], [0] * len(step.pieces)
    own = {span for _, span in step.pieces}
    others = [span for span in step.trace.spans if span.phase in STEP_PHASES and span not in own]
    others = [span for span in others if span.phase != names.WAIT and span.phase not in TRAINING_PASSES]
    for time, amount, builds_graph in counted:
        index = max(bisect_right(starts, time) - 1, 0)
        span = step.pieces[index][1]
        in_backward = span.phase == names.BACKWARD and time < (span.ended or time + 1)
        is_recomputed = in_backward and builds_graph and not step.differentiates_twice
        if not is_recomputed and not any(other.started <= time < other.ended for other in others):
            flops[index] += amount
    return flops


def _flops_by_span(
    step: StepWork, counts: dict[tuple[object, ...], Count], obstacle: str | None
) -> dict[int, int] | str:
    count = obstacle or counts.get(step.outline(), "no step with these input shapes had its operators counted")
    if isinstance(count, str):
        return count
    flops: Counter[int] = Counter()
    for (_, span), amount in zip(step.pieces, count, strict=True):
        flops[span.span_id] += amount
    return flops if any(count) else "it ran no matrix product or convolution"


work = Work()
