"""Finds what holds the memory that grows from step to step, by comparing one census with the last."""

import sys
import traceback
from dataclasses import dataclass

import torch

from otel_train import names
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.integrations.torch.memory.watch import Allowance, asleep
from otel_train.memory import kept
from otel_train.memory.census import Census
from otel_train.memory.kept import Baseline
from otel_train.monitor.growth import Rise
from otel_train.record import tables
from otel_train.record.memory import Growth
from otel_train.tracing.recorder import Recorder

_LEAST_SHARE = 0.1  # Of the growth, for a group of tensors to be named.


@dataclass
class _Earlier:
    baseline: Baseline
    level: int
    updates: int


class LeakSearch:
    """Takes a census each time that the session has seen the memory rise by as much again."""

    def __init__(self) -> None:
        self._earlier: dict[bool, _Earlier] = {}  # By whether it is the host's.
        self._allowance = Allowance()
        self._has_compared = False

    def update_ended(self, recorder: Recorder) -> None:
        """Take the census that is due. After an update, steps are alike, and a pass's own tensors are gone."""
        memory = recorder.session.memory
        rise = memory.on_device if memory.on_device.is_census_due else memory.on_host
        rise.census_taken()
        if recorder.steps.trace is not None and (not self._has_compared or self._allowance.has_time(recorder)):
            began = clock.nanoseconds()
            growth = graph.with_collector_paused(self._compare, recorder, rise, rise is memory.on_host)
            self._allowance.spend(recorder, clock.nanoseconds() - began)
            if growth is not None:
                self._has_compared = True
                recorder.steps.trace.root.measure({names.MEMORY_GROWTH: tables.encode(growth)}.copy)

    def _compare(self, recorder: Recorder, rise: Rise, is_host: bool) -> Growth | None:
        place = torch.device("cpu") if is_host else recorder.timing.device.place()
        census = Census(place, graph.next_node_number(), asleep)
        blocks = kept.with_arrays(census) if is_host else census.blocks
        earlier, now = self._earlier.get(is_host), _Earlier(Baseline(blocks), rise.level, recorder.steps.updates)
        self._earlier[is_host] = now
        if earlier is None or (grown := now.level - earlier.level) <= 0:
            return None
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        piles = kept.piles(blocks, earlier.baseline, frames, _LEAST_SHARE * grown)
        return Growth(is_host, now.updates - earlier.updates, grown, tuple(piles))
