"""Finds the stretches of a rank's step that no span covers, and the function that fills each.

A sample has no time of its own. So a function is named only where its share of all the gaps is so large that it must
fill most of this one, wherever the rest of it fell. A step whose gaps are too short for samples of its own goes by
those of its process's steps whose gaps are about as long.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_train.analysis.model.causes import Cause, leading_cause
from otel_train.analysis.model.run import RecordedRun
from otel_train.record import stacks
from otel_train.record.breakdown import TRACING, UNEXPLAINED
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.summary import RankStep

_LEAST_SHARE = 0.005  # Of the step.
_SAMPLED = 2 * stacks.SAMPLE_SECONDS  # From this length on, a step's own samples say what filled its gaps.
_LEAST_EVIDENCE = 5 * stacks.SAMPLE_SECONDS

_Likeness = tuple[Process, int, int]


class Gap(NamedTuple):
    """A stretch of a step that no span covers."""

    start: float  # Seconds from the start of the rank's step.
    seconds: float
    cause: Cause | None
    is_usual: bool  # Whether the cause is from other steps like it, because this one is too short to have samples.
    is_ours: bool  # Whether most of it is time for which tracing held the step up.


class _Filler(NamedTuple):
    """The function that fills most of some steps' gaps, and its share of them."""

    cause: Cause | None
    share: float


class Gaps:
    """The gaps in one run's steps."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._short: defaultdict[_Likeness, list[RankStep]] = defaultdict(list)
        for rank in (rank for step in run.steps if not step.warm_up for rank in step.ranks.values()):
            if _is_too_short_for_samples(rank):
                self._short[_likeness(rank)].append(rank)
        self._usual: dict[_Likeness, _Filler] = {}

    def of(self, rank: RankStep, spans: list[SpanData]) -> list[Gap]:
        """Return the gaps between a rank's spans. It has none if it served calls, or sent a summary for its spans."""
        if rank.remote_calls is not None or (not spans and set(rank.parts) != {UNEXPLAINED}):
            return []
        stretches = list(_between(spans, rank))
        whole = sum(seconds for _, seconds in stretches)
        is_usual = _is_too_short_for_samples(rank)
        filler = self._usual_filler(rank) if is_usual else self._filler([rank], 0.0)
        ours = min(rank.parts.get(TRACING, 0.0), max(whole - _uncovered(rank), 0.0))
        elsewhere = max(whole - filler.share * (whole - ours), 0.0 if is_usual else stacks.SAMPLE_SECONDS)
        return [
            Gap(
                start,
                seconds,
                filler.cause if seconds > 2 * elsewhere else None,
                is_usual,
                seconds > 2 * (whole - ours),
            )
            for start, seconds in stretches
            if seconds >= _LEAST_SHARE * rank.seconds
        ]

    def _usual_filler(self, rank: RankStep) -> _Filler:
        if (key := _likeness(rank)) not in self._usual:
            self._usual[key] = self._filler(self._short[key], _LEAST_EVIDENCE)
        return self._usual[key]

    def _filler(self, ranks: list[RankStep], least_evidence: float) -> _Filler:
        profile = self._run.stack_profile_of_ranks(ranks)
        cause = leading_cause(profile.split(UNEXPLAINED)) if ranks else None
        if cause is None or profile.evidence(cause.stacks) < least_evidence:
            return _Filler(None, 0.0)
        return _Filler(cause, min(cause.seconds * len(ranks) / (sum(map(_uncovered, ranks)) or 1e-9), 1.0))


def _uncovered(rank: RankStep) -> float:
    return rank.parts.get(UNEXPLAINED, 0.0)


def _is_too_short_for_samples(rank: RankStep) -> bool:
    return _uncovered(rank) < _SAMPLED and not rank.lacks_detail


def _likeness(rank: RankStep) -> _Likeness:
    """Return a key that a process's steps share if their gaps come to the same power of two of seconds."""
    return rank.process, rank.training, math.frexp(_uncovered(rank))[1]


def _between(spans: Iterable[SpanData], rank: RankStep) -> Iterator[tuple[float, float]]:
    """Yield the start and the length of each stretch of the step in which none of these spans is open."""
    edges = sorted(((span.start - rank.start) / 1e9, (span.end - rank.start) / 1e9) for span in spans)
    reached = 0.0
    for start, end in (*edges, (rank.seconds, rank.seconds)):
        if (seconds := min(start, rank.seconds) - reached) > 0:
            yield reached, seconds
        reached = max(reached, end)
