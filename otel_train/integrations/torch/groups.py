"""Hooks for making and destroying process groups, and for the waits for other ranks that are part of no step."""

import contextlib

from otel_train import names
from otel_train.integrations.hooks import Around, Call, HookFunction
from otel_train.integrations.patching import Hook
from otel_train.integrations.stages import is_for_an_engine
from otel_train.session import identity
from otel_train.tracing import pools
from otel_train.tracing.recorder import Recorder


def wait_outside_steps(recorder: Recorder, function: str) -> contextlib.AbstractContextManager[None]:
    """Return what marks a wait for the other ranks, if it comes before the first step or after the last."""
    outside = recorder.session.outside
    if outside.is_starting_here():
        return outside.stage(names.WAIT, function)
    return outside.ending(waits_in=function) if recorder.current() is None else contextlib.nullcontext()


def join(recorder: Recorder, call: Call) -> Around:
    session = recorder.session
    if not session.outside.is_starting_here() or is_for_an_engine():
        return
    world_size, rank = call.get(3, "world_size"), call.get(4, "rank")
    is_given = type(rank) is int and type(world_size) is int and 0 <= rank < world_size
    with session.outside.stage(names.RENDEZVOUS, names.JOINING):
        pools.rest_between_tasks()
        session.prove_rank(joins=True, position=(rank, world_size) if is_given else None)
        yield
    session.prove_rank(joins=True)


def _connects(function: str, stage: str) -> HookFunction:
    def hook(recorder: Recorder, call: Call) -> Around:
        if recorder.session.outside.is_starting_here() and recorder.session.world_size > 1:
            with recorder.session.outside.stage(stage, function):
                yield

    return hook


def destroy(recorder: Recorder, call: Call) -> Around:
    with recorder.session.outside.ending(names.LEAVING):
        yield


def wait_for_ranks(recorder: Recorder, call: Call) -> Around:
    """A process that waits for the ranks that it has spawned is their launcher, whatever it had loaded for them."""
    if not identity.has_group():
        recorder.session.withdraw()
    yield


HOOKS = [
    Hook("torch", "distributed.init_process_group", join, optional=True),
    Hook("torch", "distributed.new_group", _connects("new_group", names.RENDEZVOUS), optional=True),
    Hook("torch", "nn.parallel.DistributedDataParallel.__init__", _connects("DistributedDataParallel", names.WAIT)),
    Hook("torch", "distributed.destroy_process_group", destroy, optional=True),
    Hook("torch", "multiprocessing.ProcessContext.join", wait_for_ranks),
]
