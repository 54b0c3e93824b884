"""What a device's sensors have read during one step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from otel_train import names
from otel_train.record.spans import Attributes, SpanData


class Sensors(NamedTuple):
    """Means over a step's readings. A figure that the device does not give is None."""

    utilization: float | None  # The share of the time in which any kernel was running.
    power_watts: float | None
    clock_megahertz: float | None
    throttled: tuple[str, ...]  # What held the clock down.

    def attributes(self) -> Attributes:
        values = self.utilization, self.power_watts, self.clock_megahertz, list(self.throttled) or None
        return {key: value for key, value in zip(_KEYS, values, strict=True) if value is not None}

    @classmethod
    def of(cls, rank: SpanData) -> "Sensors | None":
        """Return what a rank's span says, or None if it has no reading."""
        if rank.attributes.keys().isdisjoint(_KEYS):
            return None
        reasons = rank.attributes.get(names.THROTTLED)
        utilization, watts, megahertz = map(rank.number, _KEYS[:3])
        return cls(utilization, watts, megahertz, tuple(map(str, reasons)) if type(reasons) is list else ())


_KEYS = names.UTILIZATION, names.POWER_WATTS, names.CLOCK_MEGAHERTZ, names.THROTTLED


def mean_of_known(figures: Iterable[float | None]) -> float | None:
    """Return the mean of the figures that a device has given, or None if it has given none."""
    known = [figure for figure in figures if figure is not None]
    return fmean(known) if known else None


def frequent_reasons(readings: Sequence[Sensors]) -> list[str]:
    """Return the reasons for throttling that at least half of these readings have."""
    counts = Counter(reason for reading in readings for reason in reading.throttled)
    return sorted(reason for reason, times in counts.items() if 2 * times >= len(readings))
