"""Model FLOPs as arithmetic: what a model costs for each unit of work, times the units in a call.

A multiply-add is 2 FLOPs. Attention is not halved for causality, and is capped at a sliding window.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Lengths = NDArray[np.int64]


class Per(Enum):
    TOKEN = auto()
    HEAD_POSITION = auto()
    SEQUENCE = auto()
    PAIR = auto()  # A query and a key that it is multiplied with.
    SOURCE_TOKEN = auto()  # These three occur only in encoder-decoders.
    SOURCE_PAIR = auto()
    CROSS_PAIR = auto()


class Unit(NamedTuple):
    per: Per
    window: int | None = None


@dataclass
class Cost:
    forward: Counter[Unit] = field(default_factory=Counter)
    backward: Counter[Unit] = field(default_factory=Counter)
    # What decoding reads: the weights once a step, and this many cached values for each pair.
    weight_bytes: int | None = 0
    cached: Counter[Unit] = field(default_factory=Counter)


@dataclass
class Load:
    """The real sequences of one call. `decoded` more tokens of each go through one at a time, with a cache."""

    lengths: Lengths
    head_positions: int | None = None
    source: Lengths | None = None
    decoded: Lengths | None = None

    def count(self, unit: Unit) -> float:
        tokens = self.lengths if self.decoded is None else self.lengths + self.decoded
        match unit.per:
            case Per.TOKEN:
                return float(tokens.sum())
            case Per.HEAD_POSITION:
                return float(tokens.sum() if self.head_positions is None else self.head_positions)
            case Per.SEQUENCE:
                return len(tokens)
            case Per.PAIR:
                return _pairs(self.lengths, unit.window) + self.decoded_pairs(unit.window)
        assert self.source is not None
        match unit.per:
            case Per.SOURCE_TOKEN:
                return float(self.source.sum())
            case Per.SOURCE_PAIR:
                return _pairs(self.source, unit.window)
            case Per.CROSS_PAIR:
                return float(self.source @ tokens)

    def decoded_pairs(self, window: int | None) -> float:
        if self.decoded is None:
            return 0.0
        return _triangle(self.lengths + self.decoded, window) - _triangle(self.lengths, window)

    def total(self, rates: Mapping[Unit, int]) -> float:
        return sum(rate * self.count(unit) for unit, rate in rates.items())


def _pairs(lengths: Lengths, window: int | None) -> float:
    return float(lengths @ (lengths if window is None else np.minimum(lengths, window)))


def _triangle(lengths: Lengths, window: int | None) -> float:
    """The sum of min(i, window) for i from 1 to each length."""
    rising = lengths if window is None else np.minimum(lengths, window)
    return float((rising * (rising + 1) // 2 + (lengths - rising) * rising).sum())


def generation(prompts: Lengths, completions: Lengths, source: Lengths | None = None) -> Load:
    """The last token of a completion is sampled and never fed back."""
    return Load(prompts, int(completions.sum()), source, np.maximum(completions - 1, 0))


def decoding_bytes(cost: Cost, load: Load, passes: int, bytes_per_value: int) -> float | None:
    if cost.weight_bytes is None:
        return None
    cached = sum(width * load.decoded_pairs(unit.window) for unit, width in cost.cached.items())
    return float(cost.weight_bytes * passes + cached * bytes_per_value)
