"""Pools each reward function's scores over the measured training."""

from collections import defaultdict
from typing import NamedTuple

from otel_train.analysis.model.run import RecordedRun
from otel_train.record.scores import Scores


class RewardHistory(NamedTuple):
    """All that one function has scored in training, warm-up included."""

    target: str | None
    scores: Scores
    steps: list[int]


def reward_histories(run: RecordedRun) -> list[RewardHistory]:
    found: defaultdict[str | None, list[tuple[int, Scores]]] = defaultdict(list)
    for step in run.measured.steps:
        for rank in step.everyone:
            for target, scores in (rank.scores or {}).items():
                found[target].append((step.number, scores))
    return [
        RewardHistory(target, Scores.pooled(scores for _, scores in rounds), sorted({step for step, _ in rounds}))
        for target, rounds in found.items()
    ]
