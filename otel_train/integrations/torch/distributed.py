"""Opens a `wait` span for the time for which this rank is blocked on the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from otel_train import faults, names
from otel_train.counting.layers import plain
from otel_train.integrations.hooks import Around, Call, HookFunction, detail
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch import streams, training
from otel_train.integrations.torch.collectives import COLLECTIVES, Signature, size_of
from otel_train.integrations.torch.groups import wait_outside_steps
from otel_train.integrations.torch.inputs import tensors_in
from otel_train.integrations.torch.state import thread
from otel_train.passive import fields
from otel_train.record.state import FORWARD_PASSES
from otel_train.signal_safe import WeakMap
from otel_train.tape.collectives import CollectiveCall
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_NO_SIGNATURE = Signature()
_sizes: WeakMap[int] = WeakMap()


def _blocked_span(recorder: Recorder) -> Span | None:
    """Return the span that a wait here would interrupt, or None if the rank is alone or is waiting already."""
    if recorder.session.world_size == 1 or not recorder.on_training_thread():
        return None
    span = recorder.current()
    return None if span is None or span.phase == names.WAIT else span


def _collective(name: str, signature: Signature = _NO_SIGNATURE, *, counts: bool = True) -> HookFunction:
    def hook(recorder: Recorder, call: Call) -> Around:
        if recorder.steps.trace is None and recorder.session.world_size > 1:
            return outside_steps(recorder, call)
        return as_a_span(recorder, call)

    def outside_steps(recorder: Recorder, call: Call) -> Around:
        with wait_outside_steps(recorder, name):
            if _blocked_span(recorder) is None:
                yield
            else:
                yield from as_a_span(recorder, call)

    def as_a_span(recorder: Recorder, call: Call) -> Around:
        is_passed_on = thread.counter is not None and thread.counter.running == name  # It has been here already.
        if is_passed_on or (outer := _blocked_span(recorder)) is None:
            return
        if counts:
            recorder.collective_entered()
        size, bus_bytes = size_of(call, signature, recorder.session.world_size)
        is_async = signature.async_position is not None and call.get(signature.async_position, "async_op")
        if is_beside := recorder.timing.device.on_side_stream():
            streams.watch_joins(recorder)
            if not training.current.parallelism.sees_joins:  # The phase's self time may hold waiting.
                outer.set_attribute(names.HIDDEN_WAITS, True)
        if not is_beside and not is_async:
            with Span(names.WAIT, name) as wait:
                recorder.collective_called(CollectiveCall(name, size, bus_bytes, wait.span_id))
                yield
        elif counts:
            recorder.collective_called(CollectiveCall(name, size, bus_bytes, 0))

    hook.__qualname__ = outside_steps.__qualname__ = as_a_span.__qualname__ = name
    return hook


def ddp_forward(recorder: Recorder, call: Call) -> Around:
    """Count the forward pass. In a loop with no DataLoader, nothing else shows how many batches a rank has had."""
    ddp = call.instance
    if not torch.is_grad_enabled():
        return
    recorder.state_file.words[FORWARD_PASSES] += 1
    # Before its second backward, DDP agrees on new buckets, in C++.
    if not recorder.steps.skips_detail and not ddp._has_rebuilt_buckets and not ddp.find_unused_parameters:
        yield from _collective("buckets")(recorder, call)


@detail
def ddp_output(recorder: Recorder, call: Call) -> Around:
    """Assign DDP's all-reduce to the first backward pass that reaches this output, and to no other model's."""
    output = yield
    is_due = torch.is_grad_enabled() and call.instance.require_backward_grad_sync

    @never_compiled
    def reached(gradients: Any) -> None:
        nonlocal is_due
        if not torch.compiler.is_dynamo_compiling() and is_due and recorder.backward is not None:
            is_due, training.current.parallelism.syncs_gradients = False, True

    if is_due:
        training.current.parallelism.gradient_bytes = _gradient_bytes(call.instance)
        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        for node in nodes:
            node.register_prehook(reached)
        if not nodes:  # The output is an object of the user's own, so the next pass is our best guess.
            training.current.parallelism.syncs_gradients = True


def _gradient_bytes(ddp: Any) -> int | None:
    """Return the size of the gradients that DDP reduces, or None if a hook of the user's decides what is sent."""
    own = fields(ddp)
    if own.get("_comm_hooks"):
        return None
    if ddp not in _sizes:  # DDP settles on its weights as it is made.
        trained = (plain(weight) for weight in own.get("_module_parameters", ()) if plain(weight).requires_grad)
        _sizes[ddp] = sum(weight.numel() * weight.element_size() for weight in trained)
    return _sizes.get(ddp) or None


@contextmanager
def gradient_waits(recorder: Recorder, node: Any) -> Iterator[None]:
    """Time the wait for gradients in one call of backward, which starts from this node of the graph.

    DDP waits for its all-reduce in a final callback of the autograd engine. Ours, queued as the pass starts,
    runs just before that one, and so marks where work ends. Under re-entrant checkpointing DDP's may belong
    to a nested pass, so each of those gets one too.
    """
    parent = recorder.backward
    if node is None or parent is None:
        yield
        return
    wait = Span(names.WAIT, "gradients")

    @never_compiled
    def work_ended() -> None:
        if training.current.parallelism.syncs_gradients:
            with faults.contained("Timing the wait for gradients"):
                recorder.collective_entered()
                recorder.open(wait, parent)
                # Most of the reduction ran beside backward, so its bytes over this wait would be no bandwidth.
                size = training.current.parallelism.gradient_bytes
                recorder.collective_called(CollectiveCall("gradients", size, None, wait.span_id))
                training.current.settings.gradient_wait_began(recorder, wait)

    @never_compiled
    def started(gradients: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            recorder.autograd_runs_here()
            if recorder.session.world_size > 1:
                torch.autograd.Variable._execution_engine.queue_callback(work_ended)

    handle = node.register_prehook(started)
    try:
        yield
    except BaseException as error:
        wait.__exit__(None, error, None)
        raise
    finally:
        handle.remove()
        wait.end()


HOOKS = [
    *(
        Hook("torch", f"distributed.{name}", _collective(name, signature), optional=True)
        for name, signature in COLLECTIVES.items()
    ),
    Hook("torch", "distributed.Work.wait", _collective("async", counts=False), optional=True),
    Hook("torch", "_C.Future.wait", _collective("future", counts=False), optional=True),
    Hook("torch", "nn.parallel.DistributedDataParallel._sync_buffers", _collective("buffers")),
    Hook("torch", "nn.parallel.DistributedDataParallel._pre_forward", ddp_forward),
    Hook("torch", "nn.parallel.DistributedDataParallel._post_forward", ddp_output),
    Hook(
        "torch.distributed._functional_collectives",
        "AsyncCollectiveTensor.trigger_wait",
        _collective("async", counts=False),
        optional=True,
    ),
]
