"""Traces the phases that every torch loop has after the model's call: backward, clip and optimizer."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import get_ident
from typing import Any

import torch

from otel_train import names
from otel_train.counting.layers import plain, weights_of
from otel_train.devices import backends
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, Shortcut, detail, once, phase
from otel_train.integrations.patching import Hook
from otel_train.integrations.stages import show_rank
from otel_train.integrations.torch import training, updates
from otel_train.integrations.torch.distributed import gradient_waits
from otel_train.integrations.torch.state import thread
from otel_train.integrations.torch.work import PARTIAL_BACKWARD
from otel_train.passive import contents, declares, entries, fields, is_a
from otel_train.record.state import BACKWARD_PASSES, OPTIMIZER_STEPS
from otel_train.tracing import current
from otel_train.tracing.gaps import Gaps
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_graph_task = torch._C._current_graph_task_id  # It returns _NO_BACKWARD outside any backward pass.
_NO_BACKWARD = -1
_OWN_GRADIENTS = "the loop uses `torch.autograd.grad` or `create_graph`"


def _takes_backward(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Count a backward pass inside a step without detail. One that may begin the next step is left to the hook."""
    if recorder.steps.due or recorder.detector.looks_around_backward:
        return False
    if kwargs.get("accumulate_grad") is not False:
        recorder.state_file.words[BACKWARD_PASSES] += _graph_task() == _NO_BACKWARD
        if recorder.session.world_size > 1:
            recorder.collective_entered()  # With no spans, this is what tells which rank is behind.
    return True


@Shortcut(_takes_backward)
def backward(recorder: Recorder, call: Call) -> Around:
    """Trace `backward` and `torch.autograd.grad`, at a hook point below the names that TorchScript and Dynamo know."""
    steps, state = recorder.steps, training.current
    if steps.skips_detail and _takes_backward(recorder, call.args, call.kwargs):
        return
    is_grad, is_nested = call.kwargs.get("accumulate_grad") is False, _graph_task() != _NO_BACKWARD
    outputs, _, _, creates_graph, inputs = call.args[:5]
    has_no_optimizer = steps.detecting and not steps.trainings.has_optimizer and not (is_grad or is_nested)
    witness = updates.before_pass_by_hand(recorder, outputs) if has_no_optimizer and call.outer is None else None
    is_wanted = steps.trace is not None or (not is_grad and recorder.in_training())
    recorder.state_file.words[BACKWARD_PASSES] += is_wanted and not is_grad and not is_nested
    loss = outputs[0] if outputs and issubclass(type(outputs[0]), torch.Tensor) else None
    root = None if loss is None else loss.grad_fn
    is_on_cpu = loss is not None and loss.is_cpu and recorder.timing.device.module is None
    # On a lone CPU there is neither another rank to wait for, nor a thread of autograd's to follow.
    is_alone = is_grad or (recorder.session.world_size == 1 and is_on_cpu)
    timer = state.modules.timer
    is_timed = timer is not None and timer.trace is steps.trace and not is_grad
    timed = timer.backward(outputs) if timer is not None and is_timed else nullcontext()
    if is_nested:
        if recorder.backward is not None:  # Re-entrant checkpointing.
            state.work.recomputed(outputs, inputs)
            with nullcontext() if is_alone else gradient_waits(recorder, root), timed:
                yield
        return
    if not is_grad and not steps.updates:
        steps.mention_if_none(at_end=False)
    if not is_wanted or get_ident() != recorder.timing.thread:
        return
    outer, is_whole = call.outer, not (is_grad or creates_graph or inputs)
    span = outer if outer is not None and outer.phase == names.BACKWARD else recorder.open(Span(names.BACKWARD))
    outer_pass, was_unobserved = recorder.backward, thread.is_unobserved
    try:
        recorder.backward_began(span)
        thread.is_unobserved = True
        with nullcontext() if is_alone else gradient_waits(recorder, root):
            state.work.backward_begins(span, outputs, root, is_whole=is_whole)
            if (is_grad or creates_graph) and timer is not None and timer.trace is steps.trace:
                timer.give_up(_OWN_GRADIENTS)
            if not is_whole:
                span.measure({names.FLOPS_UNKNOWN: PARTIAL_BACKWARD}.copy)
            if not is_grad:
                state.settings.backward_began(recorder, span, root)
                _check(recorder, "loss", loss)
            is_followed = recorder.timing.device.allocator is not None and not is_grad
            with state.memory.backward(recorder, outputs) if is_followed else nullcontext(), timed:
                yield None if span is outer else span
            state.work.backward_ended()
    finally:
        thread.is_unobserved, state.parallelism.syncs_gradients = was_unobserved, False
        recorder.backward_ended(outer_pass)
    if witness is not None:
        updates.after_pass_by_hand(recorder, witness)
    elif recorder.detector.has_stepped_in_backward:
        updates.after_pass_that_updates(recorder)


