"""The part of a report that is about the device and the model on it: idleness, modules and collectives."""

from collections import defaultdict
from dataclasses import dataclass, field

from otel_train.analysis.model.run import RecordedRun
from otel_train.record.samples import Code
from otel_train.record.sensors import mean_of_known
from otel_train.record.tables import Collective

_LEAST_SHARE = 0.0005


@dataclass
class PhaseWait:
    """One phase's part of `host_bound_share`."""

    phase: str
    target: str | None
    share: float


@dataclass
class DeviceFigures:
    """What the device did. A figure that is not known is None."""

    host_bound_share: float | None = None  # From our own marks. It is a ceiling on the share for which it was idle.
    idle_share: float | None = None  # These two are from a profile.
    exposed_communication_share: float | None = None
    host_bound_phases: list[PhaseWait] = field(default_factory=list)  # Largest first.
    utilization: float | None = None  # These three are from NVML, as means over the ranks.
    power_watts: float | None = None
    throttled: dict[str, float] = field(default_factory=dict)  # The share of the readings that had each reason.


@dataclass
class ModuleEntry:
    """The self time of one class of module inside another, in a mean step of one rank."""

    name: str
    inside: str | None
    share: float  # Of the step.
    forward_seconds: float
    backward_seconds: float
    recompute_seconds: float  # What checkpointing runs again. It is no part of the other two.
    calls: float
    code: Code | None


@dataclass
class CollectiveEntry:
    """One collective, in a mean step of one rank."""

    name: str
    calls: float
    bytes: float | None
    seconds: float | None  # On the rank that waited least. It is None if the calls all ran beside other work.
    bus_bytes_per_second: float | None


def device_figures(run: RecordedRun) -> DeviceFigures:
    """Return the figures that the steps give. `run` is the view of the role that trains."""
    host_bound = run.stack_profile.host_bound
    phases = [PhaseWait(*part, host_bound.share_of(wait.ceiling)) for part, wait in host_bound.parts.items()]
    readings = [rank.sensors for rank in run.rank_steps if rank.sensors is not None]
    reasons = [reason for reading in readings for reason in reading.throttled]
    return DeviceFigures(
        host_bound_share=host_bound.share,
        host_bound_phases=sorted((one for one in phases if one.share >= _LEAST_SHARE), key=lambda one: -one.share),
        utilization=mean_of_known([reading.utilization for reading in readings]),
        power_watts=mean_of_known([reading.power_watts for reading in readings]),
        throttled={reason: reasons.count(reason) / len(readings) for reason in sorted(set(reasons))},
    )


def module_entries(run: RecordedRun) -> list[ModuleEntry]:
    return [
        ModuleEntry(
            row.name,
            row.inside,
            row.seconds / run.step_seconds,
            row.forward,
            row.backward,
            row.recompute,
            row.calls,
            row.code,
        )
        for row in run.modules
        if run.step_seconds
    ]


def collective_entries(run: RecordedRun) -> list[CollectiveEntry]:
    """Return the collectives, longest first.

    A rank that comes early waits for the others too, so each step's figures are those of the rank that waited least.
    """
    quickest: defaultdict[str, list[Collective]] = defaultdict(list)
    for step in run.steady:
        by_name: defaultdict[str, list[Collective]] = defaultdict(list)
        for row in (row for rank in step.ranks.values() for row in rank.collective_totals or ()):
            by_name[row.name].append(row)
        for name, rows in by_name.items():
            quickest[name].append(min(rows, key=lambda row: row.seconds / max(row.calls, 1)))
    entries = [_entry_of(name, rows, len(run.steady)) for name, rows in quickest.items()]
    return sorted(entries, key=lambda entry: (-(entry.seconds or 0), entry.name))


def _entry_of(name: str, rows: list[Collective], steps: int) -> CollectiveEntry:
    seconds = sum(row.seconds for row in rows)
    size, on_the_bus = (_total([getattr(row, key) for row in rows]) for key in ("bytes", "bus_bytes"))
    return CollectiveEntry(
        name,
        calls=sum(row.calls for row in rows) / steps,
        bytes=None if size is None else size / steps,
        seconds=seconds / steps or None,
        bus_bytes_per_second=on_the_bus / seconds if on_the_bus and seconds else None,
    )


def _total(figures: list[float | None]) -> float | None:
    return None if None in figures else sum(filter(None, figures))
