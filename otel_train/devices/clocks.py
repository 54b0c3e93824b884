"""Clocks that say when the device, rather than the host, reached a point in the program."""

from collections import deque
from collections.abc import Callable
from typing import Any

from otel_train.clock import clock

_LONGEST_LAUNCH = 50_000  # Nanoseconds. A launch that takes longer has waited for room in the device's queue.


class Excused:
    """Time inside hooks that they are not charged: waiting for the device, and work that has been charged already."""

    nanoseconds = 0


excused = Excused()


class Mark:
    """A point in the device's queue.

    `recorded` is when the host put it there, by the host's clock. `time` is when the device got there, in nanoseconds
    on the device's own axis, and None until it has.
    """

    __slots__ = ("event", "recorded", "time")

    def __init__(self, recorded: int, time: int | None = None) -> None:
        self.recorded = recorded
        self.time = time
        self.event: Any = None  # The backend's event, until it has been read.


class SyncClock:
    """Waits for the device and reads the host's clock."""

    timing = "sync"
    offset = 0

    def __init__(self, synchronize: Callable[[], object]) -> None:
        self._synchronize = synchronize

    def mark(self) -> Mark:
        began = clock.nanoseconds()
        self._synchronize()
        now = clock.nanoseconds()
        excused.nanoseconds += now - began
        return Mark(began, now)

    def poll(self, last: Mark | None = None) -> None:
        pass


class EventClock:
    """Queues an event behind the device's work, and reads it once it is done. The host never waits for that work.

    Events give only intervals, so each is measured from the one before, which also keeps the 32-bit
    milliseconds that backends return precise. `offset` takes the resulting axis to the host's. An event
    finished after it was recorded or last found pending, and before the query that found it done. The offset
    moves only when it breaks one of those bounds, and so follows the drift between the two clocks.
    """

    timing = "events"

    def __init__(self, event_type: Callable[..., Any], stream: Any, *, is_costly_to_read: bool = False) -> None:
        """Time this stream. If a reading drains the host's launch queue, a trace's events are all read at once."""
        self._is_costly_to_read = is_costly_to_read
        self.offset = 0
        self.stream = stream
        self._event_type = event_type
        self._pending: deque[Mark] = deque()
        self._pending_at = 0  # When the oldest of those was last found not to be done.
        self._spare: list[Any] = []
        self._last: Any = None
        self._last_time = 0

    def mark(self) -> Mark:
        event = self._spare.pop() if self._spare else self._event_type(enable_timing=True)
        mark = Mark(clock.nanoseconds())
        event.record(self.stream)
        excused.nanoseconds += max(clock.nanoseconds() - mark.recorded - _LONGEST_LAUNCH, 0)
        mark.event = event
        self._pending.append(mark)
        return mark

    def poll(self, last: Mark | None = None) -> None:
        """Give each mark whose event is done its time. `last` is the final mark of a trace that waits for its times."""
        if self._is_costly_to_read and (last is None or last.event is None or not last.event.query()):
            return
        pending = self._pending
        while pending:
            asked = clock.nanoseconds()
            if not pending[0].event.query():
                self._pending_at = asked
                return
            seen, mark = clock.nanoseconds(), pending.popleft()
            event, mark.event = mark.event, None
            if self._last is not None:
                self._last_time += round(self._last.elapsed_time(event) * 1e6)
                self._spare.append(self._last)
            self._last = event
            earliest = max(mark.recorded, self._pending_at)
            self.offset = min(max(self.offset, earliest - self._last_time), seen - self._last_time)
            mark.time = self._last_time


DeviceClock = SyncClock | EventClock
