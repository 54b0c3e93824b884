"""Writes this process's files in the run folder, within a size cap."""

import contextlib
import gzip
import os
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import msgspec

from otel_train.export.chunks import Chunk
from otel_train.export.finished import Finished
from otel_train.faults import warn_once
from otel_train.record import history, layout, thinning
from otel_train.record.process import Process
from otel_train.record.spans import Batch, encode
from otel_train.record.state import Losses
from otel_train.record.state_file import StateFile

_LARGEST_SEGMENT = 2 * 2**20  # A reader that wants only the latest steps reads up to two for each process.
_MAX_ROWS = 50_000  # More than a segment has steps. Only a disk that takes nothing lets them pile up.
_HISTORY_SHARE, _LEAST_HISTORY = 1 / 16, 8 * 2**20  # Of the cap, and in bytes.
_SITE = "local record"


class LocalRecord:
    """One process's files. Nothing here raises for a disk that is full, or for files that somebody has meddled with."""

    def __init__(self, folder: Path, stem: str, cap: float, state_file: StateFile | None) -> None:
        self.folder = folder
        self._cap = cap  # In bytes.
        self.lost = 0  # Spans.
        self._stem = stem
        self._state_file = state_file
        self._has_state = False
        self._loss_marker: Path | None = None
        self._archive: deque[tuple[Path, int]] = deque()
        self._number = 0
        self._rows: list[history.Row] = []  # The steps that the history file does not have yet.
        self._without_detail: list[history.Columns] = []
        self._history_cap = max(_HISTORY_SHARE * cap, _LEAST_HISTORY)
        self._has_rotated = False
        self._file: int | None = None
        self._lines: list[tuple[int, int]] = []  # For each line of the open segment: its end, and its number of spans.

    def path(self, suffix: str) -> Path:
        return self.folder / (self._stem + suffix)

    def halve_cap(self) -> float:
        """Halve the size cap, and return the bytes that this frees."""
        self._cap /= 2
        return self._cap

    @property
    def _size(self) -> int:
        return self._lines[-1][0] if self._lines else 0

    @property
    def _segment_size(self) -> float:
        return min(self._cap / 4, _LARGEST_SEGMENT)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_once(
                _SITE,
                f"Cannot write to {self.folder} ({error.strerror}). Training goes on, and recording resumes when "
                "it can. Make room there, or set OTEL_TRAIN_DIR to another folder or to off.",
            )

    def open(self) -> None:
        with self._writing():
            self._open_segment()
        self.mend()

    def mend(self) -> None:
        """Write again what is missing or damaged. A folder that is gone is left alone until there are spans for it."""
        if not self.folder.is_dir():
            return
        with self._writing():
            self._check_segment()
            self._write_manifest()
        path = self.path(layout.STATE)
        if self._state_file is not None and not self._state_file.is_intact(path):
            if self._has_state and path.exists():
                self._warn_of_meddling()
            self._has_state = False
            with self._writing():
                self._state_file.publish(path)
                self._has_state = True

    def note_losses(self, losses: Losses) -> None:
        """If there is no state file to count the losses in, count them in the name of an empty file."""
        counts = astuple(losses)
        wanted = self.folder / layout.losses(self._stem, counts) if any(counts) and not self._has_state else None
        if wanted != self._loss_marker:
            with contextlib.suppress(OSError):
                if wanted is not None:
                    wanted.touch()
                before, self._loss_marker = self._loss_marker, wanted
                if before is not None:
                    before.unlink()

    def take_profile_request(self) -> int:
        """Return the number of steps that `otel-train profile` asks of this process, or 0. Remove its file."""
        request = self.path(layout.PROFILE_REQUEST)
        if not os.path.exists(request):
            return 0
        text = request.read_text()
        request.unlink()
        return int(text)

    def _warn_of_meddling(self) -> None:
        warn_once(_SITE, f"Files in {self.folder} were emptied or replaced. Recording goes on, and counts the loss.")

    def _write_manifest(self) -> None:
        manifest = self.folder / layout.MANIFEST
        if not manifest.exists() or not manifest.stat().st_size:
            manifest.touch()  # On a full disk, an empty one still marks the folder as a run.
            self._replace(manifest, msgspec.json.encode({"format": layout.FORMAT, "run_id": self.folder.name}) + b"\n")

    def _open_segment(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write_manifest()
        self._file = os.open(self._segment(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _segment(self) -> Path:
        return self.folder / layout.segment(self._stem, self._number)

    def _replace(self, path: Path, content: bytes) -> None:
        draft = path.with_name(f"{self._stem}{path.suffix}.part")  # One for each kind, as two threads write here.
        draft.write_bytes(content)
        draft.replace(path)

    def write(self, chunks: list[Chunk]) -> None:
        for batch, line in chunks:
            written = False
            with self._writing():
                self._append(line, len(batch.spans))
                written = True
            if not written:
                self.lost += len(batch.spans)

    def remember(self, finished: list[Finished]) -> None:
        """Keep these steps for the history, which is written whenever a segment has been closed.

        Call it once their spans are written.
        """
        self._rows += [history.row_of(item.step.summary) for item in finished if item.step and item.step.is_whole]
        self._without_detail += [item.steps_without_detail for item in finished if item.steps_without_detail]
        if self._has_rotated and (self._rows or self._without_detail):
            blocks = [history.columns_of(self._rows)] * bool(self._rows) + self._without_detail
            self._rows, self._without_detail, self._has_rotated = [], [], False
            with self._writing():
                with self.path(layout.HISTORY).open("ab") as file:
                    file.write(history.encode(Process.of(finished[0].resource), history.in_order(blocks)))
                self._keep_history_within_cap()
        del self._rows[:-_MAX_ROWS], self._without_detail[: -_MAX_ROWS // 10]

    def _keep_history_within_cap(self) -> None:
        """If the history is over its cap, thin its older half."""
        path, draft = self.path(layout.HISTORY), self.path(f"{layout.HISTORY}.part")
        if (size := path.stat().st_size) <= self._history_cap:
            return
        try:
            with contextlib.suppress(ValueError), path.open("rb") as source:  # The report will say that it is damaged.
                with draft.open("wb") as target:
                    thinning.thin_file(source, target, size // 2)
                size = draft.replace(path).stat().st_size
        finally:
            draft.unlink(missing_ok=True)
            self._history_cap = max(self._history_cap, 1.25 * size)  # What did not help is not tried at every block.

    def _check_segment(self) -> None:
        """If the open segment is no longer what we wrote, count what it has lost and move on to the next."""
        if self._file is None:
            return
        found = os.fstat(self._file)
        if found.st_nlink and found.st_size == self._size:
            return
        if self._segment().exists():
            self._warn_of_meddling()
            left = self._segment().stat().st_size
            self.lost += sum(spans for end, spans in self._lines if end > left)
        else:
            warn_once(_SITE, f"{self.folder} was deleted with the steps so far. Recording goes on there.")
        self.close()
        self._number += 1

    def _append(self, line: bytes, spans: int) -> None:
        self._check_segment()
        if self._size and self._size + len(line) > self._segment_size:
            self._rotate()
        if self._file is None:
            self._open_segment()
        assert self._file is not None
        try:
            rest = memoryview(line)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            os.ftruncate(self._file, self._size)  # Half a line would spoil the next one too.
            raise
        self._lines.append((self._size + len(line), spans))

    def _rotate(self) -> None:
        self.close()
        kept = plain = self._segment()
        self._number, self._has_rotated = self._number + 1, True
        draft = self.path(".part")
        with self._writing():
            with plain.open("rb") as source, gzip.open(draft, "wb", compresslevel=3) as target:
                shutil.copyfileobj(source, target, 2**20)
            kept = draft.replace(plain.with_name(plain.name + ".gz"))
            plain.unlink()
        with self._writing():
            self._archive.append((kept, kept.stat().st_size))
        while sum(size for _, size in self._archive) > self._cap - 2 * self._segment_size:
            self._archive.popleft()[0].unlink(missing_ok=True)

    def write_pending(self, batches: list[Batch]) -> None:
        """Replace the host-timed drafts of steps whose device times are still to come."""
        self.write_file(layout.PENDING, b"".join(map(encode, batches)))

    def write_file(self, suffix: str, content: bytes) -> None:
        """Replace this process's file of that suffix, or remove it if `content` is empty."""
        with self._writing():
            if content:
                self._replace(self.path(suffix), content)
            else:
                self.path(suffix).unlink(missing_ok=True)

    def discard(self, *, with_folder: bool) -> None:
        """Remove this process's files, and the folder too if that is wanted and no other process has any there."""
        with contextlib.suppress(OSError):
            for path in self.folder.glob(f"{self._stem}.*"):
                path.unlink()
            if with_folder and not any(self.folder.glob("rank-*")):
                for path in (self.folder / layout.MANIFEST, *self.folder.glob(layout.CLAIMS)):
                    path.unlink()
                self.folder.rmdir()

    def close(self) -> None:
        if self._file is not None:
            file, self._file, self._lines = self._file, None, []
            os.close(file)
