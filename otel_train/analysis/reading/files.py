"""Finds a run's files."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from otel_train import names
from otel_train.analysis.model.run import Profile
from otel_train.analysis.reading import parse, run_folders
from otel_train.analysis.reading.archives import Unpacked, is_archive
from otel_train.analysis.reading.parse import ForeignFileError, RecordError
from otel_train.record import layout, state
from otel_train.record.process import Process
from otel_train.record.spans import Batch

_LONG, _LATEST = 100 * 2**20, 40 * 2**20  # Bytes of JSON.
_PACKING = 12  # About how many of those a gzipped byte holds.
_WHY_NO_RUN = (
    "A job records in otel-train-runs under the folder in which it starts, or in OTEL_TRAIN_DIR, so it may be in "
    "another folder or on another node. It may also have ended before it loaded a model or data, made an optimizer or "
    "joined a process group. Or OTEL_TRAIN=1 may not have reached it, as in a container or a scheduler's clean "
    "environment: `otel-train doctor` checks that where the job runs."
)


@dataclass
class Files:
    """The files of spans that a command was given or found, and what was odd about them."""

    spans: list[Path] = field(default_factory=list)  # Drafts come last, so that final spans win.
    folders: list[Path] = field(default_factory=list)
    histories: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run_id: str | None = None  # The run that was asked for, where the files may hold several.
    unpacked: list[Unpacked] = field(default_factory=list)  # The archives that some of them have come out of.

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.spans if path.exists())

    def batches(self, advance: Callable[[int], None] = lambda size: None) -> Iterator[Batch]:
        """Yield the files' spans in batches. `advance` is told the size of each piece that has been read."""
        for path in self.spans:
            is_ours = False
            try:
                for batch in self._read(path, advance):
                    is_ours = True
                    yield batch
            except FileNotFoundError:
                continue  # A live run has let it go.
            except OSError as error:
                raise RecordError(f"Cannot read {path}: {error.strerror or error}.") from None
            except ForeignFileError as error:
                if is_ours or path.parent not in self.folders:
                    raise
                self._note(f"Passed over a file: {error}")

    def with_its_file(self, profile: Profile) -> Profile:
        """Return the profile with a path that opens. The recorded one names no user, and the run may have moved."""
        here = (folder.absolute() / layout.PROFILES / Path(profile.path).name for folder in self.folders)
        return next((profile._replace(path=str(path), is_here=True) for path in here if os.path.isfile(path)), profile)

    def _read(self, path: Path, advance: Callable[[int], None]) -> Iterator[Batch]:
        rotated = path.with_name(path.name + ".gz")
        source = rotated if rotated.exists() and not path.exists() else path
        with source.open("rb") as raw:
            done = 0
            for batch in parse.batches(source, raw, self._note):
                yield batch
                if raw.seekable():
                    advance(raw.tell() - done)
                    done = raw.tell()

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def find(paths: Sequence[Path], wanted: str | None = None) -> Files:
    """Return the files of a run. Each path is a file, an archive, a run folder, or a folder of runs.

    Of several runs, it takes the one that is `wanted` by its id, its name or the start of its id, or else the newest.
    """
    files, is_picked = Files(), True
    for path in [inner for given in paths for inner in _unpacked(given, files, wanted)]:
        if not path.exists():
            raise RecordError(f"There is no {path}{_where(path)}, so no run was found. {_WHY_NO_RUN}")
        if not path.is_dir():
            files.spans.append(path)
            is_picked = False
            continue
        folder = _run_folder(path, wanted)
        is_picked &= folder != path or path.name == wanted
        check_format(folder)
        files.folders.append(folder)
        files.spans += _span_files(folder)
        files.histories += folder.glob(f"rank-*{layout.HISTORY}")
        if strays := sum(1 for _ in folder.glob("._*")):
            files.notes.append(f"Passed over {strays} file(s) named ._*, which macOS adds to a copy.")
    for suffix in (layout.PENDING, layout.STARTUP):
        files.spans += [draft for folder in files.folders for draft in sorted(folder.glob(f"rank-*{suffix}"))]
    first_kept: dict[str, int] = {}
    for stem, number in filter(None, map(layout.parse_segment, files.spans)):
        first_kept[stem] = min(number, first_kept.get(stem, number))
    if any(first_kept.values()):
        files.notes.append(
            "The oldest steps' spans are gone: the record was at its size cap (OTEL_TRAIN_RECORD_MB), or was deleted."
        )
    files.run_id = None if wanted is None or is_picked else _run_id_in_spans(files, wanted)
    return files


