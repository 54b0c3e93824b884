"""Sees each outermost call of a torch module, for its `forward` span and for its tokens and FLOPs.

It wraps Module.__call__, since global hooks make torch.compile warn and hooks on a model stay on it.
"""

import inspect
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.loss import _Loss

from otel_train import faults, names
from otel_train.clock import clock
from otel_train.counting.layers import all_weights, children
from otel_train.counting.measures import Pass, uncounted, unknown
from otel_train.counting.models import (
    SPREAD,
    Model,
    ModelState,
    known_model,
    model_of,
    model_with_layers,
    owners_of,
    pretrained_in,
    structure_changed,
)
from otel_train.integrations import hooks, patching
from otel_train.integrations.hooks import Around, Call, Shortcut, detail, wrap
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch import training
from otel_train.integrations.torch.calls import ModelCall
from otel_train.integrations.torch.counter import TRANSFORMED
from otel_train.integrations.torch.detours import COMPILED
from otel_train.integrations.torch.inputs import batch_of
from otel_train.integrations.torch.layers.timer import running
from otel_train.integrations.torch.memory import watch
from otel_train.integrations.torch.memory.errors import accountant
from otel_train.integrations.torch.state import thread, unobserved
from otel_train.passive import contents, fields, is_a
from otel_train.phases import ModelCalls, phases_where
from otel_train.record.spans import Attributes
from otel_train.signal_safe import WeakMap
from otel_train.tracing import current
from otel_train.tracing.dynamo import never_compiled, pass_through
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

HOOKS: list[Hook] = []

_MEASURED = phases_where(lambda phase: phase.model_calls is ModelCalls.COUNTED)
_OBSERVED = _MEASURED + phases_where(lambda phase: phase.model_calls is ModelCalls.TRACED)
_NO_WORK = phases_where(lambda phase: phase.model_calls is ModelCalls.IGNORED)

# By id: torch's own losses. With gradients on, one that has no layer says nothing of the loop, and needs no hook.
_LOSSES = frozenset(
    id(kind) for kind in vars(torch.nn.modules.loss).values() if is_a(kind, type) and issubclass(kind, _Loss)
)

_NOT_WATCHED = nullcontext()

_met: WeakMap[None] = WeakMap()


def install() -> None:
    original = torch.nn.Module.__call__
    is_stock = original is getattr(torch.nn.Module, "_wrapped_call_impl", None)
    outermost = wrap(original, model_call)

    @pass_through
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Every layer of every model comes through here, so an ordinary one is noted with no further call.
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if (seen := thread.model_call) is not None:
            try:
                size = seen.expected.linear_sizes.get(id(self), 0)
                if (size and not seen.linear_weights) or id(self) not in seen.model.module_ids or thread.counter:
                    seen.look_closely(self, args)
                else:
                    seen.linear_weights += size
                if seen.inputs is not None:
                    with torch._C.DisableTorchFunction():
                        is_tensor = args and issubclass(type(args[0]), torch.Tensor)
                        seen.layer_inputs += torch.Tensor.numel(args[0]) if is_tensor else 1
            except Exception as error:
                faults.report("Following a model's layers", error)
        # On an accelerator, checkpointing recomputes each layer on a thread of autograd's.
        recorder = None if thread.is_unobserved else current.recorder
        is_observed = recorder is not None and recorder.backward is None and not recorder.steps.skips_detail
        timer = running.timer
        is_timed = timer is not None and timer.enter(self)
        if (trail := watch.running.trail) is not None:
            trail.enter(self, args)
        try:
            if is_observed and not (id(type(self)) in _LOSSES and not self._modules and torch.is_grad_enabled()):
                return outermost(self, *args, **kwargs)
            if is_stock and self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs)  # All that the original would do, so that we add no frame.
            return original(self, *args, **kwargs)
        finally:
            if trail is not None:
                trail.leave(self)
            if timer is not None and is_timed:
                timer.leave(self, args)

    vars(__call__)["__wrapped__"] = original  # So that `inspect` finds torch's source.
    training.begin(is_first=True)
    watch.running.module_call = __call__.__code__
    hooks.adapt_to(torch)
    never_compiled(faults.report)
    patching.replace(torch.nn.Module, "__call__", __call__)
    registry = torch.nn.modules.module
    patching.undo_also.append(registry.register_module_module_registration_hook(_module_registered).remove)
    patching.undo_also.append(registry.register_module_parameter_registration_hook(_parameter_registered).remove)


