"""Follows the passes of one training on a device that has an allocator, and records the account of a step's peak.

Each pass's batch is noted. A few passes are watched closely: one in each of the first two steps, and then ever fewer.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from otel_train import names
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.counting.layers import all_weights, plain
from otel_train.counting.models import Model
from otel_train.devices.allocator import Allocator, Reading
from otel_train.integrations.hooks import Call
from otel_train.integrations.torch.inputs import batch_of
from otel_train.memory import storages
from otel_train.memory.census import Census
from otel_train.memory.kept import Leftovers
from otel_train.memory.passes import WatchedPass
from otel_train.memory.trail import Survivors, Trail
from otel_train.memory.workload import Workload
from otel_train.passive import entries, is_a
from otel_train.record import tables
from otel_train.record.memory import Account, Batch, Kind
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.recorder import Recorder

_LATER_BY = 8  # After the second step, the one that is watched next is this many times as far on.
_FREE_SECONDS, _MOST_SHARE, _OF_BUDGET = 0.3, 0.0025, 0.1

for _method in (Trail.enter, Trail.leave, Trail.node_ran):
    never_compiled(_method)


class Running:
    """Holds the trail that is to be told of each module's call, if there is one."""

    trail: Trail | None = None
    module_call: CodeType | None = None  # That of our wrapper, by which a stack shows the modules that are running.


running = Running()
asleep: set[Kind] = set()  # What a vLLM engine in this process has given back to the driver.


@dataclass
class OpenPass:
    """The calls of models that learn, from the first of them to the end of their backward pass."""

    workload: Workload  # Of the first call.
    start: int
    step: int | None
    trail: Trail | None = None
    gradients_at_start: int = 0
    has_failed: bool = False


class Allowance:
    """Keeps the time that censuses take to a small part of the budget."""

    def __init__(self) -> None:
        self._began, self._spent = clock.seconds(), 0.0

    def has_time(self, recorder: Recorder) -> bool:
        share = min(_OF_BUDGET * recorder.settings.budget_percent / 100, _MOST_SHARE)
        return self._spent <= _FREE_SECONDS + share * (clock.seconds() - self._began)

    def spend(self, recorder: Recorder, nanoseconds: int) -> None:
        self._spent += nanoseconds / 1e9
        recorder.steps.budget.set_aside(nanoseconds / 1e9)


