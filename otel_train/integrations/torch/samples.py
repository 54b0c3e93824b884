"""Counts the samples of a step whose models take no tokens. They are its batches of data, or else they are unknown."""

from collections import Counter
from collections.abc import Sequence

from otel_train.integrations.torch.batches import MicroBatch

_MANY_CALLS = 4


def samples_in(batches: Sequence[MicroBatch], fetches: int) -> int | None:
    """Return the samples in the micro-batches before a step's first update, given the step's `fetches` of data.

    Gradient accumulation runs the same models on each micro-batch. One that runs others, as when a GAN's critic is
    given fakes, has no new data.
    """
    if any(call.measured is not None and call.learns for batch in batches for call in batch.calls):
        return None
    passes = [batch for batch in batches if any(call.rows != 0 for call in batch.calls)]
    alike = [batch for batch in passes if _models_in(batch) == _models_in(passes[0])]
    sizes = list(map(_rows_in, alike))
    if None in sizes or 0 < fetches < len(alike):  # It has split its batch, or has run it twice.
        return None
    return sum(filter(None, sizes))


def _models_in(batch: MicroBatch) -> set[int]:
    return {id(call.model) for call in batch.calls}


def _rows_in(batch: MicroBatch) -> int | None:
    """Return the rows of the first model's largest call. Many alike may be samples, or the positions of a sequence."""
    calls = [call for call in batch.calls if call.rows != 0]
    rows = Counter(call.rows for call in calls if call.model is calls[0].model)
    most = max(filter(None, rows), default=None)
    return most if most and rows[most] < _MANY_CALLS else None
