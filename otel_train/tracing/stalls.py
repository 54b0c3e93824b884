"""The times at which our own code has held the training thread up, so that the job is not blamed for them."""

from collections import defaultdict, deque
from collections.abc import Sequence

from otel_train.clock import clock
from otel_train.tracing.span import Span

# A hook takes microseconds. Losing the core or the GIL in the middle of one takes a few milliseconds, and is not ours.
SHORTEST = 25_000_000


class Stalls:
    """The training thread adds them, and the export thread shares them out among a step's spans."""

    def __init__(self) -> None:
        self._stretches: deque[tuple[int, int]] = deque(maxlen=1000)

    def add(self, nanoseconds: int) -> None:
        """Note a stall that has just ended. One that overlaps those before it is joined to them."""
        now = clock.nanoseconds()
        start = now - nanoseconds
        while self._stretches and self._stretches[-1][1] > start:
            earlier, ended = self._stretches.pop()
            start -= ended - earlier  # The earlier one's time was not charged again, so the two lie end to end.
        self._stretches.append((start, now))

    def by_span(self, spans: Sequence[Span]) -> dict[int, float]:
        """Return the stalled seconds of each span's self time, by its id. The first span is the step's root."""
        root, found = spans[0], defaultdict[int, float](float)
        stretches = [(start, end) for start, end in list(self._stretches) if start < root.ended and end > root.started]
        for span in spans if stretches else ():
            if span.thread is None:
                overlap = sum(max(min(end, span.ended) - max(start, span.started), 0) for start, end in stretches)
                found[span.span_id] += overlap / 1e9
                if span.parent is not None:
                    found[span.parent.span_id] -= overlap / 1e9
        return found
