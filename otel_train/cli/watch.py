"""`otel-train watch`: follows a job through its run folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from otel_train import settings
from otel_train.analysis import report
from otel_train.analysis.reading.files import latest
from otel_train.analysis.reading.load import load
from otel_train.analysis.reading.opening import files_of
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import read_states
from otel_train.analysis.reading.tail import Tail
from otel_train.cli import runs
from otel_train.clock import clock
from otel_train.record import layout
from otel_train.record.state import FINISHED, RUNNING, RankState
from otel_train.views import live, text

_TICK = 1.0
_REST = 60  # Times as long as a piece of work took. There are two, so together they take about 3% of a core.
_LINE_EVERY = 30.0  # Seconds, with no terminal. The first few lines come sooner.
_RESTART_PATIENCE = 5.0  # Seconds, for a launcher to start a failed job again.


def watch_run(path: Path | None, run_id: str | None) -> None:
    out = text.console(width=live.WIDTH)
    folder = _wait_for_run(path, run_id, out)
    with contextlib.suppress(KeyboardInterrupt):
        (follow := _draw if out.is_terminal else _log)(folder, out)
        while not folder.exists() and folder != path:  # The ranks have met, and their run now has its final id.
            follow(folder := _wait_for_run(path, run_id, out), out)
        text.print_report(report.build(runs.read(latest(files_of([folder])))), out)


def _wait_for_run(path: Path | None, run_id: str | None, out: Console) -> Path:
    root = settings.load().dir
    if path is None and root is None:
        raise RecordError("OTEL_TRAIN_DIR is off, so name the folder in which the job records.")
    if path is not None and path.is_file():
        raise RecordError(f"{path} is a file, and watching needs a run's folder. `otel-train report` reads files.")
    is_first = True
    while True:
        with contextlib.suppress(RecordError):
            (folder,) = files_of([path] if path else [], run_id).folders
            if (folder / layout.MANIFEST).exists():
                return folder
        if is_first:
            which = f"run {run_id}" if run_id else "a run"
            out.print(text.plain(f"Waiting for {which} in {path or root}. Start one with OTEL_TRAIN=1."))
        is_first = False
        clock.sleep(_TICK / 2)


def _updates(folder: Path) -> Iterator[tuple[list[RankState], live.Recent]]:
    """Yield the ranks' states and the recent figures at intervals, until the job is over.

    The pause grows with the CPU time that a turn took, the caller's included.
    """
    tail, recent, analysis_due, last_seen = Tail(folder), live.Recent(), 0.0, clock.seconds()
    while True:
        began, analysing = clock.process_cpu_seconds(), 0.0
        states = read_states(tail).states if folder.is_dir() else []
        running = {s.process.attempt for s in states if s.alive or (s.alive is None and s.exit == RUNNING)}
        if running:
            last_seen = clock.seconds()
            if last_seen >= analysis_due:
                recent, analysing = _analyse(tail, recent)
                analysis_due = clock.seconds() + _REST * analysing
            yield [state for state in states if state.process.attempt in running], recent
        elif _has_finished(states) or clock.seconds() - last_seen > _RESTART_PATIENCE:
            return
        clock.sleep(max(_TICK, _REST * (clock.process_cpu_seconds() - began - analysing)))


def _has_finished(states: list[RankState]) -> bool:
    return bool(states) and max(states, key=lambda state: state.seen_time).exit == FINISHED


def _analyse(tail: Tail, before: live.Recent) -> tuple[live.Recent, float]:
    """Return the figures of the latest steps, and the CPU seconds that working them out took."""
    began, recent = clock.process_cpu_seconds(), before
    tail.update()
    with contextlib.suppress(RecordError):  # The folder has been deleted, and will be made again.
        recent = live.Recent.of(load(tail))
    return recent, clock.process_cpu_seconds() - began


def _draw(folder: Path, out: Console) -> None:
    with Live(console=out, auto_refresh=False, transient=True) as display:
        for states, recent in _updates(folder):
            screen = live.screen(folder.name, states, recent, is_unicode=out.encoding.startswith("utf"))
            display.update(screen, refresh=True)


def _log(folder: Path, out: Console) -> None:
    said, due, pause = set(), 0.0, _TICK
    for states, recent in _updates(folder):
        if clock.seconds() >= due:
            pause = min(2 * pause, _LINE_EVERY)
            due = clock.seconds() + pause
            out.print(text.plain(live.line(states, recent)))
        for finding in recent.findings:
            if (key := (finding.kind, finding.role, finding.rank, finding.phase, finding.target)) not in said:
                said.add(key)
                out.print(text.plain(f"{finding.kind}: {' '.join(text.summary_lines(finding))}"))
