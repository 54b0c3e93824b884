"""Puts together the steps in which modules were timed, as one table for a mean step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from msgspec.structs import replace

from otel_train.phases import TRAINING_PASSES
from otel_train.record.summary import RankStep
from otel_train.record.tables import ModuleRow

_TIMES = ("forward", "backward", "recompute", "idle")


def typical_rows(ranks: Sequence[RankStep]) -> list[ModuleRow]:
    """Return a row for each class, largest first.

    Its figures are medians, since a stall in one step would otherwise be some innocent class's. They are then scaled
    by how long the passes take in all the steps, against those that were timed, and to no more than a step.
    """
    timed = [(rank, rank.modules) for rank in ranks if rank.modules and rank.modules.rows]
    timed = [(rank, table) for rank, table in timed if table.has_functions] or timed
    if not timed:
        return []
    passes = median(_in_passes(rank) for rank, _ in timed)
    scale = fmean(map(_in_passes, ranks)) / passes if passes else 1.0
    found: defaultdict[tuple[str, str | None], list[ModuleRow]] = defaultdict(list)
    for row in (row for _, table in timed for row in table.rows):
        found[row.name, row.inside].append(row)
    # Stages of a pipeline have different classes, so a class is judged by the processes that have it at all.
    rows = []
    for key, seen in found.items():
        holders = {rank.process for rank, table in timed if any((row.name, row.inside) == key for row in table.rows)}
        steps = sum(rank.process in holders for rank, _ in timed)
        rows.append(_median_of(seen, steps, scale * steps / len(timed)))
    if (excess := sum(row.seconds for row in rows) / (fmean(rank.seconds for rank in ranks) or math.inf)) > 1:
        rows = [replace(row, **{name: getattr(row, name) / excess for name in _TIMES}) for row in rows]
    return sorted(rows, key=lambda row: -row.seconds)


def _in_passes(rank: RankStep) -> float:
    return sum(seconds for part, seconds in rank.parts.items() if part.phase in TRAINING_PASSES)


def _median_of(rows: list[ModuleRow], steps: int, scale: float) -> ModuleRow:
    """Return the rows' median over this many steps, which counts a step that lacks the row as zero."""

    def middle(name: str) -> float:
        return float(median([*(getattr(row, name) for row in rows), *[0.0] * (steps - len(rows))]))

    flops = None if any(row.flops is None for row in rows) else middle("flops")
    times = {name: scale * middle(name) for name in _TIMES}
    return replace(rows[-1], flops=flops, calls=middle("calls"), elements=middle("elements"), **times)


def why_not_timed(ranks: Sequence[RankStep]) -> str | None:
    """Return the latest reason for which timing the modules was given up, if it has been."""
    return next((rank.modules.why_not for rank in reversed(ranks) if rank.modules and rank.modules.why_not), None)
