"""The table of ranks by phases, shaded where a rank takes longer than its peers."""

import heapq
from statistics import fmean
from typing import NamedTuple

import numpy as np

from otel_train import names
from otel_train.analysis.model.ledger import typical_of
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.step_history import Array
from otel_train.analysis.model.step_table import peer_groups
from otel_train.analysis.report import Report, step_order
from otel_train.record.breakdown import Part
from otel_train.record.process import Process

_MAX_ROWS = 24
_MAX_PARTS = 14


class Cell(NamedTuple):
    """One rank's time in one part, and how far from 0 to 1 that stands out."""

    seconds: float
    heat: float


class HeatMap(NamedTuple):
    """The table of one role's ranks."""

    role: str | None
    has_stages: bool
    parts: list[Part]
    rows: dict[Process, list[Cell]]
    hidden: int  # How many ranks have no row.


def heat_map(run: RecordedRun, report: Report) -> HeatMap | None:
    """Return each rank's excess over its typical peer, as a share of the step. A large job shows its slowest."""
    phases = [phase for phase in report.phases if not phase.inside and phase.role == run.role]
    biggest = sorted(phases, key=lambda phase: -phase.share)[:_MAX_PARTS]
    blamed = {
        Part(f.phase, f.target)
        for f in report.findings
        if f.phase and f.rank is not None and f.seconds and f.role == run.role
    }
    parts = sorted({Part(phase.phase, phase.target) for phase in biggest} | blamed, key=step_order)
    seen = {rank: [step.ranks[rank] for step in run.steady if rank in step.ranks] for rank in run.processes}
    means = {
        rank: np.array([fmean(step.parts.get(part, 0.0) for step in steps) for part in parts])
        for rank, steps in seen.items()
        if steps
    }
    if not means or (len(means) == 1 and run.role is None):
        return None
    typical: dict[Process, Array] = {}
    for peers in peer_groups(run):
        typical |= dict.fromkeys(peers, typical_of(np.array([[means[peer] for peer in peers]]))[0])
    own = np.array([part.phase != names.WAIT for part in parts])
    worst_excess = {rank: ((seconds - typical[rank]) * own).max() for rank, seconds in means.items()}
    is_large = len(means) > _MAX_ROWS
    ranks = heapq.nlargest(_MAX_ROWS, means, key=worst_excess.__getitem__) if is_large else sorted(means)
    scale = 0.3 * run.step_seconds or 1
    rows = {
        rank: [Cell(s, min(max(s - u, 0) / scale, 1)) for s, u in zip(means[rank], typical[rank], strict=True)]
        for rank in ranks
    }
    has_stages = len({process.stage for process in means}) > 1
    return HeatMap(run.role, has_stages, parts, rows, len(means) - len(ranks))