@detail
def clip(recorder: Recorder, call: Call) -> Around:
    is_in_training = recorder.steps.trace is not None or recorder.in_training()
    if is_in_training and (call.outer is None or call.outer.phase != names.CLIP):
        norm = yield recorder.open(Span(names.CLIP))
        _check(recorder, "gradient norm", norm)


def _check(recorder: Recorder, what: str, value: Any) -> None:
    """Have the step marked if the value is one float that is NaN or infinite."""
    is_plain = type(value) is torch.Tensor
    if not is_plain and not is_a(value, torch.Tensor):
        return
    tensor = value if is_plain else plain(value)
    if tensor.numel() != 1 or not tensor.is_floating_point():
        return
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    is_at_hand = is_plain and value.is_cpu and not value.ndim and not is_watched and not torch._C._is_tracing()
    if not (is_at_hand and math.isfinite(value.item())) and recorder.on_training_thread():
        recorder.should_be_finite(what, value)


@contextmanager
def optimizer_span(recorder: Recorder, optimizer: Any) -> Iterator[Span]:
    """Trace an update that is made by something around the optimizer, such as a scaler or an engine."""
    outer = recorder.enclosing()
    if outer is None or outer.phase != names.OPTIMIZER:
        recorder.detector.stepping(optimizer)
    with once(recorder, names.OPTIMIZER, type(optimizer).__name__) as span:
        was_inside, thread.is_in_update = thread.is_in_update, True
        try:
            yield span
        finally:
            thread.is_in_update = was_inside
    recorder.detector.stepped(optimizer)
    updates.note_update(recorder)


