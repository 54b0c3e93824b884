"""Works out what the training was doing when it ran out of memory, from the open spans and the stack."""

from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from otel_train import names
from otel_train.counting.models import model_with_layers
from otel_train.integrations.hooks import Call
from otel_train.integrations.torch import training
from otel_train.integrations.torch.memory import watch
from otel_train.integrations.torch.state import thread
from otel_train.memory import heap
from otel_train.memory.callers import is_inside
from otel_train.memory.needs import Situation
from otel_train.memory.workload import Workload
from otel_train.passive import entries
from otel_train.phases import phase_named
from otel_train.tracing.recorder import Recorder


def situation_at(recorder: Recorder, frames: list[FrameType], requested: int) -> Situation:
    memory, steps = training.current.memory, recorder.steps
    calls = [heap.variables_of(frame) for frame in frames if frame.f_code is watch.running.module_call]
    running = [call["self"] for call in calls if "self" in call]
    situation = Situation(_phase(recorder, frames, in_model=bool(running)), requested, running=set(map(id, running)))
    situation.watched, situation.has_stepped, situation.overlaps = memory.watched, memory.updates > 0, memory.overlaps
    situation.is_compiled = training.current.has_compiled
    situation.frames, situation.rows_per_sample, situation.group_size = (
        frames,
        memory.rows_per_sample,
        memory.group_size,
    )
    is_seen = steps.trace is None or not steps.trace.lacks_detail  # Otherwise what the watch knows is out of date.
    if is_seen and situation.is_training:
        situation.workload = memory.trained
        if (open_pass := memory.open_pass) is not None:
            situation.start, situation.trail = open_pass.start, open_pass.trail
    elif is_seen and memory.call is not None and (running or situation.phase is not None):
        situation.workload, situation.start = memory.call
    if situation.workload is None and running and situation.phase != names.BACKWARD:
        situation.workload = _workload_in(calls[-1])
    if situation.workload is not None and situation.workload.model.module() is None:
        situation.workload = None
    return replace(situation, watched=None) if situation.watched and not situation.watched.workload.shape else situation


def _workload_in(variables: dict[str, Any]) -> Workload | None:
    """Return the workload of a module's call that no hook has seen, from the variables of its frame."""
    module = variables["self"]
    if (model := model_with_layers(module)) is None or (dtype := model.dtype()) is None:
        return None
    call = Call(module, (module, *variables["args"]), variables["kwargs"], 0)
    return training.current.memory.workload_of(call, model, dtype)


def _phase(recorder: Recorder, frames: list[FrameType], *, in_model: bool) -> str | None:
    """Return the phase that the error is in, if it is one that runs the model or the optimizer."""
    spans, span = [], recorder.current()
    while span is not None:
        spans.append(span)
        span = span.parent
    phases = [names.EVAL if names.EVALUATION in entries(span.given) else span.phase for span in spans]
    if torch._C._current_graph_task_id() != -1 or is_inside(frames, "torch.autograd.graph", "_engine_run_backward"):
        return names.BACKWARD
    if apart := [phase for phase in phases if phase_named(phase).has_own_batch]:
        return apart[-1]  # An evaluation that generates is an evaluation.
    if names.BACKWARD in phases:
        return names.BACKWARD
    now, is_in_optimizer = training.current, is_inside(frames, "torch.optim.optimizer", "wrapper") and not in_model
    if names.OPTIMIZER in phases or thread.is_in_update or is_in_optimizer:
        return names.OPTIMIZER
    if names.LOGPROBS in phases:
        return names.LOGPROBS
    is_plain_loop = recorder.in_training() and not recorder.steps.trainers and now.learner.model is not None
    if is_plain_loop and now.memory.open_pass is None and now.learner.is_evaluating():
        return names.EVAL
    if now.memory.call is not None and in_model:
        return names.LOGPROBS
    return names.FORWARD if now.memory.open_pass is not None or (in_model and recorder.in_training()) else None
