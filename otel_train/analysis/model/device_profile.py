"""What a profile from torch.profiler shows: when the device worked, and what the host did while it did not."""

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from otel_train import names
from otel_train.analysis.model.intervals import Intervals
from otel_train.analysis.model.step_history import Array

IN_OPERATORS, IN_PYTHON = "other operators", "Python, between operators"

_MAX_ANNOTATIONS = 8
_STEP = re.compile(r"ProfilerStep#")
_COLLECTIVE = re.compile(r"[nr]ccl", re.IGNORECASE)
_SYNC = re.compile(r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|hipMemcpyWithStream|(cuda|hip)Memcpy$")
# Torch's own names for the phases, and those that we give them in a profile that we take.
_PHASES = {
    names.DATA: re.compile(rf"enumerate\(DataLoader\)|{names.DATA}$"),
    names.OPTIMIZER: re.compile(rf"Optimizer\.(step|zero_grad)#|{names.OPTIMIZER} "),
    names.BACKWARD: re.compile(rf"autograd::engine::|\w+Backward\d*$|torch::autograd::|{names.BACKWARD}$"),
}


class Kind(enum.IntEnum):
    """What an event of a profile is."""

    KERNEL = enum.auto()
    COPY = enum.auto()  # A copy or a fill, on the device.
    OPERATOR = enum.auto()
    RUNTIME = enum.auto()  # A call of CUDA's or HIP's own.
    ANNOTATION = enum.auto()
    FUNCTION = enum.auto()  # A Python function, where the profile has stacks.


@dataclass(frozen=True)
class Events:
    """Events as columns. Times are seconds from some moment in the profile."""

    kinds: Array
    starts: Array
    ends: Array
    name_numbers: Array
    places: Array  # A number for the device, or for the host's thread.
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.kinds)

    def where(self, chosen: Array) -> "Events":
        columns = self.kinds, self.starts, self.ends, self.name_numbers, self.places
        kinds, starts, ends, name_numbers, places = (column[chosen] for column in columns)
        return Events(kinds, starts, ends, name_numbers, places, self.names)

    def of(self, *kinds: Kind) -> "Events":
        return self.where(np.isin(self.kinds, kinds))

    def named(self, matches: Callable[[str], object]) -> "Events":
        numbers = [number for number in np.unique(self.name_numbers) if matches(self.names[number])]
        return self.where(np.isin(self.name_numbers, numbers))

    @property
    def lengths(self) -> Array:
        lengths: Array = self.ends - self.starts
        return lengths

    @cached_property
    def time(self) -> Intervals:
        return Intervals(self.starts, self.ends)

    def sums_by_name(self, figures: Array) -> list[tuple[str, float, int]]:
        """Return each name with the sum of its events' figures and their number, largest sum first."""
        sums, counts = np.bincount(self.name_numbers, figures), np.bincount(self.name_numbers)
        order = np.flatnonzero(counts)[np.argsort(-sums[counts > 0], kind="stable")]
        return [(self.names[number], float(sums[number]), int(counts[number])) for number in order]


class DeviceProfile:
    """One process's profile. Of several devices, it is about the one that worked longest."""

    def __init__(self, events: Events) -> None:
        activity = events.of(Kind.KERNEL, Kind.COPY)
        self.devices = len(np.unique(activity.places))
        if self.devices > 1:
            activity = activity.where(activity.places == np.bincount(activity.places, activity.lengths).argmax())
        self.activity, self.kernels = activity, activity.of(Kind.KERNEL)
        self.steps = events.of(Kind.OPERATOR, Kind.ANNOTATION).named(_STEP.match)
        # Autograd's threads work for the one that runs the steps. Any other is beside it.
        working = np.append(self.steps.places, events.of(Kind.RUNTIME).named(re.compile(".*Launch").match).places)
        on_host = events.of(Kind.OPERATOR, Kind.RUNTIME, Kind.ANNOTATION, Kind.FUNCTION)
        self.host = on_host.where(np.isin(on_host.places, working)) if len(working) else on_host

    @cached_property
    def window(self) -> Intervals:
        """Return the time from the device's first activity to its last."""
        busy = self.activity.time
        return Intervals(busy.starts[:1], busy.ends[-1:])

    @cached_property
    def whole(self) -> Intervals:
        """Return the time from the host's first step to the end of the last step or activity, or else the window."""
        if not len(self.steps):
            return self.window
        return Intervals.between(self.steps.starts.min(), np.append(self.steps.ends, self.activity.ends).max())

    @cached_property
    def idle(self) -> Intervals:
        """Return the part of the whole in which the device had nothing to do."""
        return self.whole - self.activity.time

    @cached_property
    def exposed_communication(self) -> Intervals:
        """Return the time in which a collective's kernel ran, and no other kernel did."""
        computing = self.kernels.named(lambda name: not _COLLECTIVE.search(name))
        return self.kernels.named(_COLLECTIVE.search).time - computing.time

    @cached_property
    def syncs(self) -> Events:
        """Return the calls in which the host waited for the device."""
        return self.host.of(Kind.RUNTIME).named(_SYNC.match)

    def in_phase(self, phase: str) -> Intervals:
        return self.host.of(Kind.OPERATOR, Kind.ANNOTATION).named(_PHASES[phase].match).time

    def host_during(self, time: Intervals) -> list[tuple[str, float]]:
        """Return what the host was doing in this time, largest first, with seconds that add up to it."""
        found = []
        for label, doing in self._activities(time):
            found.append((label, (time & doing).total))
            time -= doing
        found.append((IN_PYTHON, time.total))
        return sorted((pair for pair in found if pair[1] > 0), key=lambda pair: -pair[1])

    def _activities(self, time: Intervals) -> Iterator[tuple[str, Intervals]]:
        """Yield each of the host's activities with its time. One that may lie inside another comes first."""
        for phase in _PHASES:
            yield phase, self.in_phase(phase)
        known = (_STEP, *_PHASES.values())
        others = self.host.of(Kind.ANNOTATION).named(lambda name: not any(pattern.match(name) for pattern in known))
        largest = others.sums_by_name(time.within_each(others.starts, others.ends))[:_MAX_ANNOTATIONS]
        annotated = {name: others.named(name.__eq__).time for name, _, _ in largest}
        yield from sorted(annotated.items(), key=lambda item: item[1].total)
        yield IN_OPERATORS, self.host.of(Kind.OPERATOR, Kind.RUNTIME).named(lambda name: not _STEP.match(name)).time
