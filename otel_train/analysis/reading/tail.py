"""Follows a live run's folder. It reads each line once at most, and holds only the latest."""

import contextlib
import gzip
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.otlp_json import decode
from otel_train.record import layout
from otel_train.record.spans import Batch

_WINDOW = 8 * 2**20  # Bytes of JSON, over all the processes.
_LEAST = 2**17  # For one.
_LONGEST_LINE = 2**20


class _Segments:
    """How far one process's spans have been read."""

    def __init__(self) -> None:
        self.lines: deque[tuple[list[Batch], int]] = deque()  # Each with its size.
        self._size = 0
        self._path: Path | None = None
        self._offset = 0

    def read(self, newest: Path, window: int) -> None:
        if self._path not in (None, newest):
            with contextlib.suppress(OSError, EOFError), gzip.open(f"{self._path}.gz") as rotated:
                rotated.seek(self._offset)
                self._take(rotated.read(), window)
            self._offset = 0
        self._path = newest
        with contextlib.suppress(OSError), newest.open("rb") as file:
            self._offset = file.seek(max(self._offset, newest.stat().st_size - window - _LONGEST_LINE))
            self._take(file.read(), window)

    def _take(self, data: bytes, window: int) -> None:
        *lines, unfinished = data.split(b"\n")
        self._offset += len(data) - len(unfinished)
        for line in lines:
            with contextlib.suppress(ValueError):  # The report will say so.
                self.lines.append((decode(line), len(line)))
                self._size += len(line)
        while self.lines and self._size - self.lines[0][1] >= window:
            self._size -= self.lines.popleft()[1]


class Tail(Files):
    """Stands in for a run's files, with what `update` has read of them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folders=[folder])
        self._processes: dict[str, _Segments] = {}

    def update(self) -> None:
        found = {
            segment: path for path in self.folders[0].glob("rank-*.jsonl") if (segment := layout.parse_segment(path))
        }
        newest = {stem: found[stem, number] for stem, number in sorted(found)}
        for stem, path in newest.items():
            self._processes.setdefault(stem, _Segments()).read(path, max(_WINDOW // len(newest), _LEAST))

    def batches(self, advance: Callable[[int], None] = lambda size: None) -> Iterator[Batch]:
        for segments in self._processes.values():
            for batches, _ in segments.lines:
                yield from batches
        for path in self.folders[0].glob(f"rank-*{layout.STARTUP}"):
            with contextlib.suppress(OSError, ValueError):
                yield from decode(path.read_bytes())
