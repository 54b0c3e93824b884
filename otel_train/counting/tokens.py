"""Finds the real sequences in padded, packed and padding-free batches. It works on copies on the host."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_train.counting.flops import Lengths

Array = NDArray[Any]

IGNORED_LABEL = -100


def lengths(rows: int, columns: int, mask: Array | None, positions: Array | None) -> Lengths:
    """Return the length of each real sequence in a batch.

    Padding is read from the mask and never from token ids, since the pad may equal the end token.
    """
    if positions is None:
        return [columns] * rows if mask is None else [int(np.count_nonzero(row)) for row in mask[:, -columns:]]
    positions = np.broadcast_to(positions, (rows, columns))
    real = np.ones((rows, columns), bool) if mask is None else mask[:, -columns:] != 0
    starts = real.copy()
    starts[:, 1:] &= (np.diff(positions) != 1) | ~real[:, :-1]
    return list(map(int, np.bincount(np.cumsum(starts[real]))[1:]))


def packed_mask(ids: Array, positions: Array, labels: Array | None, pad: int | None) -> Array:
    """Return the attention mask that a packed batch lacks.

    A row is filled up with unlabelled pad tokens, which pose as one more sequence or as many of length 1. A real
    sequence's end token may equal the pad, but it comes before the filling's position 0.
    """
    first = np.broadcast_to(positions == 0, ids.shape)
    filling = first | (ids == pad)
    if labels is not None and labels.shape == ids.shape:
        filling &= labels == IGNORED_LABEL
    tail = np.logical_and.accumulate(filling[:, ::-1], axis=1)[:, ::-1]
    real: Array = ~np.logical_or.accumulate(tail & first, axis=1) | (ids.shape[1] == 1)
    return real


def labelled(labels: Array, *, shift: bool) -> int:
    return int(np.count_nonzero((labels[:, 1:] if shift else labels) != IGNORED_LABEL))


def completion_lengths(tokens: Array, end_tokens: Collection[int], pad: int | None) -> tuple[Lengths, int]:
    """Return each row's length through its first end token, and how many rows were cut off at the limit instead.

    Give `pad` only where a stop string can end a row with no end token. Otherwise a pad there was sampled.
    """
    width, found, truncated = tokens.shape[1], [], 0
    for row in tokens.tolist():
        length = min((row.index(end) + 1 for end in end_tokens if end in row), default=None)
        if length is None:
            length = width
            while length and row[length - 1] == pad:
                length -= 1
            truncated += length == width
        found.append(length)
    return found, truncated


def up_to_last_label(labels: Array) -> Array:
    """Return the mask of a batch that is padded on the right, in which each sample ends with a label."""
    return np.logical_or.accumulate((labels != IGNORED_LABEL)[:, ::-1], axis=1)[:, ::-1]
