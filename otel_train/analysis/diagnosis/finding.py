"""A finding, and the words for figures in it."""

from dataclasses import dataclass, field

from otel_train.record.stacks import Code

STANDSTILLS = ("hang", "interrupted")
STOPS = ("crash", *STANDSTILLS)  # The kinds that say why a job stopped.
FAULTS = (*STOPS, "straggler")
MAX_STEPS = 1000  # That a finding lists.


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, and what to do about it. Its fields are keys of `report --json`."""

    kind: str
    summary: str
    advice: str
    seconds: float | None = None  # The cost for each step. A hang or a crash has none.
    rank: int | None = None
    step: int | None = None
    phase: str | None = None
    target: str | None = None
    stack: str | None = None
    code: Code | None = None  # The place that the user can change.
    steps: list[int] = field(default_factory=list)  # Those that it occurred in.
    launch: str | None = None  # The id of the launch that those are of.
    role: str | None = None
    speedup: float | None = None  # How many times as fast the whole job would be without it.
    step_speedup: float | None = None  # The same, for the steady steps.
    max_speedup: float | None = None  # These stand in for those two where the gain has only a ceiling.
    max_step_speedup: float | None = None
    stuck_seconds: float | None = None  # For how long a job that stopped had made no progress.
    trace_id: str | None = None  # Of a slow step that still has its spans.


def duration(seconds: float) -> str:
    if seconds >= 10_800:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    if seconds >= 10:
        return f"{seconds:.1f} s"
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    if seconds >= 0.01:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds * 1e3:.3f} ms" if 0 < seconds < 1e-4 else f"{seconds * 1e3:.1f} ms"


def cost(seconds: float, step_seconds: float) -> str:
    return f"{duration(seconds)} ({seconds / step_seconds:.0%})"


def of_the_job(seconds: float, wall_seconds: float) -> str:
    return f"{duration(seconds)} ({seconds / wall_seconds:.0%} of the job)"


def size(bytes_: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if bytes_ >= unit:
            return f"{bytes_ / unit:,.{1 if bytes_ < 10 * unit else 0}f} {name}"
    return f"{bytes_ / 1e3:.3g} kB" if bytes_ >= 1e3 else f"{bytes_:.0f} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
