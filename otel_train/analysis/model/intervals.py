"""Sets of time, each held as sorted intervals that do not touch."""

import numpy as np

from otel_train.analysis.model.step_history import Array


class Intervals:
    """The time that any of some intervals covers."""

    def __init__(self, starts: Array, ends: Array) -> None:
        """Merge intervals that may come in any order, overlap or be empty."""
        order = np.argsort(starts[ends > starts], kind="stable")
        starts, reach = starts[ends > starts][order], np.maximum.accumulate(ends[ends > starts][order])
        has_gap = starts[1:] > reach[:-1]
        self.starts: Array = starts[np.append(True, has_gap)[: len(starts)]]
        self.ends: Array = reach[np.append(has_gap, True)[: len(starts)]]

    @classmethod
    def between(cls, start: float, end: float) -> "Intervals":
        return cls(np.array([start]), np.array([end]))

    @property
    def lengths(self) -> Array:
        lengths: Array = self.ends - self.starts
        return lengths

    @property
    def total(self) -> float:
        return float(self.lengths.sum())

    def where(self, chosen: Array) -> "Intervals":
        return Intervals(self.starts[chosen], self.ends[chosen])

    def __invert__(self) -> "Intervals":
        return Intervals(np.append(-np.inf, self.ends), np.append(self.starts, np.inf))

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def __and__(self, other: "Intervals") -> "Intervals":
        return self - ~other

    def within_each(self, starts: Array, ends: Array) -> Array:
        """Return how much of this time lies in each of the given intervals."""
        if not len(self.starts):
            return np.zeros(len(starts))
        edges, covered = np.column_stack((self.starts, self.ends)).ravel(), self.lengths.cumsum()
        so_far = np.column_stack((covered - self.lengths, covered)).ravel()
        found: Array = np.interp(ends, edges, so_far) - np.interp(starts, edges, so_far)
        return found
