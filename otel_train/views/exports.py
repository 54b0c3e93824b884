"""A run as files for other tools: spreadsheets, Perfetto and speedscope."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import msgspec

from otel_train import names
from otel_train.analysis import flames
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import Processes
from otel_train.analysis.rows import rows
from otel_train.phases import phase_named
from otel_train.record.process import Process
from otel_train.record.rows import FIGURES
from otel_train.record.spans import SpanData
from otel_train.text import printable

_MAX_TRACKS = 64  # For each process.


class OpenRun(NamedTuple):
    """One of a job's runs, with the files that it has been read from."""

    run: RecordedRun
    files: Files


def _as_text(cell: object) -> object:
    """Return a text on one line, with a quote before it if a spreadsheet would take it for a formula."""
    if not isinstance(cell, str):
        return cell
    starts_formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(cell)}" if starts_formula else printable(cell)


def write_steps(job: Sequence[OpenRun], out: IO[str]) -> None:
    table = rows(*(one.run for one in job))
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)  # Some spreadsheets split a bare text at a semicolon.
    writer.writerow(map(_as_text, table[0] if table else FIGURES))
    writer.writerows(map(_as_text, row.values()) for row in table)


def write_stacks(job: Sequence[OpenRun], out: IO[str]) -> None:
    """Write folded stacks, in milliseconds summed over each run's measured steps and all of its ranks."""
    views = [view for one in job for view in one.run.views]
    if not any(view.stack_profile.sampled for view in views):
        raise RecordError(
            f"Run {job[-1].run.id} has no stacks. Its steps were too short, or OTEL_TRAIN_STACKS_HZ was 0."
        )
    totals: Counter[str] = Counter()
    for view in views:
        for path, seconds in flames.paths(view.stack_profile):
            frames = (" ".join(printable(name).replace(";", ",").split()) for name in (view.role, *path) if name)
            totals[";".join(frames)] += round(seconds * view.stack_profile.steps * 1e3)
    out.writelines(f"{stack} {milliseconds}\n" for stack, milliseconds in totals.items() if milliseconds)


class _Tracks:
    """One process's rows in Perfetto, on each of which spans must nest."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._open: list[list[SpanData]] = []
        self._free_from: list[int] = []

    def place(self, span: SpanData) -> int:
        for track, around in enumerate(self._open):
            while around and around[-1].end <= span.start:
                self._free_from[track] = max(self._free_from[track], around.pop().end)
            is_inside = not around or (around[-1].span_id == span.parent_id and span.end <= around[-1].end)
            if is_inside and self._free_from[track] <= span.start:
                around.append(span)
                return track
        if len(self._open) < _MAX_TRACKS:
            self._open.append([span])
            self._free_from.append(span.start)
        return len(self._open) - 1


def _events(run: RecordedRun, files: Files, tracks: dict[Process, _Tracks]) -> Iterator[dict[str, Any]]:
    processes, written = Processes(run.states), set()
    chosen = {step.trace_id for step in run.chosen.steps} if run.chosen else None
    for resource, spans in files.batches():
        made = sorted(
            zip(processes.of_spans(resource, spans), spans, strict=True), key=lambda p: (p[1].start, -p[1].end)
        )
        for process, span in made:
            is_wanted = process.run == run.id and (chosen is None or span.trace_id in chosen)
            if not is_wanted or phase_named(span.phase).spans_job or (process, span.span_id) in written:
                continue
            written.add((process, span.span_id))
            if process not in tracks:
                tracks[process] = _Tracks(len(tracks) + 1)
                about = {"ph": "M", "pid": len(tracks)}
                yield about | {"name": "process_name", "args": {"name": f"{process.role or 'rank'} {process.rank}"}}
                yield about | {"name": "process_sort_index", "args": {"sort_index": process.rank}}
            name = f"step {span.attributes.get(names.STEP)}" if span.phase == names.RANK_SPAN else span.name
            place = {"pid": tracks[process].number, "tid": tracks[process].place(span) + 1}
            times = {"ts": span.start // 1000, "dur": span.end // 1000 - span.start // 1000}
            yield {"ph": "X", "name": name, "cat": span.phase, **place, **times, "args": span.attributes}


def write_trace(job: Sequence[OpenRun], out: IO[str]) -> None:
    """Write the spans in Chrome's trace format, with each rank by its own clock."""
    out.write('{"traceEvents": [')
    tracks: dict[Process, _Tracks] = {}
    for index, event in enumerate(event for run, files in job for event in _events(run, files, tracks)):
        out.write(f"{',' if index else ''}\n{msgspec.json.encode(event).decode()}")
    out.write("\n]}\n")


BY_SUFFIX: dict[str, Callable[[Sequence[OpenRun], IO[str]], None]] = {
    ".csv": write_steps,
    ".json": write_trace,
    ".folded": write_stacks,
}