class MemoryWatch:
    """All that has been seen of one training's memory."""

    def __init__(self) -> None:
        self.open_pass: OpenPass | None = None
        self.trained: Workload | None = None  # That of the latest pass.
        self.call: tuple[Workload, int] | None = None  # The latest call without gradients, and the bytes at its start.
        self.leftovers = Leftovers()
        self.rows_per_sample = self.group_size = 1  # A trainer's batch is a multiple of its group of completions.
        self._batch_size: int | None = None  # The trainer's setting.
        self.watched: WatchedPass | None = None
        self.batches: deque[Batch] = deque(maxlen=32)
        self.largest_batch = self.updates = self.first_node = 0
        self.overlaps = True  # Whether gradients may be there as a pass begins. The second step shows that.
        self.has_fused_loss = False
        self._due_at = 0  # The number of updates from which the next pass is watched.
        self._passes = self._passes_before = 0  # In this step, and in the last.
        self._peak: Account | None = None  # Of this step's watched pass.
        self._temporaries = 0  # Of an update.
        self._before_update: Reading | None = None
        self._allowance = Allowance()
        running.trail = None

    def trainer_began(self, about: dict[str, Any]) -> None:
        self.overlaps = about.get(f"{names.CONFIG_PREFIX}gradient_accumulation_steps") != 1
        self.has_fused_loss = about.get(f"{names.CONFIG_PREFIX}use_liger_kernel") is True
        self._batch_size = about.get(f"{names.CONFIG_PREFIX}per_device_train_batch_size")
        self.group_size = about.get(f"{names.CONFIG_PREFIX}num_generations") or 1

    def workload_of(self, call: Call, model: Model, dtype: str) -> Workload:
        inputs = entries(call.get(1, "")) | call.kwargs
        given = next((inputs[key] for key in ("input_ids", "inputs_embeds") if inputs.get(key) is not None), None)
        batch = plain(given) if is_a(given, torch.Tensor) else batch_of(call)
        shape = () if batch is None or batch.is_nested else tuple(batch.shape)
        is_tokens = len(shape) > 1 and model.takes_tokens and (given is not None or not batch.is_floating_point())
        is_fused = self.has_fused_loss or inputs.get("fused_lm_head") is True
        has_mask = inputs.get("attention_mask") is not None or inputs.get("position_ids") is not None
        return Workload(model, shape, is_tokens and (len(shape) == 2 or given is not None), dtype, has_mask, is_fused)

    @contextlib.contextmanager
    def model_call(self, recorder: Recorder, call: Call, workload: Workload, *, learns: bool) -> Iterator[None]:
        """Note the outermost call of a model."""
        if not learns:
            self.call_without_gradients(recorder, workload)
            yield
            return
        now = self._pass_for(recorder, workload)
        if (trail := now.trail) is not None:
            trail.call_begins(call.instance)
            trail.enter(call.instance, call.args[1:])
        running.trail = trail
        try:
            yield
        except BaseException:
            now.has_failed = True
            raise
        finally:
            running.trail = None
        if trail is not None:
            trail.leave(call.instance)
            self._charge(recorder, trail)

    def call_without_gradients(self, recorder: Recorder, workload: Workload) -> None:
        allocated = _allocator_of(recorder).read().allocated
        self.call = workload, allocated
        self.leftovers.call_begins(allocated, math.prod(workload.shape))

    def _pass_for(self, recorder: Recorder, workload: Workload) -> OpenPass:
        step = recorder.steps.trace.step if recorder.steps.trace else None
        self.call, self.leftovers = None, Leftovers()
        if (now := self.open_pass) is not None and not now.has_failed and now.step == step:
            return now
        self.first_node, self.trained = graph.next_node_number(), workload
        if self._batch_size and workload.shape and workload.shape[0] % self._batch_size == 0:
            self.rows_per_sample = max(workload.shape[0] // self._batch_size, 1)
        allocator = _allocator_of(recorder)
        self.open_pass = now = OpenPass(workload, allocator.read().allocated, step)
        if self._is_due(recorder):
            now.trail = Trail(allocator)
            gradients = map(storages.gradient_of, all_weights(workload.model.module()))
            now.gradients_at_start = sum(storages.own_bytes(one) for one in gradients if one is not None)
            self.overlaps = now.gradients_at_start > 0 or self._passes_before > 1 if self.updates else self.overlaps
        return now

    def _is_due(self, recorder: Recorder) -> bool:
        """Return whether to watch the pass that begins. A step's second one has the first one's gradients beside it."""
        if self.updates < self._due_at or self._passes < min(self._passes_before, 2) - 1:
            return False
        is_free = recorder.profiles.capture is None and not recorder.timing.device.capturing()
        return is_free and (self._due_at <= 1 or self._allowance.has_time(recorder))

    @contextlib.contextmanager
    def backward(self, recorder: Recorder, outputs: Sequence[Any]) -> Iterator[None]:
        """Note the backward pass that ends the open pass, and take a census first if that one is watched."""
        now = self.open_pass
        trail = None if now is None else now.trail
        try:
            if now is None or trail is None or now.workload.model.module() is None:
                yield
            else:
                began = clock.nanoseconds()
                survivors = graph.with_collector_paused(self._take_census, recorder, now, trail)
                self._allowance.spend(recorder, clock.nanoseconds() - began)
                with trail.backward(outputs, survivors):
                    running.trail = trail
                    yield
                self._pass_ended(recorder, now, trail)
        except BaseException:
            if now is not None:
                now.has_failed = True
            raise
        finally:
            running.trail = None
        self.open_pass, self._passes = None, self._passes + 1
        if now is not None and (batch := now.workload.batch) is not None:
            self.batches.append(batch)
            self.largest_batch = max(self.largest_batch, batch.size)

    def _take_census(self, recorder: Recorder, now: OpenPass, trail: Trail) -> Survivors:
        census = Census(recorder.timing.device.place(), self.first_node, asleep)
        allocated = _allocator_of(recorder).read().allocated
        self.watched = WatchedPass.of(census, now.workload, trail, now.start, allocated)
        return Survivors(census, self.watched.hidden)

    def _pass_ended(self, recorder: Recorder, now: OpenPass, trail: Trail) -> None:
        assert self.watched is not None
        self.watched.ended(trail)
        self._charge(recorder, trail)
        self._due_at = _LATER_BY * self.updates if self.updates else 1
        space = _allocator_of(recorder).space(self.watched.given_back)
        kinds = self.watched.kinds_at_peak(trail, now.gradients_at_start)
        footprint = self.watched.footprint
        self._peak = Account("peak", kinds, names.BACKWARD if trail.kinds_in_backward else names.FORWARD)
        self._peak.limit, self._peak.usable, self._peak.outside = space.limit, space.usable, space.outside
        self._peak.rows_per_sample, self._peak.compares_rows = self.rows_per_sample, self.watched.compares_rows
        self._peak.batch, self._peak.in_pass = now.workload.batch, self._peak.allocated
        self._peak.of_batch, self._peak.recomputed = (
            round(footprint.saved + footprint.transient),
            trail.recomputed or None,
        )
        self._before_update = _allocator_of(recorder).read()
        _record(recorder, self._peak)

    def update_ended(self, recorder: Recorder) -> None:
        """Note an optimizer's step. If it took more than the step's pass, the account is of that moment instead."""
        peak, before, watched = self._peak, self._before_update, self.watched
        if self._passes:
            self.updates, self._passes_before, self._passes = self.updates + 1, self._passes, 0
        self.open_pass = self._peak = None
        if peak is None or before is None or watched is None:
            return
        after = _allocator_of(recorder).read()
        if after.peak > before.peak and self._passes_before <= 2:  # Each update has the temporaries of the first.
            self._temporaries = after.peak - after.allocated
        if after.allocated - watched.given_back + self._temporaries > peak.allocated:
            peak.by_kind, peak.phase = watched.kinds_in_update(after.allocated, self._temporaries), names.OPTIMIZER
            if self.updates == 1:  # The census came before the state.
                made = min(max(after.allocated - before.allocated, 0), peak.by_kind["other"])
                peak.by_kind["other"] -= made
                peak.by_kind["optimizer"] += made

    def _charge(self, recorder: Recorder, trail: Trail) -> None:
        """Book the trail's readings as our cost. They were taken outside any hook."""
        spent, trail.nanoseconds = trail.nanoseconds, 0
        self._allowance.spend(recorder, spent)
        recorder.session.background.charge(spent)


def _allocator_of(recorder: Recorder) -> Allocator:
    assert recorder.timing.device.allocator is not None
    return recorder.timing.device.allocator


def _record(recorder: Recorder, account: Account) -> None:
    """Put the account on the step. It is encoded once the step has ended, so its update may still change it."""
    if (trace := recorder.steps.trace) is not None:
        trace.root.measure(lambda: {names.MEMORY_ACCOUNT: tables.encode(account)})
