"""Works out from a step's marks when the device had caught up with the host.

Until the device reaches a mark, it is busy with what was launched before that mark. From then until the host makes its
next mark, it has only what the host is launching meanwhile. So that is the only time in which it can be idle.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from otel_train import names
from otel_train.devices.clocks import Mark
from otel_train.record.breakdown import Breakdown, break_down
from otel_train.record.spans import SpanData
from otel_train.record.tables import CaughtUp, Closer, rounded
from otel_train.tape.span import StampedSpan

# CUDA's queue holds 1,024 launches. Neither making nor running that many takes less than this, in nanoseconds.
_FULL_QUEUE = 5_000_000
_LEAST = 1e-5  # Seconds, for a part to have a row.
_SUMS = ("caught_up", "backlog", "maybe_full")


class Stretch(NamedTuple):
    """The time between two marks, in nanoseconds on the host's axis."""

    start: int  # When the host made the first mark.
    end: int
    reached: int  # When the device got to the first mark.
    done: int

    @property
    def caught_up(self) -> int:
        return max(self.end - self.reached, 0)

    @property
    def backlog(self) -> int:
        return min(self.done - self.end, self.caught_up)

    @property
    def maybe_full(self) -> int:
        return self.caught_up if self.backlog >= _FULL_QUEUE else 0


def reached_at(mark: Mark, offset: int) -> int:
    """Return when the device got to a mark that has been read, by the host's clock."""
    return max((mark.time or 0) + offset, mark.recorded)


def host_times(span: StampedSpan) -> tuple[int, int]:
    """Return when the span began and ended on the host. Where it has marks, those are its ends."""
    first, last = span.start_mark, span.end_mark
    return first.recorded if first else span.started, last.recorded if last else span.ended


class DeviceQueue:
    """One step's stretches."""

    def __init__(self, marks: Iterable[Mark | None], offset: int) -> None:
        """`offset` takes a device time to the host's. Marks that were never read are left out."""
        points = sorted({(mark.recorded, reached_at(mark, offset)) for mark in marks if mark and mark.time is not None})
        self.stretches = [Stretch(start, end, reached, done) for (start, reached), (end, done) in pairwise(points)]
        self._starts = [stretch.start for stretch in self.stretches]
        self._before = {name: [0, *accumulate(getattr(one, name) for one in self.stretches)] for name in _SUMS}

    def _index_at(self, time: int) -> int:
        return max(bisect_right(self._starts, time) - 1, 0)

    def stretch_at(self, time: int) -> Stretch:
        return self.stretches[self._index_at(time)]

    def was_behind(self, time: int) -> bool:
        """Return whether the device had yet to reach the host's last mark, so that the host's work cost nothing."""
        stretch = self.stretch_at(time)
        return time < (stretch.reached if time < stretch.end else stretch.done)

    def idle_in(self, start: int, end: int) -> tuple[int, int]:
        """Return the start and end of the idle time that a stop of the host has most likely caused.

        There is no mark at the stop, so the device is taken to have had as much work queued as at the next one.
        """
        stretch = self.stretch_at(start)
        began = min(max(start + stretch.done - stretch.end, stretch.reached), stretch.done)
        return began, max(min(end, stretch.done), began)

    def caught_up_in(self, span: StampedSpan) -> float:
        """Return the seconds of the span, with all that is inside it, for which the device had caught up."""
        start, end = (self._sum_before(time, "caught_up") for time in host_times(span))
        return (end - start) / 1e9

    def by_part(
        self, built: Sequence[SpanData], stamped: Iterable[StampedSpan], closer: Mapping[int, Closer]
    ) -> list[CaughtUp]:
        """Return the step's table. The first span is its root, and `closer` is by the id of a span.

        A wait has no row, since there the device waits for another process, and not for its own host.
        """
        times = {span.span_id: host_times(span) for span in stamped}
        whole = self._break_down(built, times, "caught_up")
        backlog, maybe_full = (
            self._break_down(built, times, name).seconds if self._before[name][-1] else {} for name in _SUMS[1:]
        )
        rows = {
            part: CaughtUp(
                *map(rounded, (seconds, backlog.get(part, 0.0), maybe_full.get(part, 0.0))),
                phase=part.phase,
                target=part.target,
            )
            for part, seconds in whole.seconds.items()
            if seconds >= _LEAST and part.phase != names.WAIT
        }
        for span, part in whole.booked if closer else ():
            if (found := closer.get(span.span_id)) and (row := rows.get(part)):
                so_far = row.closer or Closer()
                sums = (getattr(so_far, name) + getattr(found, name) for name in Closer.__struct_fields__)
                row.closer = Closer(*map(rounded, sums))
        return list(rows.values())

    def _break_down(self, built: Sequence[SpanData], times: Mapping[int, tuple[int, int]], name: str) -> Breakdown:
        """Book one of the sums as self time is booked, on a clock that runs only while that sum grows."""
        warped = []
        for span in built:
            start, end = (self._sum_before(time, name) for time in times[span.span_id])
            warped.append(SpanData(span.trace_id, span.span_id, span.parent_id, span.name, start, end, span.attributes))
        return break_down(warped[0], warped)

    def _sum_before(self, time: int, name: str) -> int:
        """Return one of the sums up to this time. Within a stretch it grows evenly over the time that is caught up."""
        stretch = self.stretches[index := self._index_at(time)]
        passed = min(max(time - stretch.reached, 0), stretch.caught_up)
        total: int = self._before[name][index] + (passed and getattr(stretch, name) * passed // stretch.caught_up)
        return total
