"""Reads a step's folded stacks, and gives each as it is judged."""

import functools
from collections.abc import Collection, Iterator

from otel_train.record import samples
from otel_train.record.breakdown import Part
from otel_train.record.judging import HIDDEN, LINE, MODEL, OWN, READ, REST, SYNC, THREAD, WAIT, WORKER, Stack, judge
from otel_train.record.samples import Code

__all__ = [
    "HIDDEN",
    "LINE",
    "MODEL",
    "OWN",
    "READ",
    "REST",
    "SYNC",
    "THREAD",
    "WAIT",
    "WORKER",
    "Code",
    "Stack",
    "unfold",
]

SAMPLE_SECONDS = 0.05  # What one sample stands for at the default rate, until a long run is sampled less often.
_part_named = functools.lru_cache(maxsize=4096)(Part.named)


def unfold(text: str, parts: Collection[Part] = ()) -> Iterator[tuple[Stack, float]]:
    """Yield each line's judged stack and its seconds.

    Pass the step's own `parts`: a span's name alone does not say where a phase of several words ends.
    """
    for name, fields, seconds in samples.lines_of(text):
        if (part := _part_named(name)) not in parts:
            part = next((known for known in parts if samples.as_field(known.name) == name), part)
        yield _judged(fields, part), seconds


@functools.lru_cache(maxsize=20_000)
def _judged(fields: str, part: Part) -> Stack:
    return judge(samples.parse(fields), part)
