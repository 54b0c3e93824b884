"""What the recorder hands to the export thread."""

from dataclasses import dataclass
from typing import Protocol

from otel_train.record.breakdown import Breakdown
from otel_train.record.spans import Attributes, SpanData


@dataclass(slots=True)
class Finished:
    resource: Attributes
    spans: list[SpanData]
    dropped: int = 0
    # These two are set for a whole step.
    rank: SpanData | None = None
    breakdown: Breakdown | None = None


class Pending(Protocol):
    size: int

    def ready(self) -> bool:
        """Whether the device's times and values have arrived."""

    def finish(self, *, provisional: bool = False) -> Finished: ...
