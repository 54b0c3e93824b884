"""Unpacks the runs in a tar or zip file into a scratch folder.

No path in an archive is trusted. Only plain files are taken, and each goes by its own name into a folder that has its
parent's name. So the result is a folder of runs, in which several nodes' parts of one run have come together.
"""

import contextlib
import lzma
import os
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
from otel_train.record import layout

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
        self.archive, self.folder = archive, Path(tempfile.mkdtemp(prefix="otel-train-"))
        remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        try:
            self._unpack()
        except RecordError:
            remove()
            raise
        except (*_DAMAGE, OSError) as error:
            remove()
            raise RecordError(f"Cannot unpack {archive}, which may be cut off or damaged: {error}") from None

    def _unpack(self) -> None:
        members = _of_zip(self.archive) if zipfile.is_zipfile(self.archive) else _of_tar(self.archive)
        for member in _within_limits(self.archive, members):
            if member.open and (target := self._place_of(member.name)) and (source := member.open()):
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                with contextlib.suppress(OverflowError):
                    os.utime(target, (member.modified, member.modified))  # The newest run is told by that.
        if not any(self.folder.iterdir()):
            raise RecordError(f"{self.archive} has no run in it, and no .jsonl file of a Collector's.")

    def _place_of(self, name: str) -> Path | None:
        """Return where a member goes, or None if it is no part of a record."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        inside = 2 if parts[-2:-1] == [layout.PROFILES] and layout.is_ours("/".join(parts[-2:])) else 1
        own = "/".join(parts[-inside:])
        if not layout.is_ours(own) and (own.startswith("._") or not own.endswith((".jsonl", ".jsonl.gz"))):
            return None
        return self.folder / (parts[-inside - 1] if len(parts) > inside else "run") / own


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
