"""Remembers the model that is being trained, by which a plain loop's evaluation is told from its training."""

from typing import Any

import torch

from otel_train.counting.layers import all_weights
from otel_train.counting.models import Model


class Learner:
    """The model that last ran with gradients, and the weights that the newest optimizer has."""

    def __init__(self, optimized: frozenset[int]) -> None:
        self.optimized = optimized  # By id.
        self.model: Model | None = None
        self.was_in_training_mode = True
        self.parameters = 0  # Of the last one that was given tokens.
        self.loaders_batch: int | None = None  # The batch size of the DataLoader that it learns from.
        self.has_fetched = False  # From a DataLoader, since it last ran.

    def will_train(self, module: Any) -> bool:
        return any(id(weight) in self.optimized for weight in all_weights(module))

    def ran(self, model: Model, *, is_training: bool) -> None:
        self.model, self.was_in_training_mode, self.has_fetched = model, is_training, False

    def is_evaluating(self, module: Any = None) -> bool:
        """Return True if a plain loop is evaluating: its model has left training mode, or runs without gradients."""
        trained = None
        if self.model is not None and (trained := self.model.module()) is not None:
            is_training = self.model.fields_of(trained).get("training", True)
            if self.was_in_training_mode and not is_training:
                return True
        if torch.is_grad_enabled():
            return False
        return module is None or module is trained or (trained is None and self.will_train(module))
