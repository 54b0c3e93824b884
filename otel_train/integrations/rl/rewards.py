"""What the hooks for each trainer's reward functions have in common: their names, their weights and their scores."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from otel_train import names
from otel_train.counting import measures
from otel_train.devices.readback import Late
from otel_train.passive import contents, fields
from otel_train.record.spans import Attributes
from otel_train.tracing.span import Span


class RewardFunction(NamedTuple):
    """One of a trainer's reward functions, as it is recorded."""

    target: str
    weight: float | None

    def span(self) -> Span:
        return Span(names.REWARD, self.target, {names.REWARD_WEIGHT: self.weight})


def reward_functions(function_names: list[str], weights: Any) -> list[RewardFunction]:
    """Return the functions with distinct targets. Where the trainer has one name for two, the second is "name 2".

    With no `weights`, each function counts once.
    """
    given = [1.0] * len(function_names) if weights is None else contents(weights)
    known = {column: float(weight) for column, weight in enumerate(given) if type(weight) in (int, float)}
    seen: Counter[str] = Counter()
    found = []
    for column, name in enumerate(function_names):
        seen[name] += 1
        found.append(RewardFunction(name if seen[name] == 1 else f"{name} {seen[name]}", known.get(column)))
    return found


def of_trainer(trainer: Any) -> list[RewardFunction]:
    """Return the reward functions of a trainer that keeps their names and its options as TRL's do."""
    weights: Any = fields(trainer).get("reward_weights")
    if type(weights) is torch.Tensor and weights.is_cpu:
        return reward_functions(trainer.reward_func_names, [float(f"{weight:.6g}") for weight in weights.tolist()])
    return reward_functions(trainer.reward_func_names, fields(trainer.args).get("reward_weights"))  # With no stall.


def measure_columns(spans: Mapping[int, Span], scores: Any) -> None:
    """Give each span the figures of its column of `scores`, which has a row for each completion and NaN for None."""
    recorded = {column: span for column, span in spans.items() if span.trace is not None}
    trace = next((span.trace for span in recorded.values()), None)
    if trace is not None and torch.is_tensor(scores):
        late = trace.read(scores)
        for column, span in recorded.items():
            span.measure(partial(_column, late, column))


def _column(scores: Late, column: int) -> Attributes:
    return measures.rewards(scores.get()[:, column].tolist())
