"""Fits a step's stacks into the room that the record has for them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from otel_train.record import samples, stacks
from otel_train.record.breakdown import Part
from otel_train.record.judging import judge
from otel_train.record.samples import Fact, Observation

ORDINARY = (stacks.MODEL, stacks.SYNC, stacks.HIDDEN)

_WITHOUT_FRAMES = {stacks.SYNC: stacks.SYNC, stacks.READ: stacks.SYNC, stacks.HIDDEN: stacks.HIDDEN}
_MOST_NEEDED = 3
_LINE_BYTES = 10  # For the separators, the milliseconds and a `^n`.

Key = tuple[Part, Observation]

judged = functools.lru_cache(maxsize=2000)(judge)


class _Room:
    """Counts the bytes of lines. Frames that two lines start with are written once, and so are counted once."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._written: set[tuple[str, ...]] = set()

    def take(self, part: Part, seen: Observation, *, is_needed: bool, has_line: bool = False) -> bool:
        """Make room for a stack, and return whether there was any. One that is needed may overdraw it."""
        fields = samples.fields_of(seen)
        new = [fields[2:end] for end in range(3, len(fields) + 1) if fields[2:end] not in self._written]
        size = sum(len(frames[-1]) + 1 for frames in new)
        size += 0 if has_line else len(part.name) + sum(map(len, fields[:2])) + _LINE_BYTES
        if size > max(self._left, 0) and not is_needed:
            return False
        self._left -= size
        self._written.update(new)
        return True

    def depth_written(self, seen: Observation) -> int:
        """Return how many of the stack's outer frames have been given room already."""
        frames = samples.fields_of(seen)[2:]
        return sum(frames[:end] in self._written for end in range(1, len(frames) + 1))


def fold_within(totals: Mapping[Key, float], size: int, needed_seconds: float) -> str:
    """Return the stacks as text of about `size` bytes. Those for which there is no room are summed by part.

    The program's own stacks come first, then waits, and then the model's work. Each gets the frames that name it
    before any gets the library's frames under those. Up to three of `needed_seconds` are kept whatever the room, and
    the first of them in full.
    """
    kinds = {key: judged(key[1], key[0]).kind for key in totals}
    order = sorted(totals, key=lambda key: (kinds[key] in ORDINARY, kinds[key] == stacks.WAIT, -totals[key]))
    large = [key for key in order if kinds[key] not in (*ORDINARY, stacks.REST) and totals[key] >= needed_seconds]
    needed = sorted(large, key=lambda key: -totals[key])[:_MOST_NEEDED]
    room = _Room(size)
    kept = [key for key in order if room.take(key[0], _shallow(*key), is_needed=key in needed)]
    written = {key: key[1] for key in kept if room.take(*key, is_needed=key in needed[:1], has_line=True)}
    written |= {key: _shallow(*key, room.depth_written(key[1])) for key in kept if key not in written}
    for key in order:
        if key not in written and kinds[key] not in (stacks.WORKER, stacks.THREAD):
            written[key] = Observation(kind=_WITHOUT_FRAMES.get(kinds[key], stacks.REST))
    return samples.fold(_summed((key[0].name, seen, totals[key]) for key, seen in written.items()))


@functools.lru_cache(maxsize=2000)
def _shallow(part: Part, seen: Observation, least: int = 1) -> Observation:
    """Return the stack cut to the fewest outer frames, from `least` on, that are judged as the whole of it is."""
    whole = judged(seen, part)
    call = "" if whole.call != seen.call else seen.call
    cuts = (
        seen._replace(frames=seen.frames[:depth], call=call, facts=seen.facts | {Fact.CUT})
        for depth in range(max(least, len(whole.frames)), len(seen.frames))
    )
    return next((cut for cut in cuts if judge(cut, part) == whole), seen)


def _summed(lines: Iterable[tuple[str, Observation, float]]) -> list[tuple[str, Observation, float]]:
    sums: defaultdict[tuple[str, Observation], float] = defaultdict(float)
    for name, seen, seconds in lines:
        sums[name, seen] += seconds
    return [(name, seen, seconds) for (name, seen), seconds in sums.items()]
