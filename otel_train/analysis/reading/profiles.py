"""Reads a Chrome trace from torch.profiler, one event at a time, and keeps a few numbers of each."""

import codecs
import gzip
import math
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from otel_train.analysis.model.device_profile import DeviceProfile, Events, Kind
from otel_train.analysis.reading.parse import MAX_ENTRY, RecordError

MAX_EVENTS = 20_000_000
MAX_NAMES = 1_000_000

_HEAD = 2**20  # Bytes, within which a trace shows itself.
_LATEST = 1e19  # Microseconds.
_MAX_NAME = 300  # Characters.
_TRACE = re.compile(r'\s*(\{.*?"(traceEvents|schemaVersion|deviceProperties)"\s*:|\[.*?"ph"\s*:)', re.DOTALL)
_OTLP = re.compile(r'"resource(Spans|Metrics|Logs)"')
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_GZIP_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
# Torch 1.9 wrote the categories with capitals, and some by other names.
_KINDS = {
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), Kind.RUNTIME),
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.FUNCTION,
}


class _Source:
    """Gives the parser the file as clean UTF-8, and stops it if it reads on and on without coming to an event."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as raw:
            is_gzip = raw.read(2) == b"\x1f\x8b"
        self._path = path
        self._file: IO[bytes] | gzip.GzipFile = gzip.open(path) if is_gzip else path.open("rb")  # noqa: SIM115
        self._decode = codecs.getincrementaldecoder("utf-8-sig")(errors="replace").decode
        self.since_an_event = 0

    def read(self, size: int) -> bytes:
        self.since_an_event += size
        if self.since_an_event > MAX_ENTRY:
            raise RecordError(f"{self._path} has over the limit of {MAX_ENTRY >> 20} MiB between two events.")
        return self._decode(self._file.read(size)).encode()

    def close(self) -> None:
        self._file.close()


def is_profile(path: Path) -> bool:
    """Return whether the path is a file that begins as a Chrome trace does, gzipped or not."""
    return path.is_file() and _TRACE.match(head := _head_of(path)) is not None and not _OTLP.search(head)


def _head_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    try:
        head = zlib.decompressobj(wbits=31).decompress(head, _HEAD) if head.startswith(b"\x1f\x8b") else head
    except zlib.error:
        return ""
    return head.decode("utf-8-sig", errors="replace")


def read(path: Path) -> DeviceProfile:
    """Return the profile in this file. Raise RecordError if it is cut off, damaged or not torch.profiler's."""
    kinds, starts, lengths, name_numbers, places = array("b"), array("d"), array("d"), array("i"), array("i")
    names, known_places = defaultdict[str, int](count().__next__), defaultdict[str, int](count().__next__)
    origin = None  # Times are microseconds since 1970, to which a float could not add a short kernel's length.
    for event in _events_in(path):
        if type(event) is not dict or event.get("ph") != "X" or not (kind := _KINDS.get(str(event.get("cat")).lower())):
            continue
        start, length, name = _number(event.get("ts")), _number(event.get("dur")), str(event.get("name"))
        if not (abs(start) < _LATEST and 0 <= length < _LATEST):
            raise RecordError(f"{path} is damaged: the event {name[:80]!r} has no usable time.")
        origin = start if origin is None else origin
        kinds.append(kind)
        starts.append(start - origin)
        lengths.append(length)
        name_numbers.append(names[_ADDRESS.sub("", name[:_MAX_NAME]) if name[:1] == "<" else name[:_MAX_NAME]])
        places.append(known_places[str(event.get("pid" if kind <= Kind.COPY else "tid"))[:40]])
        if len(kinds) > MAX_EVENTS or len(names) + len(known_places) > MAX_NAMES:
            raise RecordError(
                f"{path} is over the limit of {MAX_EVENTS:,} events or {MAX_NAMES:,} names. Profile fewer steps."
            )
    if not kinds:
        raise RecordError(f"{path} is a Chrome trace, but not one from torch.profiler: it has no operator or kernel.")
    began = np.array(starts)
    ends = (began + np.array(lengths)) / 1e6
    return DeviceProfile(Events(np.array(kinds), began / 1e6, ends, np.array(name_numbers), np.array(places), [*names]))


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else math.nan


def _events_in(path: Path) -> Iterator[Any]:
    import ijson

    source, prefix = _Source(path), "item" if _head_of(path).lstrip().startswith("[") else "traceEvents.item"
    try:
        for event in ijson.items(source, prefix, use_float=True):
            source.since_an_event = 0
            yield event
    except (ijson.JSONError, UnicodeError, *_GZIP_DAMAGE) as error:
        is_cut = isinstance(error, EOFError) or re.search("premature EOF|Incomplete JSON", str(error))
        fault = "is cut off" if is_cut else "is damaged, and is not valid JSON"
        raise RecordError(
            f"{path} {fault}. Part of a profile would give wrong shares, since it has the device's events last. "
            "Copy it again, or let the profiler finish writing."
        ) from None
    finally:
        source.close()
