"""The scores that one reward function has given, as sums that can be added over calls, ranks and steps."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from otel_train import names
from otel_train.record.spans import SpanData


class Scores(NamedTuple):
    """A figure is None where some span lacks it, as an older record's do, or where it is not finite."""

    completions: int
    unscored: int
    mean: float | None
    std: float | None
    weight: float | None

    @classmethod
    def of(cls, span: SpanData) -> "Scores | None":
        if not (completions := int(span.number(names.REWARD_COUNT) or 0)) > 0:
            return None
        unscored = min(max(int(span.number(names.REWARD_NONE) or 0), 0), completions)
        return cls(completions, unscored, *map(span.number, (names.REWARD_MEAN, names.REWARD_STD, names.REWARD_WEIGHT)))

    @classmethod
    def pooled(cls, parts: Iterable["Scores"]) -> "Scores":
        """Return the figures of all these scores together, with the latest weight."""
        parts = list(parts)
        scored = [part for part in parts if part.scored]
        means = [(part.scored, part.mean) for part in scored if part.mean is not None]
        spreads = [part.scored * part.std * part.std for part in scored if part.std is not None]
        total, mean, std = sum(part.scored for part in scored), None, None
        if scored and len(means) == len(scored):
            first = means[0][1]  # Measured from this, equal scores have a spread of exactly 0.
            mean = first + sum(count * (value - first) for count, value in means) / total
            if len(spreads) == len(scored):
                between = sum(count * (value - mean) * (value - mean) for count, value in means)
                std = math.sqrt((sum(spreads) + between) / total)
        completions = sum(part.completions for part in parts)
        return cls(completions, completions - total, _finite(mean), _finite(std), parts[-1].weight)

    @property
    def scored(self) -> int:
        return self.completions - self.unscored

    @property
    def none_share(self) -> float:
        return self.unscored / self.completions


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
