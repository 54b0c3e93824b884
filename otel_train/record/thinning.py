"""Keeps a long step history to a bounded number of rows, as it is read and once its file is at its cap.

A row that stands for a stretch of steps has the first one's number and start, the figures of one of them, and exact
totals of them all. Steps that matter in themselves keep their own rows.
"""

import shutil
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from otel_train.phases import NON_TRAINING
from otel_train.record import history
from otel_train.record.history import NOT_FINITE, SECONDS, SET_APART, START, STEP, TRAINING, Columns
from otel_train.record.process import Process

Array = NDArray[Any]
TOTAL = "total "  # Goes before the name of a column that is summed over the steps that a row stands for.
COUNT, UNDETAILED = "steps", "steps without detail"

_ROWS_ON_DISK = 20_000  # For the part of a file that has been thinned.
_SLOWEST = 100
_FIRST_NOT_FINITE = 1000
_MEMORY = (history.HOST_MEMORY, history.WORKER_MEMORY, history.DEVICE_MEMORY)


class OlderSteps:
    """The blocks of one process's history that come before a given time, in about `most_rows` rows at most."""

    def __init__(self, before: float, known: list[Columns], most_rows: float) -> None:
        """`known` are steps that the spans give too, and which must not count twice."""
        self._known = np.sort(np.concatenate([[np.inf], *(block[START] for block in known)]))
        self.blocks: list[Columns] = []
        self._before, self._most_rows, self._limit = before, most_rows, most_rows
        self._rows = self._steps = 0

    def add(self, block: Columns) -> None:
        is_known = self._known[np.searchsorted(self._known, block[START] - 1e-5)] < block[START] + 1e-5
        is_older = (block[START] < self._before) & ~is_known
        self.blocks.append(block if is_older.all() else {key: values[is_older] for key, values in block.items()})
        self._rows += int(is_older.sum())
        self._steps += int(is_older.sum())
        if self._rows > self._limit:
            # Lengths are powers of two, so that all ranks cut at the same steps, and earlier stretches stay whole.
            length = 2 ** int(np.ceil(np.log2(4 * self._steps / self._most_rows)))
            self.blocks = [_thinned(history.in_order(self.blocks), length)]
            self._rows = len(self.blocks[0][STEP])
            self._limit = max(self._most_rows, 2 * self._rows)


def thin_file(source: IO[bytes], target: IO[bytes], older_bytes: int) -> None:
    """Copy a history file, with the steps in its first `older_bytes` thinned. Raise ValueError if it is damaged."""
    older = OlderSteps(np.inf, [], _ROWS_ON_DISK)
    for attributes, columns in history.decode(source):
        older.add(columns)
        if source.tell() >= older_bytes:
            target.write(history.encode(Process.of(attributes), history.in_order(older.blocks)))
            break
    shutil.copyfileobj(source, target)


def phase_of(key: str) -> str | None:
    return key.split(" ")[1] if key.startswith(history.PART) else None


def totals_in(columns: Columns) -> Columns:
    """Return the figures that are kept exactly where a row stands for many steps, summed over each row's steps."""
    own = {key: values for key, values in columns.items() if key == history.SECONDS or phase_of(key) in NON_TRAINING}
    own |= {
        COUNT: np.ones(len(columns[history.STEP])),
        UNDETAILED: columns[history.SET_APART] == history.WITHOUT_DETAIL,
    }
    summed = {key: columns.get(TOTAL + key, np.nan) for key in own}
    return {key: np.where(np.isnan(summed[key]), np.nan_to_num(values), summed[key]) for key, values in own.items()}


def _thinned(columns: Columns, length: int) -> Columns:
    totals = totals_in(columns)
    numbers, counts = columns[STEP], totals[COUNT]
    begins = np.diff(numbers, prepend=np.nan) != np.roll(counts, 1)  # After a gap, or where numbers go back.
    begins |= np.diff(columns[TRAINING], prepend=np.nan) != 0
    alone = begins | np.roll(begins, -1) | _matters(columns, counts)
    firsts = np.flatnonzero(alone | np.roll(alone, 1) | (np.diff(numbers // length, prepend=np.nan) != 0))
    # The choice goes by the step's number, so that it is the same on all ranks and does not fall in step with a cycle.
    chance = np.modf(np.abs(np.sin(numbers[firsts] + length)) * 1e4)[0]
    chosen = firsts + (chance * np.diff(firsts, append=len(numbers))).astype(int)
    kept = {key: values[firsts if key in (STEP, START) else chosen] for key, values in columns.items()}
    kept |= {key: np.fmin.reduceat(columns[key], firsts) for key in _MEMORY if key in columns}
    return kept | {TOTAL + key: np.add.reduceat(values, firsts) for key, values in totals.items()}


def _matters(columns: Columns, counts: Array) -> Array:
    """Return which rows are of a step that failed, was profiled, is among the slowest, or went wrong first."""
    matters: Array = np.isin(columns[SET_APART], (history.FAILED, history.PROFILED))
    matters[np.argsort(columns[SECONDS] * (counts == 1))[-_SLOWEST:]] = True
    matters[np.flatnonzero(columns.get(NOT_FINITE, np.zeros(0)) > 0)[:_FIRST_NOT_FINITE]] = True
    return matters