@never_compiled
def _module_registered(owner: Any, name: str, module: Any) -> None:
    if not is_dynamo_compiling() and fields(owner).get("_modules", {}).get(name) is not module:
        structure_changed(owner)


@never_compiled
def _parameter_registered(owner: Any, name: str, parameter: Any) -> None:
    """Note a new parameter. Sharding puts another weight under an old name at each step, and that is no change."""
    if not is_dynamo_compiling() and name not in fields(owner).get("_parameters", ()):
        structure_changed(owner)


def _takes_call(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Take a call that begins the next step without detail, or that is the evaluation which every step has."""
    steps = recorder.steps
    if steps.trace is None or get_ident() != steps.trace.thread or thread.model_call is not None:
        return False
    if torch.is_grad_enabled():
        is_taken = steps.is_complete and id(known_model(args[0])) in _met.by_id and steps.roll_over()
    else:
        is_taken = steps.evaluates_often and clock.nanoseconds() < steps.trace.late_at
    thread.is_unobserved = is_taken
    return is_taken


def _called(recorder: Recorder, error: BaseException | None) -> None:
    thread.is_unobserved = False


@Shortcut(_takes_call, _called)
def model_call(recorder: Recorder, call: Call) -> Around:
    """Give the call a span if it needs one, and measure its work."""
    now, steps, outer = training.current, recorder.steps, call.outer
    is_here = get_ident() == recorder.timing.thread or (outer is None and _begins_training(recorder, call.instance))
    making_a_graph = torch.compiler.is_compiling() or torch._C._is_tracing()
    if making_a_graph or not (
        outer.phase in _OBSERVED if outer else is_here and (steps.trace or recorder.in_training())
    ):
        if not making_a_graph:
            _note_uncounted(recorder, outer, call.instance)
        with unobserved():
            yield
        return

    if (model := model_with_layers(call.instance)) is None or (state := model.state()) is None:
        now.rollouts.weightless_module_ran(call.instance)
        return
    if id(model) not in _met.by_id:
        _meet(model.module(), model)
    is_trainable = 1 in state.trained
    learns, is_plain_loop = is_trainable and torch.is_grad_enabled(), is_here and not steps.trainers
    # A trainer knows the device better, as when the weights are offloaded.
    if learns and is_plain_loop and str(state.device) != recorder.timing.model_device:
        recorder.use_device(state.device)
    may_act = outer is None and is_plain_loop and is_trainable and not (model.takes_tokens or now.learner.has_fetched)
    is_acting: bool | None = False
    if may_act:
        is_acting = (
            now.rollouts.includes_with_gradients(call, steps.updates)
            if learns
            else now.rollouts.may_include(call, steps.updates)
        )
    if is_acting:
        yield from now.rollouts.act(recorder, call)
        return
    if learns and outer is None:
        now.learner.ran(model, is_training=state.is_training)
        if now.rollouts.is_undecided:
            now.rollouts.decide(call)
        span = recorder.open(Span(names.FORWARD))
    else:
        span = _span_for(recorder, outer, model, state, learns=learns)
    if span.trace is None and steps.skips_detail:
        return  # This call has begun a step without detail.

    is_marked = type(span.given) is dict and names.EVALUATION in span.given
    is_evaluation = is_marked or (span.parent is not None and span.parent.phase == names.EVAL)
    # To run a loss under DDP's hooks, TRL puts it in place of `forward`, and passes it the model.
    is_shell = model.is_shell or (len(call.args) > 1 and issubclass(type(call.args[1]), torch.nn.Module))
    is_negligible = model.is_negligible_beside(now.learner.parameters)
    measured = None if is_shell else _pass_of(call, model, state, span, is_negligible=is_negligible)
    seen = ModelCall(span, model, state, measured, learns, is_shell)
    needs_no_count = is_shell or (measured is None and is_negligible)
    if not is_evaluation:
        if not needs_no_count and (obstacle := _obstacle(call, model)):
            now.work.rule_out(obstacle)
        now.work.call_begins(recorder, seen, call, now.learner.loaders_batch)
    timer, trace = None, span.trace
    if learns and is_here and trace is not None and trace.step is not None and trace.step >= now.modules.due_at:
        timer = now.modules.timer_for(recorder, trace, is_counted=seen.counter is not None)
    memory: AbstractContextManager[None] = _NOT_WATCHED
    if recorder.timing.device.allocator is not None and is_here and thread.model_call is None:
        accountant.observe(recorder)
        workload = now.memory.workload_of(call, model, state.dtype)
        memory = now.memory.model_call(recorder, call, workload, learns=learns and not is_evaluation)
    try:
        with seen, memory:
            if not is_evaluation and (measured is not None or thread.counter is not None):
                seen.look_closely(call.instance, call.args[1:])
            if timer is None:
                output = yield None if span is outer else span
            else:
                with timer.model_call(call.instance, id(model), call.args[1:]):
                    output = yield None if span is outer else span
    finally:
        if measured is not None:
            seen.check_structure(may_be_compiled=now.has_compiled)
        if not is_evaluation:
            now.work.call_ended(
                recorder, seen, has_flops=needs_no_count or (measured is not None and measured.has_flops)
            )
    if measured is not None:
        account(recorder, span, measured, output)
    elif is_acting is None:
        now.rollouts.lone_calls.follow(batch_of(call), output)


def _begins_training(recorder: Recorder, module: Any) -> bool:
    """Return whether this call, on a thread that has not trained so far, has made it the training thread."""
    learns = recorder.handover.is_vacant() and torch.is_grad_enabled() and training.current.learner.will_train(module)
    return learns and recorder.handover.take()


def _meet(module: Any, model: Model) -> None:
    """Wrap `forward` too, for a model whose `forward` may be called directly, which passes `__call__` by."""
    _met[model] = None
    for whole in pretrained_in(module) if model.is_shell else owners_of(module) if model.is_piece else ():
        kind = next(kind for kind in type(whole).__mro__ if "forward" in vars(kind))
        if inspect.isfunction(vars(kind)["forward"]) and kind is not torch.nn.Module:
            patching.patch(kind, "forward", _forward_call)


@detail
def _forward_call(recorder: Recorder, call: Call) -> Around:
    if not thread.is_unobserved and recorder.backward is None and not model_of(call.instance).is_shell:
        yield from model_call(recorder, call)


def _note_uncounted(recorder: Recorder, outer: Span | None, module: Any) -> None:
    """Mark the step's FLOPs as unknown if this module, which has run where we do not measure, has weights."""
    step = recorder.steps.trace
    if step is None or (outer is not None and (outer.measures or outer.phase in _NO_WORK)):
        return
    # Other threads may do the work of a span that is open: DataParallel's replicas, continuous batching.
    if outer is None and any(not s.ended and s.phase in (names.GENERATE, *_OBSERVED) for s in step.spans[-100:]):
        return
    if next(all_weights(module), None) is None:
        return
    if not (model := model_of(module)).is_negligible_beside(training.current.learner.parameters):
        reason = unknown(model.name, f"it ran in {outer.phase}" if outer else "it ran on another thread")
        if outer is None:
            step.root.set_attribute(names.FLOPS_UNKNOWN, reason)
        else:
            outer.measure({names.FLOPS_UNKNOWN: reason}.copy)


def _pass_of(call: Call, model: Model, state: ModelState, span: Span, *, is_negligible: bool) -> Pass | None:
    """Return the pass to count. If there is none, return None and give the span its dtype and the reason."""
    reason: str | None = None
    inputs, now = call.kwargs, training.current
    if now.about_next_batch is not None:
        inputs, now.about_next_batch = now.about_next_batch | inputs, None
    if torch._C._are_functorch_transforms_active():
        reason = TRANSFORMED
    elif model.is_piece and not model.is_lookup:
        reason = "it ran apart from its model"
    elif not model.takes_tokens:
        reason = None if is_negligible else "it takes no tokens"
    elif span.trace is not None and (measured := Pass.of(model, state, call.args[1:], inputs, span.trace.read)):
        if call.instance is not model.module() and _is_replicated(call):
            measured.cost = SPREAD
        elif model.is_part:
            measured.cost = "it ran apart from its head, or inside a module with large layers of its own"
        return measured
    elif not is_negligible:
        reason = "its input is not a batch of tokens with a 2D mask"
    span.measures += uncounted(model.name, state.dtype, reason)
    return None


def _is_replicated(call: Call) -> bool:
    return is_a(call.instance, torch.nn.DataParallel) and len(call.instance.device_ids) > 1


def _obstacle(call: Call, model: Model) -> str | None:
    """Return why the shapes of a step's operators would not give this model's FLOPs on one device, or None."""
    if torch._C._are_functorch_transforms_active():
        return TRANSFORMED
    is_wrapped = call.instance is not model.module()
    attributes = (fields if is_wrapped else model.fields_of)(call.instance)
    if attributes.get("_compiled_call_impl") is not None or (is_wrapped and "_orig_mod" in children(call.instance)):
        return COMPILED
    if model.is_spread or (is_wrapped and _is_replicated(call)):
        return SPREAD
    parallelism = training.current.parallelism
    is_split = model.tensor_ranks > 1 or parallelism.batch_ranks > 1 or parallelism.splits_sequences
    return "its operators are split across ranks" if is_split else None


def _span_for(recorder: Recorder, outer: Span | None, model: Model, state: ModelState, *, learns: bool) -> Span:
    """Open the span for a call that is inside a phase or learns nothing. Return `outer` if that is the call's span."""
    learner, step = training.current.learner, recorder.steps.trace
    if outer is not None:
        # A preference trainer scores its reference inside the loss.
        scores = outer.phase == names.FORWARD and outer.learns and not learns
        if outer.phase in _MEASURED and not scores:
            return outer
    elif step is not None and step.serves_remote_calls:
        scores = True  # Were it evaluation, the caller would have said so.
    elif learner.is_evaluating(model.module()):
        span = Span(names.FORWARD, attributes={names.EVALUATION: True})
        span.starts_step = False
        return recorder.open(span)
    else:
        scores = model.takes_tokens and learner.parameters > 0  # A teacher or a reference, beside the trained model.
    if not scores:
        return recorder.open(Span(names.FORWARD))
    is_reference = model.is_reference or not (state.is_training and 1 in state.trained)
    return recorder.open(Span(names.LOGPROBS, "reference" if is_reference else None))


def account(recorder: Recorder, span: Span, measured: Pass, output: Any) -> None:
    """Book the pass to `span`, and its backward pass to whichever backward span reaches the output."""
    parallelism = training.current.parallelism
    measured.batch_ranks = max(measured.batch_ranks, parallelism.batch_ranks)
    if parallelism.splits_sequences:
        measured.cost = "each sequence is split across ranks"
    if measured.learns:
        training.current.learner.parameters = measured.model.parameters
    trace = span.trace if measured.learns else None
    booked: Span | None = None

    def forward() -> Attributes:
        if booked is None and trace and any(s.phase == names.BACKWARD and not s.measures for s in trace.spans):
            measured.cost = "backward did not start from a tensor that the model returned"
        return measured.forward()

    @never_compiled
    def reached(gradients: Any) -> None:
        nonlocal booked
        if not is_dynamo_compiling() and recorder.backward is not None and recorder.backward is not booked:
            booked = recorder.backward
            booked.measure(measured.backward)

    span.measures += (forward,)
    for value in [output] if issubclass(type(output), torch.Tensor) else contents(output):
        if issubclass(type(value), torch.Tensor) and value.grad_fn is not None:
            value.grad_fn.register_prehook(reached)
