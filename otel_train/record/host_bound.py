"""Estimates for how long the device waited for the host. docs/devices.md explains the method.

The spans' marks give the time in each part for which the device had caught up with the host's last mark. That is a
loose ceiling where marks are far apart, and two things tighten it: the marks between modules, which an occasional step
has, and the stacks that were sampled in that time.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from otel_train import names
from otel_train.record import stacks
from otel_train.record.breakdown import Part
from otel_train.record.summary import RankStep
from otel_train.record.tables import CaughtUp, Closer

_LIKE = 1.5  # A step's modules say nothing of what another step has beyond this many times its caught-up time.
_MANY_MARKS = 20
_KEEPS_UP = 0.05  # Of a phase. A device that ends it no further behind than this has kept up all through.
_NOT_IN_THAT_TIME = (stacks.HIDDEN, stacks.WORKER, stacks.THREAD, stacks.WAIT)


class Calibration:
    """What the marks between modules have shown of each part's caught-up time."""

    def __init__(self, steps: Iterable[RankStep]) -> None:
        self._sums: defaultdict[Part, Closer] = defaultdict(Closer)
        self._most: defaultdict[Part, float] = defaultdict(float)
        self._steps: Counter[Part] = Counter()
        for row in (row for step in steps for row in step.caught_up or ()):
            if row.closer is not None and row.closer.coarse:
                sums = self._sums[row.part]
                for name in Closer.__struct_fields__:
                    setattr(sums, name, getattr(sums, name) + getattr(row.closer, name))
                self._most[row.part] = max(self._most[row.part], row.seconds)
                self._steps[row.part] += 1

    def sees_past(self, part: Part, backlog: float) -> bool:
        """Return whether the marks show what came before a phase's end, at which the device is this far behind.

        They must be many, and must not have slowed the host by so much that this alone let the device catch up.
        """
        sums, steps = self._sums.get(part), self._steps[part]
        return sums is not None and sums.marks >= _MANY_MARKS * steps and sums.ours < backlog * steps

    def applied_to(self, row: CaughtUp) -> tuple[float, float, float]:
        """Return the row's three sums as they would most likely be, had its step had marks between the modules."""
        if (closer := self._sums.get(row.part)) is None or not row.seconds:
            return row.seconds, row.backlog, row.maybe_full
        like = min(row.seconds, _LIKE * self._most[row.part])
        scale, rest = like / max(closer.coarse, closer.seconds), 1 - like / row.seconds
        return (
            scale * closer.seconds + rest * row.seconds,
            scale * closer.backlog + rest * row.backlog,
            scale * closer.maybe_full + rest * row.maybe_full,
        )


class PartWait(Struct):
    """One part's sums over some steps, in seconds."""

    caught_up: float = 0.0  # By the spans' marks alone.
    ended_behind: float = 0.0  # Their backlog.
    closer: float = 0.0  # These three allow for the marks between modules.
    backlog: float = 0.0
    maybe_full: float = 0.0
    sampled: float = 0.0  # These three are of the samples in the caught-up time.
    reading: float = 0.0
    launching: float = 0.0
    samples: float = 0.0  # How many those were.

    @property
    def ceiling(self) -> float:
        """Return the most that the device can have been idle.

        It was not while the host waited for it, as the host does at a read, and at a launch into a full queue.
        """
        in_host_code = self.caught_up * (1 - self._share_of(self.reading + self.launching, errors=-2))
        by_marks = self.closer - self.maybe_full + min(self.maybe_full, in_host_code)
        return max(min(by_marks, self.caught_up * (1 - self._share_of(self.reading, errors=-2))), 0.0)

    @property
    def likely(self) -> float:
        """Return the idle time that host code may be charged. Whatever is in doubt is taken to have been work."""
        not_reading = self.caught_up * (1 - self._share_of(self.reading, errors=1))
        held_back = self.maybe_full * self._share_of(self.reading + self.launching, errors=1)
        return max(min(self.closer - self.backlog - held_back, not_reading, self.ceiling), 0.0)

    def _share_of(self, seconds: float, *, errors: int) -> float:
        """Return the share of the caught-up time that such samples stand for, moved by so many standard errors."""
        if not seconds:
            return 0.0
        share, samples = min(seconds / self.sampled, 1.0), self.samples
        # This is one end of Wilson's interval, which holds for few samples too.
        spread = errors * math.sqrt(samples * share * (1 - share) + errors**2 / 4)
        return (samples * share + errors**2 / 2 + spread) / (samples + errors**2)


class HostBound:
    """Sums up the device's wait for the host over some steps. It leaves out any that events did not time."""

    def __init__(self, steps: Iterable[RankStep], calibration: Calibration) -> None:
        self.parts: defaultdict[Part, PartWait] = defaultdict(PartWait)
        self.steps, self.seconds, self._calibration = 0, 0.0, calibration
        for step in steps:
            if step.caught_up is not None:
                self._add(step, step.caught_up)

    def _add(self, step: RankStep, rows: Iterable[CaughtUp]) -> None:
        self.steps += 1
        self.seconds += step.seconds
        for row in rows:
            wait, (closer, backlog, maybe_full) = self.parts[row.part], self._calibration.applied_to(row)
            wait.caught_up += row.seconds
            wait.ended_behind += row.backlog
            wait.closer += closer
            wait.backlog += backlog
            wait.maybe_full += maybe_full
        interval = max(step.sample_interval or 0.0, stacks.SAMPLE_SECONDS)
        for stack, seconds in stacks.unfold(step.stacks, step.parts):
            if stack.kind not in _NOT_IN_THAT_TIME:
                wait = self.parts[stack.part]
                wait.sampled += seconds
                wait.samples += seconds / interval
                wait.reading += seconds * (stack.kind in (stacks.SYNC, stacks.READ))
                wait.launching += seconds * (stack.kind == stacks.MODEL or stack.call == names.TENSOR_LOOP)

    def is_bound_by_launches(self, part: Part) -> bool:
        """Return whether the part's idle time lies between kernels, with the host busy launching them."""
        wait = self.parts[part]
        keeps_up = wait.ended_behind <= _KEEPS_UP * wait.caught_up
        is_seen = keeps_up or self._calibration.sees_past(part, wait.ended_behind / self.steps)
        return is_seen and wait.launching >= wait.sampled / 2

    def share_of(self, seconds: float) -> float:
        return min(seconds / self.seconds, 1.0) if self.seconds else 0.0

    @property
    def share(self) -> float | None:
        """Return the ceiling on the share of the steps in which the device was idle, or None if that is not known."""
        return self.share_of(sum(wait.ceiling for wait in self.parts.values())) if self.steps else None
