"""Describes one call of a model by what bears on its memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from otel_train.counting.layers import all_layers, is_transformers_model
from otel_train.counting.models import Model
from otel_train.counting.structure import option_of
from otel_train.passive import fields, stored
from otel_train.record.memory import Batch


class Scores(NamedTuple):
    """The bytes of one layer's attention that grow with the square of the length."""

    saved: int
    with_gradient: int  # Those of one tensor that backward makes its like of. A mask has no gradient.


@dataclass(frozen=True)
class Workload:
    """A model and the size of its input. It keeps neither alive."""

    model: Model
    shape: tuple[int, ...]  # Of the first tensor that it is given. It is empty if there is none.
    is_tokens: bool
    dtype: str  # The format in which its matmuls run.
    has_mask: bool = False
    has_fused_head: bool = False
    generates: tuple[int, int] | None = None  # The sequences for each row, and the length that they may reach.

    @property
    def batch(self) -> Batch | None:
        if len(self.shape) < 2 or not all(self.shape) or not (self.model.is_pretrained or self.model.is_batch_first):
            return None
        row_size = self.shape[1] if self.is_tokens else torch.Size(self.shape[1:]).numel()
        return Batch(self.shape[0], row_size, self.is_tokens)

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1] if self.is_tokens else 0

    @property
    def value_bytes(self) -> int:
        return 2 if "16" in self.dtype else 8 if "64" in self.dtype else 4

    @property
    def config(self) -> Any:
        """Return the config of the Transformers model inside, or None."""
        return stored(next(filter(is_transformers_model, all_layers(self.model.module())), None), "config")

    def option(self, name: str) -> int:
        """Return a number from that config, or 0."""
        config = fields(self.config).get("text_config") or self.config
        return value if type(value := option_of(config, name)) is int else 0

    def scores(self) -> Scores | None:
        """Return what one layer's attention keeps for each pair of tokens, or None if that is unknown."""
        if not self.is_tokens or not (heads := self.option("num_attention_heads")):
            return None
        options, pairs = fields(self.config), self.tokens * self.shape[1]
        if (kernel := options.get("_attn_implementation_internal")) != "eager":
            return Scores(self.value_bytes * pairs if kernel == "sdpa" and self.has_mask else 0, 0)
        drops = any(value for name, value in options.items() if "att" in name and "drop" in name)
        # The softmax is in 32 bits. Its result may be cast, and dropout keeps a mask and another result.
        return Scores((4 + self.value_bytes % 4 + 2 * self.value_bytes * drops) * heads * pairs, 4 * heads * pairs)
