"""One line for each of many runs. The fields of an entry are the keys of `list --json`.

A run's state files give nearly all of its entry. Its first finding takes a reading of its spans. Once a run is over,
its entry is kept in a file beside the runs.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from otel_train.analysis import report
from otel_train.analysis.reading.files import find, latest
from otel_train.analysis.reading.load import load
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.run_folders import RunFolder
from otel_train.record.state import FAILED, FINISHED, INTERRUPTED, RankState
from otel_train.version import __version__

CACHE = ".otel-train-list.json"


class Entry(msgspec.Struct):
    """What is said of one run. What is not known is None."""

    run_id: str
    path: str
    started: float  # Seconds since the epoch.
    bytes: int
    ending: str  # Of its last launch, as `how` in a report's `job.endings`.
    name: str | None = None
    model: str | None = None
    steps: int | None = None
    step_median_seconds: float | None = None
    is_read: bool = False  # Whether its spans have been read. Otherwise its findings are not known.
    finding: str | None = None  # The kind of its first.
    summary: str | None = None  # Of that finding.
    error: str | None = None  # Why it cannot be read.


class Listing:
    """The entries of the runs in one folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CACHE
        self.has_news = False  # Whether it has entries that the file lacks.
        try:
            self._kept = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Entry])
        except (OSError, ValueError):
            self._kept = {}

    def entry(self, run: RunFolder) -> Entry:
        """Return the run's entry, without reading any spans."""
        key = _fingerprint(run)
        if (kept := self._kept.get(key)) is None:
            kept = _from_states(run)
            if kept.ending not in ("running", "unknown"):
                self._kept[key], self.has_news = kept, True
        return msgspec.structs.replace(kept, run_id=run.id, path=str(run.path))

    def read(self, run: RunFolder) -> Entry:
        """Return the entry of a run that is over, from its spans. It leaves out the job's other runs."""
        entry = _from_states(run)
        try:
            found = report.build(load(latest(find([run.path])), thins=True))
        except (RecordError, OSError) as error:
            entry.is_read, entry.error = True, str(error)
            return entry
        entry.is_read, entry.steps, entry.step_median_seconds = True, found.steps, found.step_median_seconds
        entry.name, entry.model = found.run_name or entry.name, found.model.name if found.model else entry.model
        entry.ending = found.job.endings[-1].how if found.job.endings else entry.ending
        if found.findings:
            entry.finding, entry.summary = found.findings[0].kind, found.findings[0].summary
        if not run.is_live and entry.ending != "running":
            self._kept[_fingerprint(run)], self.has_news = entry, True
        return entry

    def save(self, runs: list[RunFolder]) -> None:
        """Keep the entries of these runs, which must be all that the folder has. A read-only folder keeps none."""
        kept = {key: self._kept[key] for key in map(_fingerprint, runs) if key in self._kept}
        draft = self._path.with_name(f"{CACHE}.{os.getpid()}")
        with contextlib.suppress(OSError, UnicodeError):
            if kept:
                draft.write_bytes(msgspec.json.encode(kept))
                draft.replace(self._path)
            else:
                self._path.unlink()


def _fingerprint(run: RunFolder) -> str:
    """Return a key that changes with the run's files, whose names no other run has, and with our version."""
    files = sorted((name, file.st_size) for name, file in run.own_files.items())
    return hashlib.blake2b(repr((__version__, files)).encode(), digest_size=12).hexdigest()


def _from_states(run: RunFolder) -> Entry:
    states = run.states
    lowest = min((state.rank for state in states), default=0)
    labels = [state.label for state in reversed(states) if state.rank == lowest]
    counts = [label.steps for label in labels if label.steps is not None]
    last = [state for state in states if state.process.attempt == states[-1].process.attempt]
    return Entry(
        run.id,
        str(run.path),
        run.began,
        run.size,
        _ending(last),
        name=run.name,
        model=next(filter(None, (label.model for label in labels)), None),
        steps=sum(counts) if counts else None,
        step_median_seconds=next(filter(None, (label.step_seconds for label in labels)), None),
    )


def _ending(states: list[RankState]) -> str:
    """Return how a launch ended, as far as its states alone show. A reading may find a hang behind a kill."""
    if any(state.alive for state in states):
        return "running"
    leaders = [state for state in states if not state.process.group] or states  # Ray kills its workers at the end.
    if leaders and all(state.exit == FINISHED for state in leaders):
        return "finished"
    if any(state.exit == INTERRUPTED for state in states):
        return "keyboard"
    if any(state.exit == FAILED for state in states):
        return "crash"
    return "killed" if any(state.was_killed for state in states) else "unknown"
