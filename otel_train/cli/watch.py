"""`otel-train watch`: follows a job through its run folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from otel_train.analysis import report
from otel_train.analysis.reading.files import latest
from otel_train.analysis.reading.load import load
from otel_train.analysis.reading.opening import files_of
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import read_states
from otel_train.analysis.reading.tail import Tail
from otel_train.cli import runs
from otel_train.cli.launched import START_PATIENCE, Candidates, wait_for_run
from otel_train.clock import clock
from otel_train.record.state import FINISHED, RankState
from otel_train.views import live, text

_TICK = 1.0
_REST = 60  # Times as long as a piece of work took. There are two, so together they take about 3% of a core.
_LINE_EVERY = 30.0  # Seconds, with no terminal. The first few lines come sooner.
_RESTART_PATIENCE = 5.0  # Seconds, for a launcher to start a failed job again.


def watch_run(path: Path | None, wanted: str | None) -> None:
    out = text.console(width=live.WIDTH)
    candidates = Candidates(path, wanted)
    folder = wait_for_run(candidates, out)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            (_draw if out.is_terminal else _log)(_updates(folder, candidates), out)
            if (newer := candidates.newer_than(folder)) is not None:
                folder = newer
            elif folder.exists() or folder == path:
                break
            else:  # The ranks have met, and their run now has its final id.
                folder = wait_for_run(candidates, out)
        text.print_report(report.build(runs.read(latest(files_of([folder])))), out)


def _updates(folder: Path, candidates: Candidates) -> Iterator[live.Moment]:
    """Yield the ranks' states and the recent figures at intervals, until the job is over or a newer one is to follow.

    The pause grows with the CPU time that a turn took, the caller's included.
    """
    tail, recent, analysis_due, last_seen = Tail(folder), live.Recent(), 0.0, clock.seconds()
    while candidates.newer_than(folder) is None:
        began, analysing = clock.process_cpu_seconds(), 0.0
        states = read_states(tail).states if folder.is_dir() else []
        running = {s.process.attempt for s in states if s.alive}
        if running:
            last_seen = clock.seconds()
            if last_seen >= analysis_due:
                recent, analysing = _analyse(tail, recent)
                analysis_due = clock.seconds() + _REST * analysing
            yield live.Moment(folder.name, [s for s in states if s.process.attempt in running], recent)
        elif _has_finished(states) or clock.seconds() - last_seen > _RESTART_PATIENCE:
            return
        clock.sleep(max(_TICK, _REST * (clock.process_cpu_seconds() - began - analysing)))


def _has_finished(states: list[RankState]) -> bool:
    """Return whether the job has finished, or else ended too long ago for a launcher to start it again."""
    last = max(states, key=lambda state: state.seen_time, default=None)
    return last is not None and (
        last.exit == FINISHED or (clock.wall_nanoseconds() - last.seen_time) / 1e9 > START_PATIENCE
    )


def _analyse(tail: Tail, before: live.Recent) -> tuple[live.Recent, float]:
    """Return the figures of the latest steps, and the CPU seconds that working them out took."""
    began, recent = clock.process_cpu_seconds(), before
    tail.update()
    with contextlib.suppress(RecordError):  # The folder has been deleted, and will be made again.
        recent = live.Recent.of(load(tail))
    return recent, clock.process_cpu_seconds() - began


def _draw(moments: Iterator[live.Moment], out: Console) -> None:
    with Live(console=out, auto_refresh=False, transient=True) as display:
        for moment in moments:
            display.update(live.screen(moment, is_unicode=out.encoding.startswith("utf")), refresh=True)


def _log(moments: Iterator[live.Moment], out: Console) -> None:
    said, due, pause = set(), 0.0, _TICK
    for moment in moments:
        if not due:
            out.print(text.plain(f"Following run {moment.run_id}."))
        if clock.seconds() >= due:
            pause = min(2 * pause, _LINE_EVERY)
            due = clock.seconds() + pause
            out.print(text.plain(live.line(moment)))
        for finding in moment.recent.findings:
            if (key := (finding.kind, finding.role, finding.rank, finding.phase, finding.target)) not in said:
                said.add(key)
                out.print(text.plain(f"{finding.kind}: {' '.join(text.summary_lines(finding))}"))
