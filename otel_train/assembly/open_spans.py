"""Tells which span the training thread had open at a given time."""

from bisect import bisect_right
from collections.abc import Iterable

from otel_train.tape.span import StampedSpan


class OpenSpans:
    """The spans of a step's training thread, in the order in which they opened. The first is the step's root."""

    def __init__(self, spans: Iterable[StampedSpan]) -> None:
        self.spans = [span for span in spans if span.thread is None and not span.is_followed]
        self._starts = [span.started for span in self.spans]

    def at(self, time: int) -> StampedSpan:
        """Return the innermost span that was open at this time."""
        span = self.spans[max(bisect_right(self._starts, time) - 1, 0)]
        while span.parent is not None and span.ended <= time:
            span = span.parent
        return span
