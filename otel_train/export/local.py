"""Writes this process's files in the run folder, within a size cap."""

import contextlib
import gzip
import os
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import orjson

from otel_train.export.chunks import Chunk
from otel_train.faults import warn_once
from otel_train.record import layout
from otel_train.record.beacon import Beacon
from otel_train.record.spans import Batch, encode

_LARGEST_SEGMENT = 16 * 2**20


class LocalRecord:
    def __init__(self, folder: Path, stem: str, cap: float, beacon: Beacon | None) -> None:
        self.folder = folder
        self.stem = stem
        self.dropped = 0
        self._segment_size = min(cap / 4, _LARGEST_SEGMENT)
        self._archive_size = cap - 2 * self._segment_size
        self._archive: deque[tuple[Path, int]] = deque()
        self._number = 0
        self._file: int | None = None
        self._size = 0
        with self._writing():
            self._open()
            if beacon:
                beacon.publish(self.path(layout.BEACON))

    def path(self, suffix: str) -> Path:
        return self.folder / (self.stem + suffix)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_once(
                "local record",
                f"Cannot write to {self.folder} ({error.strerror}). Training goes on, and recording resumes when "
                "it can. Make room there, or set OTEL_TRAIN_DIR to another folder or to off.",
            )

    def _open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        manifest = self.folder / layout.MANIFEST
        if not manifest.exists():
            self._replace(manifest, orjson.dumps({"format": layout.FORMAT, "run_id": self.folder.name}) + b"\n")
        path = self.folder / layout.segment(self.stem, self._number)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._size = 0

    def _replace(self, path: Path, content: bytes) -> None:
        draft = self.path(".part")
        draft.write_bytes(content)
        draft.replace(path)

    def write(self, chunks: list[Chunk]) -> None:
        for batch, line in chunks:
            self.dropped += len(batch.spans)
            with self._writing():
                self._append(line)
                self.dropped -= len(batch.spans)

    def _append(self, line: bytes) -> None:
        if self._file is not None and os.fstat(self._file).st_nlink == 0:
            warn_once("local record", f"{self.folder} was deleted with the steps so far. Recording goes on there.")
            self.close()
            self._archive.clear()
            self._number += 1
        elif self._size and self._size + len(line) > self._segment_size:
            self._rotate()
        if self._file is None:
            self._open()
        assert self._file is not None
        try:
            rest = memoryview(line)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            os.ftruncate(self._file, self._size)  # Half a line would spoil the next one too.
            raise
        self._size += len(line)

    def _rotate(self) -> None:
        self.close()
        plain = self.folder / layout.segment(self.stem, self._number)
        self._number += 1
        kept, draft = plain, self.path(".part")
        with self._writing():
            with plain.open("rb") as source, gzip.open(draft, "wb", compresslevel=3) as target:
                shutil.copyfileobj(source, target, 2**20)
            kept = draft.replace(plain.with_name(plain.name + ".gz"))
            plain.unlink()
        self._archive.append((kept, kept.stat().st_size))
        while sum(size for _, size in self._archive) > self._archive_size:
            self._archive.popleft()[0].unlink(missing_ok=True)

    def write_pending(self, batches: list[Batch]) -> None:
        """Replace the host-timed drafts of steps whose device times are still to come."""
        self.write_file(layout.PENDING, b"".join(map(encode, batches)))

    def write_file(self, suffix: str, content: bytes) -> None:
        """No content removes the file."""
        with self._writing():
            if content:
                self._replace(self.path(suffix), content)
            else:
                self.path(suffix).unlink(missing_ok=True)

    def close(self) -> None:
        if self._file is not None:
            file, self._file, self._size = self._file, None, 0
            os.close(file)
