"""The spans of chosen steps, laid out with a lane for each rank."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from otel_train import names
from otel_train.analysis.gaps import Gap, Gaps
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.processes import Processes
from otel_train.phases import phase_named
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.summary import RankStep

MAX_LANES = 16
MAX_SPANS = 60_000  # In all the steps together, apart from those that must be drawn.
MAX_BARS = 300  # In a lane.

_Lanes = dict[Process, dict[int, SpanData]]


class Bar(NamedTuple):
    """A span's place in its lane."""

    span: SpanData
    start: float  # Seconds from the start of the rank's step.
    row: int


class Lane(NamedTuple):
    """One rank's step, drawn."""

    rank: RankStep
    start: float  # Seconds from the left edge.
    bars: list[Bar]
    gaps: list[Gap]
    left_out: int  # How many spans were too short to be among the bars.


class Timeline(NamedTuple):
    """One step, drawn."""

    step: JobStep
    seconds: float
    lanes: list[Lane]


def timelines(
    run: RecordedRun, files: Files, needed: list[JobStep], others: Iterable[JobStep], blamed: Collection[int | None]
) -> list[Timeline]:
    """Return the timelines of all the `needed` steps, and of the first of the `others`, as far as there is room.

    Where a step has many ranks, those that are `blamed` are sure to get a lane.
    """
    steps = list({step.trace_id: step for step in (*needed, *others)}.values())
    spans = _read(run, files, steps, len({step.trace_id for step in needed}), blamed)
    gaps = Gaps(run)
    return [_lay_out(step, spans[step.trace_id], gaps) for step in steps if spans.get(step.trace_id)]


def _read(
    run: RecordedRun, files: Files, steps: list[JobStep], least: int, blamed: Collection[int | None]
) -> dict[int, _Lanes]:
    """Return the steps' spans by trace id. Whenever they are too many, the last step is given up, down to `least`."""
    found: dict[int, _Lanes] = {step.trace_id: {} for step in steps}
    shown = {(step.trace_id, rank.process) for step in steps for rank in _with_lanes(step, blamed)}
    processes, held = Processes(run.states), 0
    for resource, batch in files.batches():
        for process, span in zip(processes.of_spans(resource, batch), batch, strict=True):
            if span.parent_id and span.trace_id in found and (span.trace_id, process) in shown:
                lane = found[span.trace_id].setdefault(process, {})
                held += span.span_id not in lane
                lane.setdefault(span.span_id, span)
        while held > MAX_SPANS and len(found) > least:
            held -= sum(map(len, found.popitem()[1].values()))
    return found


def _with_lanes(step: JobStep, blamed: Collection[int | None]) -> list[RankStep]:
    def order(rank: RankStep) -> tuple[bool, bool, bool, float]:
        return rank.remote_calls is not None, rank.rank not in blamed, rank.rank != 0, -rank.self_seconds

    return sorted(step.everyone, key=order)[:MAX_LANES]


def _lay_out(step: JobStep, spans: _Lanes, gaps: Gaps) -> Timeline:
    # Ranks' clocks cannot be compared, but they leave a collective together.
    last_waits = {
        rank: max((s.end for s in lane.values() if s.phase == names.WAIT), default=0) for rank, lane in spans.items()
    }
    ranks = step.ranks | step.served  # A callee's lane starts with its caller's, and so goes by the wall clock.
    edges = {rank: ranks[rank].start for rank in spans}
    if all(last_waits.values()) and not step.failed and not step.served:
        lead = max(last_waits[rank] - edges[rank] for rank in spans)
        edges = {rank: last_waits[rank] - lead for rank in spans}
    order = sorted(spans, key=lambda process: (process in step.served, process.role, process.rank))
    lanes = [_lane(ranks[process], spans[process].values(), edges[process], gaps) for process in order]
    return Timeline(step, max(lane.start + lane.rank.seconds for lane in lanes) or 1e-9, lanes)


def _lane(rank: RankStep, spans: Iterable[SpanData], edge: int, gaps: Gaps) -> Lane:
    """Return a rank's lane. Each bar goes in the first row below its parent that has room."""
    inner = [span for span in spans if not phase_named(span.phase).spans_process and span.seconds <= rank.seconds]
    longest = sorted(inner, key=lambda span: -span.seconds)[:MAX_BARS]
    rows: dict[int, int] = {}
    free_from: defaultdict[int, int] = defaultdict(int)
    bars = []
    for span in sorted(longest, key=lambda span: (span.start, -span.end)):
        row = rows.get(span.parent_id, -1) + 1
        while free_from[row] > span.start:
            row += 1
        rows[span.span_id], free_from[row] = row, span.end
        bars.append(Bar(span, (span.start - rank.start) / 1e9, row))
    return Lane(rank, (rank.start - edge) / 1e9, bars, gaps.of(rank, inner), len(inner) - len(bars))
