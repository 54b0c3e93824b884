"""Works out what a step needs at any size of batch, and from that, which batch or which other change would fit.

The need errs on the high side, so that what is advised does fit.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from otel_train.memory.footprint import Footprint
from otel_train.memory.optimizers import Update
from otel_train.record.memory import Advice, Batch, Change, Remedy

_MARGIN = 0.03  # Of the device is left for fragmentation, or as much as there was at the error.
_WORTH_NAMING = 0.1  # Of the device, for a change that is not enough by itself.
_MUCH_OUTSIDE = 0.2  # Of the device. Less than that may be this process's own context and libraries.
_SHORTEST_CUT, _CUT_STEP = 32, 16  # Tokens.
_OF_INPUTS = 1 / 8  # The share of a layer's activations that checkpointing still keeps.
_FEWEST_BLOCKS = 3
_SPARE_CACHE = 0.75  # The share of its KV cache that an engine is taken to be able to do without.


@dataclass(frozen=True)
class Forecast:
    """The bytes of a step, at the batch that failed."""

    weights: float
    gradients: float  # Once all exist.
    state: float  # Likewise.
    other: float
    engine: float = 0  # What a vLLM engine holds.
    engine_cache: float = 0  # The part of that which is its KV cache.
    awake: float = 0  # What is needed while an engine that sleeps through the step is awake.
    footprint: Footprint | None = None  # It is None where the pass is known to fit.
    reserve: float = 0  # What a pass needs whatever its batch, such as autocast's copies of the weights.
    overlaps: bool = True  # Whether the gradients exist while all the activations do.
    update: Update | None = None  # It is None where the update is known to fit.
    leftover: float = 0  # What is still there of the batch during the update.
    blocks: int = 0  # The layers that checkpointing could recompute one at a time.

    @property
    def resident(self) -> float:
        return self.weights + self.state + self.other + self.engine

    def need(self, rows: float = 1, length: float = 1) -> float:
        """Return the most that a step takes, with this many times the rows and the length."""
        in_pass = in_update = 0.0
        if self.footprint is not None:
            scaled = self.footprint.scaled(rows, length)
            held = scaled.saved + self.gradients if self.overlaps else max(scaled.saved, self.gradients)
            in_pass = self.reserve + held + scaled.transient
        if self.update is not None:
            in_update = self.gradients + self.update.temporaries + self.leftover * rows * length
        return max(self.resident + max(in_pass, in_update), self.awake)

    def changed(self) -> Iterator[tuple[Change, "Forecast"]]:
        """Yield the forecast after each change that applies."""
        footprint, update = self.footprint, self.update
        if self.engine:
            yield "vllm_sleep", replace(self, engine=0, awake=self.resident)
        if footprint is not None and footprint.logits:
            chunks = replace(footprint.without_logits(), recomputed=footprint.recomputed + footprint.largest_logits)
            yield "fused_loss", replace(self, footprint=chunks)
        if footprint is not None and self.blocks >= _FEWEST_BLOCKS and not footprint.recomputed:
            layers = footprint.linear + footprint.quadratic
            kept = replace(footprint, linear=_OF_INPUTS * layers, quadratic=0, recomputed=layers / self.blocks)
            yield "checkpointing", replace(self, footprint=kept)
        if update is not None and update.may_fuse:
            yield "fused_optimizer", replace(self, update=update._replace(temporaries=0))
        if self.state:
            frugal = update and update._replace(temporaries=min(update.temporaries, 3 * update.largest_weight))
            yield "smaller_optimizer", replace(self, state=0, update=frugal)


def advise(
    forecast: Forecast,
    batch: Batch | None,
    *,
    usable: int,
    fragmented: int,
    outside: int,
    least: float,
    why: str | None,
) -> Advice:
    """Return what would fit in the `usable` bytes.

    `least` is what the step needs for certain, whatever its batch. `why` says why its pass cannot be foreseen, if so.
    """
    room = usable - max(fragmented, _MARGIN * usable)
    advice = Advice(remedies=_remedies(forecast, usable, room, outside, is_whole=why is None))
    if least > usable:
        advice.least = round(least)
    elif why is not None or batch is None:
        advice.why_unknown = why or "we did not see the size of the batch"
    else:
        rows, length = batch.rows, batch.row_size
        advice.needed, advice.needed_by_one = round(forecast.need()), round(forecast.need(1 / rows))
        advice.batch = _largest(rows, lambda fewer: forecast.need(fewer / rows) <= room) or None
        accumulated = _largest(rows, lambda fewer: replace(forecast, overlaps=True).need(fewer / rows) <= room)
        advice.batch_with_accumulation = accumulated if accumulated < (advice.batch or 0) else None
        cut = _largest(length, lambda shorter: forecast.need(1, shorter / length) <= room) if batch.is_tokens else 0
        advice.length = cut - cut % _CUT_STEP if cut >= max(_SHORTEST_CUT, length / 4 * (rows > 1)) else None
    return advice


def _largest(failed: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number below the one that failed which fits, or 0."""
    return bisect_left(range(1, failed), True, key=lambda number: not fits(number))


def _remedies(forecast: Forecast, usable: int, room: float, outside: int, *, is_whole: bool) -> tuple[Remedy, ...]:
    """Return the changes that are worth naming, largest first. None is enough unless the forecast `is_whole`."""
    need = forecast.need()
    found = [
        Remedy(change, round(need - after.need()), is_whole and after.need() <= room)
        for change, after in forecast.changed()
        if after.need() < need
    ]
    if forecast.engine_cache:
        spare = _SPARE_CACHE * forecast.engine_cache
        is_enough = is_whole and 0 < need - room <= spare
        found.append(Remedy("vllm_share", math.ceil(need - room if is_enough else spare), is_enough))
    if (fragmented := (1 - _MARGIN) * usable - room) > 0:
        found.append(Remedy("expandable_segments", round(fragmented), is_whole and need <= room + fragmented))
    if outside >= _MUCH_OUTSIDE * (usable + outside):
        found.append(Remedy("other_processes", outside, is_whole and need <= room + 0.8 * outside))
    if forecast.weights + forecast.gradients >= usable / 2:
        found.append(Remedy("smaller_weights", round((forecast.weights + forecast.gradients) * 3 / 4)))
    worthwhile = (remedy for remedy in found if remedy.is_enough or remedy.saves >= _WORTH_NAMING * usable)
    return tuple(sorted(worthwhile, key=lambda remedy: -remedy.saves))