def _takes_update(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Take a plain update, with no closure and inside no other, that is all that its step without detail makes."""
    steps = recorder.steps
    is_expected = steps.trainers or (recorder.detector.sole_optimizer() is args[0] and not steps.due)
    has_closure = (args[1] if len(args) > 1 else kwargs.get("closure")) is not None
    is_plain = not has_closure and not thread.is_in_optimizer and not thread.is_in_update
    if not (is_expected and is_plain and get_ident() == recorder.timing.thread and _graph_task() == _NO_BACKWARD):
        return False
    recorder.state_file.words[OPTIMIZER_STEPS] += 1
    thread.is_in_optimizer = thread.is_in_update = True
    return True


def _updated(recorder: Recorder, error: BaseException | None) -> None:
    thread.is_in_optimizer = thread.is_in_update = False
    if error is None:
        recorder.steps.weights_updated(completes_step=True)


@Shortcut(_takes_update, _updated)
def optimizer_step(recorder: Recorder, call: Call) -> Around:
    optimizer, steps, detector = call.instance, recorder.steps, recorder.detector
    if recorder.backward is not None or _graph_task() != _NO_BACKWARD:
        detector.steps_in_backward(optimizer)  # Its time is part of backward.
        return
    if get_ident() != recorder.timing.thread and not recorder.handover.by_update():
        return
    # A step without detail has no span that would show an update to be under way.
    is_inner = thread.is_in_update or (call.outer is not None and call.outer.phase == names.OPTIMIZER)
    has_closure = callable(call.args[1] if len(call.args) > 1 else call.kwargs.get("closure")) and not is_inner
    before = thread.is_in_optimizer, thread.is_in_update
    recorder.state_file.words[OPTIMIZER_STEPS] += not thread.is_in_optimizer  # A subclass may call its parent's step.
    try:
        thread.is_in_optimizer, thread.is_in_update = True, not has_closure
        if has_closure:
            yield from _step_with_closure(recorder, optimizer)
            return
        if not is_inner and (steps.due or steps.trace is None or detector.sole_optimizer() is not optimizer):
            detector.stepping(optimizer)
        span = (
            None if is_inner or steps.skips_detail else recorder.open(Span(names.OPTIMIZER, type(optimizer).__name__))
        )
        if is_inner and call.outer is not None and (found := fields(optimizer).get("found_inf")) is not None:
            _mark_if_skipped(call.outer, found)
        yield span
        detector.stepped(optimizer)
        if span is not None:
            updates.note_update(recorder)
    finally:
        thread.is_in_optimizer, thread.is_in_update = before


def _mark_if_skipped(span: Span, found_overflow: Any) -> None:
    """Have the span marked if gradients have overflowed. A scaler leaves it to a fused optimizer to skip the update."""
    if span.trace is not None:
        overflows = span.trace.read(found_overflow)
        span.measure(lambda: {names.SKIPPED: True} if overflows.host is not None and overflows.get() else {})


def _step_with_closure(recorder: Recorder, optimizer: Any) -> Around:
    """Give the optimizer only the time that its closure does not spend in forward and backward."""
    gaps = Gaps(recorder, names.OPTIMIZER, type(optimizer).__name__)
    try:
        yield
    except BaseException as error:
        gaps.fill(error)
        raise
    # It may be that what it was given was no closure, or was never run.
    if not recorder.steps.skips_detail and not gaps.spans_inside():
        recorder.detector.stepping(optimizer)
    gaps.fill(None)
    recorder.detector.stepped(optimizer)


def scaled_step(recorder: Recorder, call: Call) -> Around:
    """Trace a scaler's step, which ends a step even if gradients overflow and it never calls the optimizer."""
    optimizer = call.get(1, "optimizer")
    if not is_a(optimizer, torch.optim.Optimizer) or declares(optimizer, "gradient_state"):
        return
    with optimizer_span(recorder, optimizer) as span:
        before = recorder.steps.updates
        yield
        if recorder.steps.updates == before:
            span.set_attribute(names.SKIPPED, True)


def optimizer_created(recorder: Recorder, call: Call) -> Around:
    show_rank(recorder)
    yield
    if recorder.steps.detecting:
        training.begin()
    _adopt(recorder, call.instance)


def _adopt(recorder: Recorder, optimizer: Any) -> None:
    patching.patch(type(optimizer), "step", optimizer_step)
    recorder.detector.created(optimizer)
    weights = weights_of(optimizer)
    training.current.learner.optimized = frozenset(map(id, weights))
    if weights and weights[0].device.type != "meta":
        recorder.use_device(weights[0].device, if_unknown=True)


def optimizer_restored(recorder: Recorder, call: Call) -> Around:
    """Number a resumed loop's steps on from its optimizer's own count, if that is on the host."""
    yield
    count: Any = next((entries(state).get("step") for state in contents(fields(call.instance).get("state"))), None)
    on_host = type(count) in (int, float) or (is_a(count, torch.Tensor) and count.device.type == backends.CPU)
    if on_host:
        recorder.steps.resume_at(int(count))


def install() -> None:
    """Find the optimizers that were made before tracing was switched on. Making one hooks its class."""
    kinds, made = [torch.optim.Optimizer], set()
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(kind.step, "hooked", False):
            made.add(kind)
    if made and current.recorder is not None:
        for found in gc.get_objects():
            if type(found) in made and "param_groups" in fields(found):
                with torch._C.DisableTorchFunction():
                    _adopt(current.recorder, found)


HOOKS = [
    Hook("torch", "autograd._engine_run_backward", backward),
    Hook("torch", "nn.utils.clip_grad_norm_", clip),
    Hook("torch", "nn.utils.clip_grad_value_", phase(names.CLIP)),
    Hook("torch", "optim.Optimizer.__init__", optimizer_created),
    Hook("torch", "optim.Optimizer.load_state_dict", optimizer_restored),
    Hook("torch", "amp.GradScaler.step", scaled_step),
]
