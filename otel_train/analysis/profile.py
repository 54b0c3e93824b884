"""All that a report says of a device profile, as plain data. Its fields are keys of `report --json`."""

from dataclasses import dataclass
from pathlib import Path

from otel_train.analysis.diagnosis import profiles as diagnosis
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.device_profile import DeviceProfile, Events, Kind
from otel_train.analysis.reading import profiles

_TOP = 10


@dataclass
class ProfiledDevice:
    """What the device did. With no activity of a device in the profile, each share is None."""

    host_bound_share: None  # Only a run's own marks give it.
    idle_share: float | None  # Of the window, which runs from the device's first activity to its last.
    exposed_communication_share: float | None  # Of the window, too.
    idle_share_of_steps: float | None  # From the start of the host's first step, where the profile marks them.
    window_seconds: float
    kernels: int


@dataclass
class TimeRow:
    """A kernel, an operator or an activity of the host's, with its seconds in the whole profile."""

    name: str
    seconds: float
    share: float
    calls: int | None = None


@dataclass
class ProfileReport:
    """The figures and the findings of one Chrome trace."""

    path: str
    steps: int
    device: ProfiledDevice
    findings: list[Finding]
    host_while_idle: list[TimeRow]  # Shares are of the steps, or else of the window.
    top_kernels: list[TimeRow]  # Shares are of all the kernels' time.
    top_operators: list[TimeRow]  # By the host's clock, with all that they call. Only where there is no device.
    notes: list[str]


def build(path: Path) -> ProfileReport:
    """Read the Chrome trace at this path, and return its report. Raise RecordError if it cannot be read."""
    profile = profiles.read(path)
    window, whole = profile.window.total, profile.whole.total
    device = ProfiledDevice(
        host_bound_share=None,
        idle_share=1 - profile.activity.time.total / window if window else None,
        exposed_communication_share=profile.exposed_communication.total / window if window else None,
        idle_share_of_steps=profile.idle.total / whole if window and whole and len(profile.steps) else None,
        window_seconds=window,
        kernels=len(profile.kernels),
    )
    doing = profile.host_during(profile.idle) if window else []
    operators = profile.host.of(Kind.OPERATOR).named(lambda name: name.startswith("aten::") and not window)
    return ProfileReport(
        path=str(path),
        steps=len(profile.steps),
        device=device,
        findings=diagnosis.findings(profile),
        host_while_idle=[TimeRow(name, seconds, seconds / whole) for name, seconds in doing],
        top_kernels=_largest(profile.kernels, float(profile.kernels.lengths.sum())),
        top_operators=_largest(operators, profile.host.time.total),
        notes=_notes(profile),
    )


def _largest(events: Events, whole: float) -> list[TimeRow]:
    sums = events.sums_by_name(events.lengths)[:_TOP]
    return [TimeRow(name, seconds, seconds / whole, calls) for name, seconds, calls in sums if whole]


def _notes(profile: DeviceProfile) -> list[str]:
    if not profile.window.total:
        return ["It has no activity of a device, so it gives no idle share. On a GPU, add ProfilerActivity.CUDA."]
    notes = ["The profiler slows the host, so the device may be less idle without it."]
    if profile.devices > 1:
        notes.append(f"It has {profile.devices} devices. The figures are of the one that worked longest.")
    return notes
