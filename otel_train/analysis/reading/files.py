"""Finds a run's files."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from otel_train.analysis.model.run import Profile
from otel_train.analysis.reading import parse
from otel_train.analysis.reading.parse import ForeignFileError, RecordError
from otel_train.record import layout, state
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
        here = (folder.absolute() / "profiles" / Path(profile.path).name for folder in self.folders)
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


def find(paths: Sequence[Path], run_id: str | None = None) -> Files:
    """Return the files of a run. Each path is a file, a run folder, or a folder of runs whose newest is taken."""
    files = Files()
    for path in paths:
        if not path.exists():
            raise RecordError(f"There is no {path}{_where(path)}, so no run was found. {_WHY_NO_RUN}")
        if not path.is_dir():
            files.spans.append(path)
            continue
        folder = _run_folder(path, run_id)
        _check_format(folder)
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
    return files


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


def _run_folder(path: Path, run_id: str | None) -> Path:
    if (path / layout.MANIFEST).exists():
        return path
    runs = [manifest.parent for manifest in path.glob(f"*/{layout.MANIFEST}")]
    if run_id and runs:
        if path / run_id not in runs:
            raise RecordError(f"{path} has no run {run_id}. Its runs: {', '.join(sorted(r.name for r in runs))}.")
        return path / run_id
    if runs:
        return max(runs, key=_last_written)
    if not _span_files(path):
        raise RecordError(f"No run is recorded in {path}{_where(path)}. {_WHY_NO_RUN}")
    return path


def _check_format(folder: Path) -> None:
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
