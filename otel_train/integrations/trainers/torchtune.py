"""Hooks for torchtune. Its recipes are plain loops, which give the model neither a mask of the padding nor labels."""

import torch

from otel_train.integrations.hooks import Around, Call, detail
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch import training
from otel_train.passive import entries, is_a
from otel_train.tracing.recorder import Recorder


@detail
def batch_to_device(recorder: Recorder, call: Call) -> Around:
    """Keep what the batch says of its tokens, for the call of the model that follows."""
    yield
    batch = entries(call.get(0, "batch"))
    if is_a(labels := batch.get("labels"), torch.Tensor) and "tokens" in batch:
        about = {"labels": labels, "position_ids": batch.get("input_pos"), "pads_after_labels": True}
        training.current.about_next_batch = about


HOOKS = [Hook("torchtune.utils", "batch_to_device", batch_to_device)]
