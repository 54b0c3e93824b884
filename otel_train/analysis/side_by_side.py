"""Sets two runs' ledgers, modules and memory side by side. The fields here are keys of `compare --json`."""

from dataclasses import dataclass

from otel_train.analysis.device import module_entries
from otel_train.analysis.memory import memory_figures
from otel_train.analysis.model.job_ledger import whole_job
from otel_train.analysis.model.ledger import ledgers_of
from otel_train.analysis.model.run import RecordedRun


@dataclass
class LedgerPair:
    """One entry's seconds over each whole job. It is 0 in a job that does not have it."""

    pattern: str
    rank: int | None
    phase: str | None
    target: str | None
    before: float
    after: float


@dataclass
class ModulePair:
    """One class's self time in a step. It is None in a run that does not have the class, or whose were not timed."""

    name: str
    inside: str | None
    before: float | None
    after: float | None


@dataclass
class MemoryPair:
    """One figure of memory, in bytes. It is None in a run that does not have it."""

    name: str  # A kind of `by_kind`, `device_peak` or `host_peak`.
    before: float | None
    after: float | None


def ledger_pairs(before: RecordedRun, after: RecordedRun) -> list[LedgerPair]:
    old, new = (
        {(line.pattern, line.rank, line.phase, line.target): line.seconds for line in whole_job(r.job, ledgers_of(r))}
        for r in (before, after)
    )
    pairs = [LedgerPair(*key, old.get(key, 0.0), new.get(key, 0.0)) for key in old | new]
    return sorted(pairs, key=lambda pair: -max(pair.before, pair.after))


def module_pairs(before: RecordedRun, after: RecordedRun) -> list[ModulePair]:
    old, new = (
        {
            (one.name, one.inside): one.forward_seconds + one.backward_seconds + one.recompute_seconds
            for one in max(map(module_entries, run.views), key=len)
        }
        for run in (before, after)
    )
    pairs = [ModulePair(*key, old.get(key), new.get(key)) for key in old | new]
    return sorted(pairs, key=lambda pair: -max(pair.before or 0, pair.after or 0))


def memory_pairs(before: RecordedRun, after: RecordedRun) -> list[MemoryPair]:
    old, new = _memory_of(before), _memory_of(after)
    return [MemoryPair(name, old.get(name), new.get(name)) for name in old | new if old.get(name) or new.get(name)]


def _memory_of(run: RecordedRun) -> dict[str, float | None]:
    """Return the split of a typical step's peak, and the highest readings. An error's split is of no whole step."""
    figures = memory_figures(run)
    readings = [rank.memory for step in run.measured.steps for rank in step.everyone]
    on_device, on_host = [reading.peak for reading in readings], [reading.host for reading in readings]
    if run.launch.device_type == "cpu":  # There the peak is the process's.
        on_device, on_host = [], on_device + on_host
    return {
        **(figures.by_kind if figures is not None and figures.at == "peak" else {}),
        "device_peak": max(filter(None, on_device), default=None),
        "host_peak": max(filter(None, on_host), default=None),
    }
