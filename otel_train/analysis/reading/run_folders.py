"""The runs in a folder of runs, and how one is picked by its id, its name or the start of its id."""

import contextlib
import gzip
import json
import os
import re
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from otel_train import names
from otel_train.analysis.reading.otlp_json import decode
from otel_train.analysis.reading.parse import RecordError
from otel_train.record import layout, state
from otel_train.record.label import Label
from otel_train.record.state import RankState

_GENERATED = re.compile(r"(\d{8}-\d{6}|^job)-[0-9a-f]{4,}$")
_MAX_CHOICES = 12
_SEGMENT_BYTES = 4 * 2**20  # More than a segment holds.


class AmbiguousRunError(RecordError):
    """Several runs go by what was typed."""


class RunFolder:
    """One run's folder, as far as it can be known without reading its spans."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name

    @cached_property
    def own_files(self) -> dict[str, os.stat_result]:
        """Return the files that we wrote, by their paths within the folder. A link is never one of them."""
        found = {}
        with contextlib.suppress(OSError):  # A live run lets files go, and somebody may be deleting this one.
            for entry in list(os.scandir(self.path)):
                is_profiles = entry.name == layout.PROFILES and entry.is_dir(follow_symlinks=False)
                for file in list(os.scandir(entry)) if is_profiles else [entry]:
                    name = f"{layout.PROFILES}/{file.name}" if is_profiles else file.name
                    if layout.is_ours(name) and file.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            found[name] = file.stat()
        return found

    @property
    def size(self) -> int:
        return sum(file.st_size for file in self.own_files.values())

    @property
    def is_ours(self) -> bool:
        """Return whether this is a run at all. Other tools write a `run.json` too."""
        if any(name.startswith("rank-") for name in self.own_files):
            return True
        try:
            return bool(json.loads((self.path / layout.MANIFEST).read_bytes()).keys() == {"format", "run_id"})
        except (OSError, ValueError, AttributeError, RecursionError):
            return False

    @cached_property
    def states(self) -> list[RankState]:
        """Return the state files that can be read, with that of the oldest process first."""
        found = []
        for name in (name for name in self.own_files if name.endswith(layout.STATE)):
            with contextlib.suppress(OSError, ValueError):
                found.append(state.read(self.path / name))
        return sorted(found, key=lambda one: one.process.born or one.progress_time)

    @property
    def is_live(self) -> bool:
        return any(one.alive for one in self.states)

    @property
    def began(self) -> float:
        """Return when its first process started, in seconds by the wall clock."""
        if self.states:
            return (self.states[0].process.born or self.states[0].progress_time) / 1e9
        return min((file.st_mtime for file in self.own_files.values()), default=0.0)

    @property
    def last_alive(self) -> float:
        """Return when any of its processes was last seen, likewise."""
        if self.states:
            return max(one.seen_time for one in self.states) / 1e9
        return max((file.st_mtime for file in self.own_files.values()), default=0.0)

    @property
    def name(self) -> str | None:
        """Return the name that the trainer gave it, if any."""
        labels = [one.label for one in reversed(self.states) if one.label != Label()]
        return next(filter(None, (label.name for label in labels)), None) if labels else self._name_in_spans()

    def _name_in_spans(self) -> str | None:
        """Return the name in the first segment, which is where a run with no label has it."""
        for name in sorted(name for name in self.own_files if layout.parse_segment(Path(name)))[:1]:
            opener = gzip.open if name.endswith(".gz") else open
            with contextlib.suppress(OSError, EOFError, ValueError, zlib.error), opener(self.path / name, "rb") as file:
                for line in file.read(_SEGMENT_BYTES).splitlines():
                    for _, spans in decode(line) if names.RUN_NAME.encode() in line else ():
                        for span in (span for span in spans if names.RUN_NAME in span.attributes):
                            return str(span.attributes[names.RUN_NAME])
        return None


def runs_in(path: Path) -> list[RunFolder]:
    """Return the run that this folder is, or else the runs in it."""
    if not os.path.isdir(path):
        return []
    folders = [path] if os.path.exists(path / layout.MANIFEST) else sorted(path.iterdir())
    return [RunFolder(folder) for folder in folders if os.path.exists(folder / layout.MANIFEST)]


def matches(wanted: str, known: Mapping[str, str | None]) -> list[str]:
    """Return the ids that `wanted` stands for, among runs whose names are `known` by their ids.

    A whole id comes before a name, and a name before the start of an id.
    """
    if wanted in known:
        return [wanted]
    named = [run_id for run_id, name in known.items() if name == wanted]
    return named or [run_id for run_id in known if _is_start_of(run_id, wanted)]


def is_generated(run_id: str) -> bool:
    """Return whether we made the id. The start of one that a user chose may be another run's whole id."""
    return _GENERATED.search(run_id) is not None


def _is_start_of(run_id: str, wanted: str) -> bool:
    """Return whether the id starts with this. `exp1` is not the start of `exp10`, which is another number."""
    splits_number = wanted[-1:].isdigit() and run_id[len(wanted) :][:1].isdigit()
    return bool(wanted) and run_id.startswith(wanted) and (is_generated(run_id) or not splits_number)


def pick(wanted: str, known: Mapping[str, str | None]) -> str | None:
    """Return the one id that `wanted` stands for, or None. If there are several, raise an error that lists them."""
    found = matches(wanted, known)
    if len(found) > 1:
        choices = in_words({run_id: known[run_id] for run_id in found})
        raise AmbiguousRunError(f"{wanted} could be any of {len(found):,} runs. Give one of their ids: {choices}.")
    return found[0] if found else None


def matching_folders(wanted: str, runs: list[RunFolder]) -> list[RunFolder]:
    chosen = set(matches(wanted, names_of(runs)))
    return [run for run in runs if run.id in chosen]


def pick_folder(wanted: str, runs: list[RunFolder]) -> RunFolder | None:
    by_id = {run.id: run for run in runs}
    found = wanted if wanted in by_id else pick(wanted, names_of(runs))
    return None if found is None else by_id[found]


def names_of(runs: list[RunFolder]) -> dict[str, str | None]:
    return {run.id: run.name for run in runs}


def in_words(known: Mapping[str, str | None]) -> str:
    """Return the last few of these runs as a list for a message."""
    shown = [f"{run_id} ({name})" if name else run_id for run_id, name in list(known.items())[-_MAX_CHOICES:]]
    return ", ".join(shown) + (f", and {len(known) - len(shown):,} more" if len(known) > len(shown) else "")
