"""Unpacks the runs in a tar or zip file into a scratch folder.

No path in an archive is trusted. Only plain files are taken, and each of its folders gets a number for a path.
The runs among those are then moved to a folder of runs, where several nodes' parts of one run come together.
"""

import contextlib
import json
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.run_folders import RunFolder
from otel_train.record import layout
from otel_train.settings import RUN_ID_PATTERN

MAX_BYTES = 4 * 2**30
MAX_MEMBERS = 200_000

# A zip file that is encrypted, or packed by a method that Python lacks, raises a kind of RuntimeError.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, RuntimeError, ValueError)


class _Member(NamedTuple):
    """One entry of an archive. Only a plain file can be opened."""

    name: str
    size: int
    modified: float
    open: Callable[[], IO[bytes] | None] | None


class Unpacked:
    """An archive's runs in a scratch folder, which is removed when this object is."""

    def __init__(self, archive: Path) -> None:
        self.archive, self._scratch = archive, Path(tempfile.mkdtemp(prefix="otel-train-"))
        self.folder = self._scratch / "runs" / archive.name  # It has the runs.
        self.others: list[Path] = []  # Where it has none, these are its folders that may have a Collector's files.
        remove = weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        try:
            self._sort_out(self._unpack())
        except RecordError:
            remove()
            raise
        except (*_DAMAGE, OSError) as error:
            remove()
            raise RecordError(f"Cannot unpack {archive}, which may be cut off or damaged: {error}") from None

    def _unpack(self) -> dict[Path, str]:
        """Write the files that may be part of a record. Return their folders, each with its name in the archive."""
        members = _of_zip(self.archive) if zipfile.is_zipfile(self.archive) else _of_tar(self.archive)
        folders: dict[tuple[str, ...], Path] = {}
        for member in _within_limits(self.archive, members):
            parent, name = _split(member.name)
            if member.open and _may_be_of_a_record(name) and (source := member.open()):
                target = folders.setdefault(parent, self._scratch / str(len(folders)) / self.archive.name) / name
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                with contextlib.suppress(OverflowError):
                    os.utime(target, (member.modified, member.modified))  # The newest run is told by that.
        return {folder: parent[-1] if parent else "run" for parent, folder in folders.items()}

    def _sort_out(self, folders: dict[Path, str]) -> None:
        self.folder.mkdir(parents=True)
        for folder, name in folders.items():
            if (run := RunFolder(folder)).is_ours:
                target = self.folder / (_run_id_in(folder) or name)
                for file in run.own_files:
                    os.renames(folder / file, target / file)
            elif not (folder / layout.MANIFEST).exists():
                self.others.append(folder)
        if not any(self.folder.iterdir()) and not self.others:
            raise RecordError(f"{self.archive} has no run in it, and no file of a Collector's.")


def _split(member: str) -> tuple[tuple[str, ...], str]:
    """Return the path of the folder that a member belongs to, and its name there. A profile belongs to its run."""
    parts = tuple(part for part in member.replace("\\", "/").split("/") if part not in ("", ".", ".."))
    inside = 2 if layout.is_ours("/".join(parts[-2:])) else 1
    return parts[:-inside], "/".join(parts[-inside:])


def _may_be_of_a_record(name: str) -> bool:
    is_json = name.removesuffix(".gz").endswith((".jsonl", ".json")) and not name.startswith("._")
    return is_json or layout.is_ours(name)


def _run_id_in(folder: Path) -> str | None:
    """Return the id in a run's manifest, if that has one which can be a folder's name."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        run_id: str = json.loads((folder / layout.MANIFEST).read_bytes())["run_id"]
        return run_id if re.fullmatch(RUN_ID_PATTERN, run_id) else None
    return None


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        return zipfile.is_zipfile(path) or next(_of_tar(path), None) is not None  # Zeros alone read as an empty one.
    except (*_DAMAGE, OSError):
        return False


def _within_limits(archive: Path, members: Iterator[_Member]) -> Iterator[_Member]:
    size = 0
    for number, member in enumerate(members, 1):
        size += member.size
        if size > MAX_BYTES or number > MAX_MEMBERS:
            limit = f"{MAX_BYTES >> 30} GiB" if size > MAX_BYTES else f"{MAX_MEMBERS:,} files"
            raise RecordError(f"{archive} unpacks to over the limit of {limit}. Unpack it, and give the folder.")
        yield member


def _of_tar(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for member in archive:
            opener = partial(archive.extractfile, member) if member.isfile() else None
            yield _Member(member.name, member.size, member.mtime, opener)


def _of_zip(path: Path) -> Iterator[_Member]:
    """Yield a zip file's members. It lists their sizes ahead, so one that is too large is refused before any work."""
    with zipfile.ZipFile(path) as archive:
        members = [
            _Member(one.filename, one.file_size, _time_of(one), None if one.is_dir() else partial(archive.open, one))
            for one in archive.infolist()
        ]
        yield from list(_within_limits(path, iter(members)))


def _time_of(member: zipfile.ZipInfo) -> float:
    try:
        return datetime(*member.date_time).timestamp()
    except ValueError:  # Some tools leave the date empty.
        return 0.0
