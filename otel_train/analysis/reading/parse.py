"""Reads OTLP/JSON from one file, in whatever state it comes, in linear time and bounded memory."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from otel_train.analysis.reading.otlp_json import decode
from otel_train.record.spans import Batch

MAX_FILE_BYTES = 256 * 2**30
MAX_UNPACKED_BYTES = 2 * 2**30  # Of a gzipped file. This much can be unpacked, and so refused, in seconds.
MAX_ENTRY = 128 * 2**20  # Characters in a line, or in a JSON value that is spread over lines.

_BEST_GZIP_RATIO = 1032
_GZIP_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
_ARCHIVE = re.compile(rb"PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", re.DOTALL)
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs"}

Note = Callable[[str], None]


class RecordError(ValueError):
    """The run cannot be read. The message is for the user."""


class ForeignFileError(RecordError):
    """The file is not OTLP/JSON at all."""


def batches(path: Path, raw: io.BufferedReader, note: Note) -> Iterator[Batch]:
    """Yield the file's spans in batches. `note` is told of any damage."""
    try:
        text = _text(path, raw)
        for found in _Values(path, note).read(text):
            yield from found
        text.detach()
    except _GZIP_DAMAGE:
        note(f"{path.name} is cut off. All that comes before the cut is counted.")


def _text(path: Path, raw: io.BufferedReader) -> io.TextIOWrapper:
    size = os.fstat(raw.fileno()).st_size
    if size > MAX_FILE_BYTES:
        raise RecordError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB for one file. Split it by lines.")
    is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
    stream: Any = gzip.GzipFile(fileobj=raw) if is_gzip else raw
    start = stream.peek(512)
    if _ARCHIVE.match(start):
        raise ForeignFileError(
            f"{path} is an archive that is cut off, inside a folder, or neither tar nor zip. "
            "Unpack it, and give the folder."
        )
    if is_gzip and size * _BEST_GZIP_RATIO > MAX_UNPACKED_BYTES and _unpacks_past_limit(path):
        raise RecordError(
            f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 30} GiB. If it is a run, unpack it first."
        )
    is_wide = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _unpacks_past_limit(path: Path) -> bool:
    size = 0
    try:
        with gzip.open(path) as file:
            while size <= MAX_UNPACKED_BYTES and (piece := file.read(2**20)):
                size += len(piece)
    except _GZIP_DAMAGE:
        return False
    return size > MAX_UNPACKED_BYTES


class _Values:
    """The JSON values of a text, one a line or spread over many. One that is damaged costs only itself."""

    def __init__(self, path: Path, note: Note) -> None:
        self._path, self._note = path, note
        self._unfinished = io.StringIO()  # The lines so far of a value that is spread out.
        self._first_line = self._depth = 0
        self._is_array = self._found = False
        self._damaged = self._first_damaged = 0

    def read(self, text: IO[str]) -> Iterator[list[Batch]]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ENTRY + 1), ""), 1):
            if self._unfinished.tell() + len(line) > MAX_ENTRY:
                raise RecordError(
                    f"Line {self._first_line or number} of {self._path} starts an entry that is over the limit of "
                    f"{MAX_ENTRY >> 20} MiB. OTLP/JSON files have one request on each line."
                )
            if (line := line.strip("\ufeff \t\n")) and (value := self._take(number, line)) is not None:
                self._found = True
                yield value
        self._finish()

    def _take(self, number: int, line: str) -> list[Batch] | None:
        """Take one line, and return the spans of the value that it completes, or None if it completes none."""
        may_be_whole = not self._first_line or (not self._is_array and "resourceSpans" in line[:40])
        if may_be_whole and line[0] in "{[" and (value := _parse(self._path, line)) is not None:
            if self._first_line:
                self._count_damage(self._first_line)
                self._reset()
            return value
        if not self._first_line and line[0] not in "{[":
            self._count_damage(number)
            return None
        if not self._first_line:
            self._first_line, self._is_array = number, line == "["
        self._unfinished.write(line)
        bare = _STRING.sub("", line)
        self._depth += bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")
        if self._depth > 0:
            return None
        if (value := _parse(self._path, self._unfinished.getvalue())) is None:
            self._count_damage(self._first_line)
        self._reset()
        return value

    def _reset(self) -> None:
        self._unfinished, self._first_line, self._depth = io.StringIO(), 0, 0

    def _count_damage(self, line: int) -> None:
        self._damaged += 1
        self._first_damaged = self._first_damaged or line

    def _finish(self) -> None:
        rest, path = self._unfinished.getvalue(), self._path
        if not self._found and (rest or self._damaged) and not _starts_like_otlp(rest):
            raise ForeignFileError(
                f"{path} is not OTLP/JSON: it is not JSON. A Collector's file exporter needs `format: json`."
            )
        if rest:
            self._note(f"The last entry of {path.name} is cut off, and is left out.")
        if self._damaged:
            self._note(
                f"{path.name} has {self._damaged} damaged line(s), the first at line {self._first_damaged}. "
                "They are left out."
            )


def _starts_like_otlp(text: str) -> bool:
    start = "".join(text[:200].split()).lstrip("[")[:10]
    return bool(start) and '{"resource'.startswith(start)


def _parse(path: Path, text: str) -> list[Batch] | None:
    """Return the spans in a JSON value, or None if the text is not JSON."""
    try:
        return decode(text)
    except (ValueError, RecursionError):
        return _parse_other(path, text)


def _parse_other(path: Path, text: str) -> list[Batch] | None:
    """Parse what is not one request of spans: an array of requests, another signal, or a mistake to explain."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
    return [batch for request in (value if isinstance(value, list) else [value]) for batch in _decode(path, request)]


def _decode(path: Path, request: Any) -> list[Batch]:
    if not isinstance(request, dict):
        raise ForeignFileError(f"{path} is not OTLP/JSON: it has no object where resourceSpans should be.")
    if "resourceSpans" not in request:
        if not request or _OTHER_SIGNALS & request.keys():
            return []
        keys = ", ".join(list(request)[:4])
        raise ForeignFileError(f"{path} is not OTLP/JSON: it has the keys {keys} where resourceSpans should be.")
    try:
        return decode(msgspec.json.encode(request))
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is not valid OTLP/JSON ({error}). Ids must be hex, and times integers.") from None
