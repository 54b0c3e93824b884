"""Gives each fetch from torch's DataLoader a `data` span, and counts the batches of training data."""

import math
from contextlib import ExitStack
from operator import length_hint
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from otel_train import names
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, Shortcut, wrap
from otel_train.integrations.patching import Hook, swapped
from otel_train.integrations.torch import training
from otel_train.passive import entries, fields
from otel_train.record.state import BATCHES, EPOCHS, RAN_OUT
from otel_train.signal_safe import WeakMap
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

# The lengths that torch's samplers have found for themselves. Asking one again would call the data set's `__len__`.
_lengths: WeakMap[int] = WeakMap()


def data_span(recorder: Recorder, outer: Span | None, *, last: bool) -> Span:
    """Open the span for a fetch inside `outer`, or return that one if it is a fetch's already.

    The `last` one finds the data used up, and so begins no step.
    """
    if outer is not None and outer.phase == names.DATA:
        return outer
    evaluating = outer is None and recorder.steps.detecting and training.current.learner.is_evaluating()
    span = Span(names.DATA, None, {names.EVALUATION: True} if evaluating else None)
    span.starts_step = not (last or evaluating)
    return recorder.open(span)


def _takes_fetch(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Take a fetch of training data that is inside a step without detail, or begins the next such step."""
    steps, learner = recorder.steps, training.current.learner
    if steps.detecting and learner.is_evaluating():
        return False
    if steps.due and not (steps.is_complete and not _is_used_up(args[0]) and steps.roll_over()):
        return False
    recorder.state_file.words[EPOCHS] += not args[0]._num_yielded
    learner.has_fetched = True
    return True


def _fetched(recorder: Recorder, error: BaseException | None) -> None:
    """Count a fetch of training data that no other loader wraps."""
    recorder.state_file.words[BATCHES] += error is None
    if error is not None or recorder.state_file.words[RAN_OUT]:
        recorder.data_fetched(ran_out=isinstance(error, StopIteration))


@Shortcut(_takes_fetch, _fetched)
def fetch(recorder: Recorder, call: Call) -> Around:
    """Time and count one fetch. A step without detail gets no span, but its batches must be counted all the same."""
    batches, outer = call.instance, call.outer
    if recorder.steps.trace is None and not recorder.in_training():
        return
    if outer is not None and outer.phase == names.RESUME:
        recorder.made_progress()
        return
    training.current.learner.has_fetched = True
    span = data_span(recorder, outer, last=recorder.steps.due and _is_used_up(batches))
    if batches._num_workers and not batches._num_yielded and not batches._persistent_workers:
        span.set_attribute(names.SETTING, names.WORKERS_START)  # The first batch waits for them.
    # A loader that wraps this one, or the user, may have opened the span.
    is_training_data = not span.given if outer is None else span is outer and not _is_in_evaluation(span)
    if not is_training_data:
        yield None if span is outer else span
        return

    # A wrapper may read ahead, so only the outermost fetch says that the data has run out.
    recorder.state_file.words[EPOCHS] += not batches._num_yielded
    if type(batches._index_sampler) is BatchSampler:
        training.current.learner.loaders_batch = batches._index_sampler.batch_size
    try:
        yield None if span is outer else span
    except StopIteration:
        if outer is None:
            recorder.data_fetched(ran_out=True)
        raise
    recorder.state_file.words[BATCHES] += 1
    if outer is None and recorder.state_file.words[RAN_OUT]:
        recorder.data_fetched(ran_out=False)


def _is_in_evaluation(span: Span) -> bool:
    return names.EVALUATION in entries(span.given) or (span.parent is not None and span.parent.phase == names.EVAL)


def _is_used_up(batches: Any) -> bool:
    """Return whether one of torch's own samplers has no batch left. Another's `__len__` may shuffle, or communicate."""
    sampler, samples = batches._index_sampler, batches._num_yielded + 1  # How many the next batch needs in all.
    while type(sampler) is BatchSampler:
        samples = samples * sampler.batch_size if sampler.drop_last else (samples - 1) * sampler.batch_size + 1
        sampler = sampler.sampler
    if (kind := type(sampler)) is DistributedSampler or kind is WeightedRandomSampler:
        return bool(samples > sampler.num_samples)
    if kind is SubsetRandomSampler and type(sampler.indices) in (list, tuple, range, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return bool(samples > len(sampler.indices))
    return bool(samples > _lengths.by_id.get(id(sampler), math.inf))


def sequential_epoch(recorder: Recorder, call: Call) -> Around:
    indices = yield
    if type(call.instance) is torch.utils.data.SequentialSampler:
        _lengths[call.instance] = length_hint(indices)


def random_epoch(recorder: Recorder, call: Call) -> Around:
    samples = yield
    if type(call.instance) is RandomSampler:
        _lengths[call.instance] = samples


def start_workers(recorder: Recorder, call: Call) -> Around:
    if not recorder.in_training():
        return
    span = data_span(recorder, call.outer, last=False)
    if not fields(call.get(1, "loader")).get("persistent_workers"):
        span.set_attribute(names.SETTING, names.WORKERS_START)
    with ExitStack() as sampling:
        if (sampler := recorder.session.background.sampler) is not None:
            worker = torch.utils.data._utils.worker
            sampling.enter_context(swapped(worker, "_worker_loop", sampler.workers.sampled(worker._worker_loop)))
        yield None if span is call.outer else span
    recorder.session.memory.follow_workers([worker.pid for worker in call.instance._workers])


def install() -> None:
    getter = vars(RandomSampler)["num_samples"].fget
    patching.replace(RandomSampler, "num_samples", property(wrap(getter, random_epoch)))


HOOKS = [
    Hook("torch", "utils.data.dataloader._BaseDataLoaderIter.__next__", fetch),
    Hook("torch", "utils.data.dataloader._MultiProcessingDataLoaderIter.__init__", start_workers),
    Hook("torch", "utils.data.SequentialSampler.__iter__", sequential_epoch),
]
