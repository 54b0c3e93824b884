"""Writes Chrome traces of runs that never happened, in the shape that torch.profiler gives them. Times are in ms."""

import gzip
import json

BEGAN = 1_798_000_000_000_000  # Microseconds since 1970.


def event(category, name, start, end, *, place=None):
    on_device = category.lower() in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "gpu_user_annotation")
    where = {"pid": place or 0, "tid": 7} if on_device else {"pid": 4321, "tid": place or 4321}
    times = {"ts": BEGAN + round(start * 1e3), "dur": round((end - start) * 1e3)}
    return {"ph": "X", "cat": category, "name": name, **where, **times, "args": {"External id": 1}}


def steps(events_of, count=3, length=100):
    """Return the events of each step, which `events_of` gives with times from that step's start."""
    found = []
    for number in range(count):
        for category, name, start, end in [("user_annotation", f"ProfilerStep#{number}", 0, length), *events_of]:
            found.append(event(category, name, number * length + start, number * length + end))
    return found


def write(path, events):
    text = json.dumps({"schemaVersion": 1, "deviceProperties": [], "traceEvents": events}, indent=1).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path
