"""Reads the settings that bear on speed and belong to a model, whichever trainer it is given to."""

import re
from collections.abc import Iterable
from typing import Any

from otel_train import names
from otel_train.counting.layers import is_adapter
from otel_train.passive import contents, fields
from otel_train.record.spans import Attributes

# Any other name is the user's own text, which is not recorded.
_ATTENTION = re.compile(r"(paged\|)?(eager|sdpa|flex_attention|flash_attention_\d|kernels-community/[\w.-]{1,60})")


def settings_of(config: Any, layers: Iterable[Any]) -> Attributes:
    """Return the model's attention implementation and its largest LoRA rank, as far as it has them."""
    settings: Attributes = {}
    if type(attention := fields(config).get("_attn_implementation_internal")) is str:
        settings[names.ATTENTION] = attention if _ATTENTION.fullmatch(attention) else "other"
    ranks = [rank for layer in filter(is_adapter, layers) for rank in contents(fields(layer).get("r"))]
    if largest := max((rank for rank in ranks if type(rank) is int), default=0):
        settings[names.LORA_RANK] = largest
    return settings
