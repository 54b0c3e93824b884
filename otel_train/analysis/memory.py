"""The report's account of a device's memory. Its fields are keys of `report --json`."""

from dataclasses import dataclass, field

from otel_train.analysis.diagnosis.checks import stops
from otel_train.analysis.model.memory import Usage, usages
from otel_train.analysis.model.run import OutOfMemory, RecordedRun
from otel_train.record.memory import KINDS, Account

_ROOMY = 0.5  # A job that uses no more than this share of its device is told what more would take.
_GROWING = 0.25  # A job whose memory has risen by this share may yet need the room.
_SAFE = 0.85  # The share that a larger batch may fill.
_MOST_TIMES = 8  # How far we extrapolate.


@dataclass
class MemoryFigures:
    """What held one device's memory, at the error that ended the job or else at the peak of a typical step."""

    at: str
    rank: int
    step: int | None
    phase: str | None
    on_host: bool
    limit_bytes: int | None
    allocated_bytes: int
    fragmented_bytes: int | None
    other_processes_bytes: int | None
    by_kind: dict[str, int]
    batch: int | None
    batch_that_fits: int | None = None
    # At an error:
    requested_bytes: int | None = None
    needed_bytes: int | None = None
    length_that_fits: int | None = None
    difference: str | None = None
    remedies: list[str] = field(default_factory=list)  # Each is enough by itself.
    # At a peak:
    highest_bytes: int | None = None
    headroom_bytes: int | None = None
    larger_batch: int | None = None
    larger_batch_bytes: int | None = None
    without_checkpointing_bytes: int | None = None


def memory_figures(run: RecordedRun) -> MemoryFigures | None:
    peak = next((_at_peak(usage, usage.typical) for usage in usages(run) if usage.typical is not None), None)
    if peak is None and not run.out_of_memory:
        return None
    ended = [stop for stop in stops.with_causes(run)[1] if stop.finding.launch == run.launches[-1].id]
    if errors := [stop.error for stop in ended if stop.error]:
        return _at_error(errors[-1])
    return None if any(stop.ran_out_of_memory for stop in ended) else peak  # Its headroom would mislead then.


def _figures(account: Account, rank: int, step: int | None) -> MemoryFigures:
    return MemoryFigures(
        at=account.at,
        rank=rank,
        step=step,
        phase=account.phase,
        on_host=account.is_host,
        limit_bytes=account.limit,
        allocated_bytes=account.allocated,
        fragmented_bytes=account.fragmented,
        other_processes_bytes=account.outside,
        by_kind={kind: account.by_kind.get(kind, 0) for kind in KINDS},
        batch=account.batch.rows // account.rows_per_sample if account.batch else None,
    )


def _at_error(error: OutOfMemory) -> MemoryFigures:
    account = error.account
    figures = _figures(account, error.process.rank, error.step)
    figures.requested_bytes, figures.difference = account.requested, account.difference
    if (advice := account.advice) is not None:
        figures.batch_that_fits, figures.length_that_fits = advice.batch, advice.length
        figures.needed_bytes = advice.needed or advice.least
        figures.remedies = [remedy.change for remedy in advice.remedies if remedy.is_enough]
    return figures


def _at_peak(usage: Usage, account: Account) -> MemoryFigures:
    figures = _figures(account, usage.process.rank, usage.step)
    figures.highest_bytes = round(usage.highest)
    if not usage.usable or usage.errors:
        return figures
    figures.headroom_bytes = max(round(usage.usable - usage.highest), 0)
    if usage.share > _ROOMY or usage.rise > _GROWING * usage.highest or not account.in_pass or not account.of_batch:
        return figures
    # Whatever has raised the highest peak above a typical one is taken to be a larger batch, and to grow with it.
    above = usage.highest - account.allocated
    in_pass, of_batch = account.in_pass + above, account.of_batch + above
    if account.batch is not None and not account.compares_rows:
        times = min(1 + int((_SAFE * usage.usable - in_pass) // of_batch), _MOST_TIMES)
        if times > 1:
            figures.larger_batch = times * account.batch.rows // account.rows_per_sample
            figures.larger_batch_bytes = round(max(in_pass + (times - 1) * of_batch, usage.highest))
    if account.recomputed:
        recomputed = account.recomputed * of_batch / account.of_batch
        figures.without_checkpointing_bytes = round(max(in_pass + recomputed, usage.highest))
    return figures