def _unpacked(path: Path, files: Files, wanted: str | None) -> list[Path]:
    """Return the path itself, or for an archive the folders into which it has been unpacked."""
    if not is_archive(path):
        return [path]
    files.unpacked.append(unpacked := Unpacked(path))
    runs = run_folders.runs_in(unpacked.folder)
    if len(runs) > 1 and wanted is None:
        choices = run_folders.in_words(run_folders.names_of(runs))
        files.notes.append(f"{path.name} has several runs, and this is the newest. Choose with --run: {choices}.")
    return [unpacked.folder] if runs else sorted(unpacked.folder.iterdir()) or unpacked.others


def _run_id_in_spans(files: Files, wanted: str) -> str:
    """Return the id of the run that is wanted, among those whose spans the files have."""
    if not all(path.is_file() for path in files.spans):
        return wanted  # A pipe can be read only once.
    known: dict[str, str | None] = {}
    for resource, spans in files.batches():
        usual = Process.of(resource).run
        for span in spans:
            if (run_id := str(span.attributes.get(names.RUN_ID, usual))) == wanted:
                return wanted
            name = span.attributes.get(names.RUN_NAME)
            known[run_id] = known.get(run_id) if name is None else str(name)
    return run_folders.pick(wanted, known) or wanted


def _where(path: Path) -> str:
    return "" if path.is_absolute() else f" under {Path.cwd()}"


def latest(files: Files) -> Files:
    """Return the files without a long run's older segments, whose steps are far quicker to read from the history."""
    with_history = {path.name.removesuffix(layout.HISTORY) for path in files.histories}
    segments = {path: found for path in files.spans if (found := layout.parse_segment(path))}
    newest = dict(sorted(segments.values()))
    ages = {path: newest[stem] - number for path, (stem, number) in segments.items() if stem in with_history}
    sizes: Counter[int] = Counter()
    for path, age in ages.items():
        with contextlib.suppress(OSError):
            sizes[age] += path.stat().st_size * (_PACKING if path.suffix == ".gz" else 1)
    if sizes.total() <= _LONG:
        return files
    oldest = max(sum(total <= _LATEST for total in accumulate(sizes[age] for age in sorted(sizes))) - 1, 1)
    note = "This run is long, so only its latest spans were read. --from and --to read any others."
    return replace(files, spans=[p for p in files.spans if ages.get(p, 0) <= oldest], notes=[*files.notes, note])


def _span_files(folder: Path) -> list[Path]:
    """Return a folder's files of spans. In one of our own, a .json file is somebody else's, such as a saved report."""
    suffixes = (".jsonl",) if (folder / layout.MANIFEST).exists() else (".jsonl", ".json")
    named = (path for path in folder.iterdir() if path.name.removesuffix(".gz").endswith(suffixes))
    return sorted(path for path in named if not path.name.startswith("._") and not path.is_dir())


def _last_written(run: Path) -> float:
    """Return when the run last got a span. One with no step counts from its start: a sweep's driver ends last."""
    own = [path for path in _span_files(run) if layout.parse_segment(path)]
    with contextlib.suppress(OSError, ValueError, StopIteration):
        own = own if state.read(next(run.glob(f"rank-0.*{layout.STATE}"))).ordinal else []
    return max(path.stat().st_mtime for path in (run / layout.MANIFEST, *own) if path.exists())


def _run_folder(path: Path, wanted: str | None) -> Path:
    if (path / layout.MANIFEST).exists():
        return path
    runs = run_folders.runs_in(path)
    if wanted and runs:
        if (run := run_folders.pick_folder(wanted, runs)) is None:
            choices = run_folders.in_words(run_folders.names_of(runs))
            raise RecordError(f"There is no run {wanted} here. The runs: {choices}.")
        return run.path
    if runs:
        return max((run.path for run in runs), key=_last_written)
    if not _span_files(path):
        raise RecordError(f"No run is recorded in {path}{_where(path)}. {_WHY_NO_RUN}")
    return path


def check_format(folder: Path) -> None:
    manifest = folder / layout.MANIFEST
    if not manifest.exists() or not manifest.stat().st_size:  # It is empty if the disk was full.
        return
    remedy = f'It should hold {{"format": {layout.FORMAT}}}.'
    try:
        version = json.loads(manifest.read_bytes())["format"]
    except OSError as error:
        raise RecordError(f"Cannot read {manifest}: {error.strerror or error}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RecordError(f"{manifest} does not state a format. {remedy}") from None
    if type(version) is not int or version < 1:
        given = "a list or an object" if isinstance(version, list | dict) else json.dumps(version)[:40]
        raise RecordError(f"{manifest} gives its format as {given}, which is no whole number from 1 up. {remedy}")
    if version > layout.FORMAT:
        raise RecordError(
            f"{folder} has record format {version}, which is newer than the {layout.FORMAT} that this version "
            "reads. Upgrade otel-train."
        )
