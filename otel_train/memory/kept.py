"""Finds which of the tensors that the program keeps have piled up since an earlier census."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import numpy as np

from otel_train.memory import heap
from otel_train.memory.census import Block, Census
from otel_train.memory.holders import holder_of
from otel_train.record.memory import Kind, Tensors

_MOSTLY = 0.6  # From this share of a group's growth on, one shape stands for the group.


class Likeness(NamedTuple):
    """What the tensors of one group have in common."""

    kind: Kind
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, block: Block) -> "Likeness":
        return cls(block.kind, block.dtype, block.shape)


class Baseline:
    """The sizes of what the program kept at one census. It holds no object of the program's."""

    def __init__(self, blocks: dict[int, Block] | None = None) -> None:
        kept = {key: block for key, block in (blocks or {}).items() if block.is_kept}
        self.keys = frozenset(kept)
        self.sizes = Counter[Likeness]()
        for block in kept.values():
            self.sizes[Likeness.of(block)] += block.size


class Leftovers:
    """Follows what a run of calls without gradients leaves allocated. A loop may well hold its latest result."""

    def __init__(self) -> None:
        self.piled_up = 0  # The bytes beyond that.
        self._start: int | None = None
        self._first_result: float | None = None  # For each element of its batch.
        self._latest_size = 0

    def call_begins(self, allocated: int, size: int) -> None:
        if self._start is None:
            self._start = allocated
        elif self._first_result is None:
            self._first_result = max(allocated - self._start, 0) / max(self._latest_size, 1)
        else:
            self.piled_up = max(round(allocated - self._start - 2 * self._first_result * self._latest_size), 0)
        self._latest_size = size


def piles(blocks: dict[int, Block], before: Baseline, frames: Iterable[FrameType], least: float) -> list[Tensors]:
    """Return the groups that have grown by `least` bytes, largest first. Variables are looked for in `frames`."""
    growth = Baseline(blocks).sizes
    growth.subtract(before.sizes)
    families: defaultdict[object, Counter[Likeness]] = defaultdict(Counter)
    for likeness, size in growth.items():
        families[likeness.kind, likeness.dtype, len(likeness.shape)][likeness] = size
    found, frames = [], list(frames)
    for family in sorted(families.values(), key=Counter.total, reverse=True)[:3]:
        if family.total() >= max(least, 1):
            leader, most = family.most_common(1)[0]
            grown = [leader] if most >= _MOSTLY * family.total() else list(+family)
            found.append(_described(blocks, grown, before, frames))
    return found


def _described(census: dict[int, Block], grown: list[Likeness], before: Baseline, frames: list[FrameType]) -> Tensors:
    """Describe all the kept blocks that have the dimensions which the `grown` ones have in common."""
    lengths = zip(*(likeness.shape for likeness in grown), strict=True)
    shape = tuple(dimension[0] if len(set(dimension)) == 1 else None for dimension in lengths)

    def is_alike(block: Block) -> bool:
        is_of_family = (block.kind, block.dtype, len(block.shape)) == (grown[0].kind, grown[0].dtype, len(shape))
        return is_of_family and all(wanted in (None, length) for wanted, length in zip(shape, block.shape, strict=True))

    members = {key: block for key, block in census.items() if block.is_kept and is_alike(block)}
    blocks = list(members.values())
    new = [block for key, block in members.items() if key not in before.keys] or blocks
    # One tensor may have them all in its graph. Otherwise two stand for the rest.
    commonest, count = Counter(id(block.owner) for block in new).most_common(1)[0]
    if 2 * count >= len(new) > 2:
        new = [block for block in new if id(block.owner) == commonest]
    holder = holder_of(new[(len(new) - 1) // 3].owner, new[(len(new) - 1) * 2 // 3].owner, frames)
    return Tensors(blocks[0].kind, blocks[0].dtype, shape, len(blocks), sum(block.size for block in blocks), holder)


def with_arrays(census: Census) -> dict[int, Block]:
    """Return the host's blocks, with one for each NumPy array in a container. The collector does not know those."""
    blocks = dict(census.blocks)
    items = gc.get_referents(*heap.instances(kind for kind in heap.CONTAINERS if kind is not tuple))
    items += gc.get_referents(*(item for item in heap.of_types(items, {id(tuple), id(dict)})))
    by_tensor = {id(block.owner): block for block in blocks.values()}
    for array in heap.of_types(items, {id(np.ndarray)}):
        whole = array.base if type(array.base) is np.ndarray else array
        if id(whole.base) in by_tensor:
            by_tensor[id(whole.base)].owner = array
        elif whole.base is None:
            dtype = f"numpy.{whole.dtype.name}"
            blocks[id(whole)] = Block(None, whole.nbytes, "other", dtype, whole.shape, array, is_kept=True)
    return blocks
