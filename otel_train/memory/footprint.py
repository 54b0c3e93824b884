"""The part of a pass's memory that grows with its batch."""

from collections import Counter
from dataclasses import dataclass, replace

from otel_train.counting.layers import all_weights, shape_of
from otel_train.memory.ahead import Ahead, cast_bytes
from otel_train.memory.census import Block, Census
from otel_train.memory.kept import Likeness
from otel_train.memory.workload import Workload

# Backward makes tensors as large as the largest that forward has saved. Cross-entropy is known to make two.
_COPIES_IN_BACKWARD, _OF_ANY_LOSS, _OF_CROSS_ENTROPY = 4, 3, 2
# A fused loss scores a tile of tokens and words at a time. These are TRL's sizes, the largest that we know of,
# and the copies that it makes without Triton.
_TILE_TOKENS, _TILE_WORDS, _TILE_COPIES = 4096, 32768, 9
_FEW = 4  # Up to so many kept tensors of a batch's shape are its inputs, or what the last step has left.


@dataclass(frozen=True)
class Footprint:
    """Bytes at the end of forward, with what is needed to bound the bytes that backward adds."""

    tokens: float = 0
    linear: float = 0  # Activations and inputs.
    quadratic: float = 0  # Activations that grow with the square of the length.
    logits: float = 0
    largest_linear: float = 0
    largest_quadratic: float = 0
    largest_logits: float = 0
    recomputed: float = 0  # The most that one checkpoint makes anew.
    loss_copies: int = _OF_ANY_LOSS
    tile_bytes: float = 0  # For each token, if the loss is fused.

    @classmethod
    def found(cls, census: Census, workload: Workload, hidden: int) -> "Footprint":
        """Return what the census shows. `hidden` is the bytes that the pass has allocated out of its sight."""
        sizes: dict[str, list[int]] = {"linear": [], "quadratic": [], "masks": [], "logits": []}
        for block in of_the_batch(census, workload):
            sizes[_growth_of(block, workload)].append(block.size)
        linear, quadratic, masks, logits = sizes.values()
        # A second derivative holds the gradients of many layers at once.
        is_second_order = any("BackwardBackward" in name for name in census.node_names)
        return cls(
            tokens=workload.tokens,
            linear=sum(linear) + hidden,
            quadratic=sum(quadratic) + sum(masks),
            logits=sum(logits),
            largest_linear=max([*linear, sum(linear) / _COPIES_IN_BACKWARD / 2 * is_second_order]),
            largest_quadratic=max(quadratic, default=0),
            largest_logits=max(logits, default=0),
            loss_copies=_OF_CROSS_ENTROPY if "NllLossBackward0" in census.node_names else _OF_ANY_LOSS,
            tile_bytes=tile_bytes_of(workload),
        )

    def finished(self, ahead: Ahead, words: int, requested: int) -> "Footprint":
        """Return the footprint of a forward pass that an error has cut short, had it gone on to its loss."""
        scores = 4 * self.tokens * words if (ahead.has_head or self.logits) and not self.tile_bytes else 0
        is_for_scores = bool(scores) and requested >= scores / 2
        is_for_tile = 0 < self.tile_bytes / _TILE_COPIES * min(self.tokens, _TILE_TOKENS) / 2 <= requested
        of_layers = 0 if is_for_scores or is_for_tile or requested < self.recomputed else requested
        return replace(
            self,
            linear=self.linear + max(ahead.activations, of_layers),
            largest_linear=max(self.largest_linear, ahead.largest, of_layers),
            logits=max(self.logits + requested * is_for_scores, 2 * scores),
            largest_logits=max(self.largest_logits, scores),
        )

    def scaled(self, rows: float, length: float = 1) -> "Footprint":
        """Return the footprint of a batch with this many times the rows, each this many times as long."""
        size, area = rows * length, rows * length**2
        return replace(
            self,
            tokens=self.tokens * size,
            linear=self.linear * size,
            quadratic=self.quadratic * area,
            logits=self.logits * size,
            largest_linear=self.largest_linear * size,
            largest_quadratic=self.largest_quadratic * area,
            largest_logits=self.largest_logits * size,
            recomputed=self.recomputed * size,
        )

    def without_logits(self) -> "Footprint":
        return replace(self, logits=0, largest_logits=0)

    @property
    def saved(self) -> float:
        return self.linear + self.quadratic + self.logits

    @property
    def transient(self) -> float:
        """Return the most that backward adds at one moment, apart from the weights' gradients."""
        of_loss = max(self.loss_copies * self.largest_logits, self.tile_bytes * min(self.tokens, _TILE_TOKENS))
        of_layers = max(_COPIES_IN_BACKWARD * self.largest_linear, _OF_CROSS_ENTROPY * self.largest_quadratic)
        return max(of_loss, self.recomputed + of_layers)


def tile_bytes_of(workload: Workload) -> int:
    """Return the bytes that a fused loss takes for each token of a tile, or 0 if the loss is not fused."""
    return _TILE_COPIES * 4 * _TILE_WORDS if workload.has_fused_head else 0


def _growth_of(block: Block, workload: Workload) -> str:
    if block.kind == "logits":
        return "logits"
    if not workload.is_tokens or len(block.shape) < 3 or block.shape[-2:] != workload.shape[1:2] * 2:
        return "linear"
    return "masks" if block.size <= 4 * workload.tokens * workload.shape[1] + 512 else "quadratic"


def of_the_batch(census: Census, workload: Workload) -> list[Block]:
    """Return the blocks that would be smaller if the batch were."""
    casts = Counter[tuple[int, ...]]()
    for weight in all_weights(workload.model.module()):
        casts[tuple(sorted(shape_of(weight)))] += bool(cast_bytes([weight], workload))
    kept = Counter(Likeness.of(block) for block in census.blocks.values() if block.is_kept)
    found = []
    for block in census.blocks.values():
        if block.is_kept:
            is_batch_first = len(block.shape) > 1 and block.shape[0] in (*workload.shape[:1], workload.tokens)
            found += [block] if is_batch_first and kept[Likeness.of(block)] <= _FEW else []
        elif block.dtype == workload.dtype and casts[shape := tuple(sorted(block.shape))] and block.kind != "weights":
            casts[shape] -= 1
        elif block.kind in ("activations", "logits", "kv_cache") and not block.is_engines:
            found.append(block)
    return found
