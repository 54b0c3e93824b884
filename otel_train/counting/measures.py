"""Turns a call to a model into span attributes.

The training thread only takes hold of the inputs. What it gets back is a `Measure`, which does the
counting when the export thread calls it.
"""

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from operator import is_not
from typing import Any

import numpy as np

from otel_train import names
from otel_train.counting import flops, tokens
from otel_train.counting.flops import Cost, Lengths, Load, Unit
from otel_train.counting.layers import plain
from otel_train.counting.models import Model, ModelState
from otel_train.devices.readback import Late
from otel_train.passive import entries, is_a, library_attribute
from otel_train.record.spans import Attributes

Measure = Callable[[], Attributes]
Read = Callable[[Any], Late]

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features")
_NAMES_OF_IDS = ("tokens", "token_ids", "input_tokens", "ids", "idx", "src", "text", "seq", "x", "input", "inputs")
_IS_GIVEN = partial(is_not, None)


def _is_tensor(value: Any) -> bool:
    return is_a(value, sys.modules["torch"].Tensor)


def _is_matrix(value: Any) -> bool:
    tensor = value if type(value) is sys.modules["torch"].Tensor else plain(value) if _is_tensor(value) else None
    return tensor is not None and tensor.ndim == 2 and not tensor.is_nested


def unknown(model_name: str, reason: str) -> str:
    return f"`{model_name}` could not be counted: {reason}"


@lru_cache(maxsize=256)
def uncounted(model_name: str, dtype: str, reason: str | None) -> tuple[Measure]:
    """Return the measures of a call that has no count by structure. If it needs none, there is no `reason`.

    All such calls share one tuple, since a step may have thousands and the garbage collector would count each.
    """
    said = {names.DTYPE: dtype} | ({names.FLOPS_UNKNOWN: unknown(model_name, reason)} if reason else {})
    return (said.copy,)


def _flops(cost: Cost | str, load: Load, share: int, *, backward: bool = False) -> Attributes:
    if isinstance(cost, str):
        return {names.FLOPS_UNKNOWN: cost}
    return {names.FLOPS: load.total(cost.backward if backward else cost.forward) / share}


def cost_for(model: Model, inputs: Mapping[str, Any], *, trained: bytes = b"") -> Cost | str:
    if any(map(_IS_GIVEN, map(inputs.get, _MEDIA))):
        return "the batch has images or sound"
    if "tree_kv_index" in inputs:
        return "the batch is packed as a tree"
    cache = inputs.get("past_key_values")
    if cache is not None and library_attribute(cache, "get_seq_length", lambda: 1)():
        return "the call continues from a KV cache"
    return model.cost(trained=trained)


class Pass:
    """One forward pass over a batch of tokens, and the backward pass that may follow."""

    _TENSORS = (
        *("attention_mask", "position_ids", "labels", "shift_labels", "cu_seq_lens_q"),
        "decoder_attention_mask",
    )

    def __init__(
        self, model: Model, state: ModelState, shape: Sequence[int], inputs: Mapping[str, Any], read: Read
    ) -> None:
        self._rows, self._columns = shape[:2]
        self.model = model
        self.learns = sys.modules["torch"].is_grad_enabled() and 1 in state.trained
        self._late = {
            key: read(value)
            for key in self._TENSORS
            if (value := inputs.get(key)) is not None
            and (_is_matrix(value) or (key == "cu_seq_lens_q" and _is_tensor(value)))
        }
        if "position_ids" in self._late and "attention_mask" not in self._late and "input_ids" in inputs:
            self._late["input_ids"] = read(inputs["input_ids"])
        self._pads_after_labels = "pads_after_labels" in inputs
        self.cost = cost_for(model, inputs, trained=state.trained)
        self.doubt = model.doubt  # While there is one, the cost is withheld.
        self.has_fused_head = inputs.get("fused_lm_head") is True
        kept: Any = inputs.get("logits_to_keep")
        self._keeps_last = kept is None or not _is_tensor(kept)
        self._kept = kept if type(kept) is int else 0 if self._keeps_last else kept.numel()
        target = inputs.get("decoder_input_ids", inputs.get("labels"))
        self._target_columns = target.shape[1] if target is not None and _is_matrix(target) else 0
        if model.has_source and not self._target_columns:
            self.cost = "the decoder's input was not seen"
        self.batch_ranks = model.tensor_ranks
        self._common = {names.DTYPE: state.dtype, names.PARAMETERS: model.parameters}

    @classmethod
    def of(
        cls, model: Model, state: ModelState, args: Sequence[Any], kwargs: Mapping[str, Any], read: Read
    ) -> "Pass | None":
        """Return the pass that a call with these arguments makes, or None unless its input is a batch of tokens."""
        inputs = entries(args[0]) if args else {}
        inputs.update(kwargs)
        candidates = [inputs.pop("input_ids", None), *args[:1]]
        if candidates[0] is None and not model.is_pretrained and not _is_matrix(inputs.get("mask")):
            candidates += map(inputs.get, _NAMES_OF_IDS)  # Libraries differ on whether a `mask` marks the padding.
        for ids in candidates:
            if ids is not None and _is_matrix(ids) and not plain(ids).is_floating_point():
                inputs["input_ids"] = ids
                break
        else:
            if not _is_tensor(ids := inputs.get("inputs_embeds")):
                return None
        if len(args) > 1 and model.is_pretrained and _is_matrix(args[1]) and args[1].shape == ids.shape:
            inputs.setdefault("attention_mask", args[1])
        if "tree_kv_index" in inputs:
            inputs.pop("position_ids", None)  # Its branches are no sequences, and it has no padding.
        mask = inputs.get("attention_mask")
        if mask is not None and not _is_matrix(mask) and inputs.get("position_ids") is None:
            return None  # A mask in any other form hides which tokens are real.
        return cls(model, state, plain(ids).shape, inputs, read)

    def _get(self, key: str) -> tokens.Array | None:
        return self._late[key].get() if key in self._late else None

    @cached_property
    def _labelled(self) -> int | None:
        if (shifted := self._get("shift_labels")) is not None:
            return tokens.labelled(shifted, shift=False)
        labels = self._get("labels")
        if labels is None or labels.shape[1] != self._target_columns or labels.dtype.kind != "i":
            return None
        return tokens.labelled(labels, shift=self.model.is_causal)

    @cached_property
    def _load(self) -> Load:
        mask, positions = self._get("attention_mask"), self._get("position_ids")
        bounds, ids = self._get("cu_seq_lens_q"), self._get("input_ids")
        if ids is not None and positions is not None:
            mask = tokens.packed_mask(ids, positions, self._get("labels"), self.model.pad)
        elif self._pads_after_labels and mask is None and (labels := self._get("labels")) is not None:
            mask = tokens.up_to_last_label(labels)
        lengths: Lengths
        if bounds is not None and positions is None:
            lengths = np.diff(bounds.ravel()).tolist()
        else:
            lengths = tokens.lengths(self._rows, self._columns, mask, positions)
        if self.model.has_source:
            real, labels = self._get("decoder_attention_mask"), self._get("labels")
            if real is None and labels is not None:
                real = labels != tokens.IGNORED_LABEL
            return Load(tokens.lengths(self._rows, self._target_columns, real, None), source=lengths)
        if self.has_fused_head:
            return Load(lengths, self._labelled)
        if not self._kept:
            return Load(lengths)
        if self._keeps_last and mask is not None:
            return Load(lengths, int(np.count_nonzero(mask[:, -min(self._kept, self._columns) :])))
        return Load(lengths, min(self._rows * self._kept, sum(lengths)))

    @property
    def has_flops(self) -> bool:
        return isinstance(self.cost, Cost) and self.doubt is None

    def _believed_cost(self) -> Cost | str:
        cost = self.cost if isinstance(self.cost, str) else self.doubt or self.cost
        return unknown(self.model.name, cost) if isinstance(cost, str) else cost

    def as_executed(self, *, backward: bool) -> int:
        """Return the FLOPs that a count of operators should find, in which padding and masked attention are work."""
        assert isinstance(self.cost, Cost)
        lengths = [self._columns] * self._rows
        if self.model.has_source:
            load = Load([self._target_columns] * self._rows, source=lengths)
        else:
            load = Load(lengths, self._rows * min(self._kept or self._columns, self._columns))
        rates = self.cost.forward + self.cost.backward if backward else self.cost.forward
        return sum(rate * load.count(Unit(unit.per)) for unit, rate in rates.items())

    def forward(self) -> Attributes:
        load = self._load
        real, slots = sum(load.lengths), self._rows * self._columns
        if load.source is not None:
            real, slots = real + sum(load.source), slots + self._rows * self._target_columns
        counted = {
            names.REAL_TOKENS: real,
            names.PADDING_TOKENS: slots - real,
            names.SEQUENCES: sum(map(bool, load.lengths)),
            **_flops(self._believed_cost(), load, self.batch_ranks),
            **self._common,
        }
        if self._labelled is not None:
            counted[names.LOSS_TOKENS] = self._labelled
        if self.batch_ranks > 1:
            counted[names.BATCH_RANKS] = self.batch_ranks
        return counted

    def backward(self) -> Attributes:
        counted = _flops(self._believed_cost(), self._load, self.batch_ranks, backward=True)
        return {**counted, names.DTYPE: self._common[names.DTYPE]}


def generation(
    cost: Cost | str,
    prompts: Lengths,
    completions: Lengths,
    *,
    truncated: int,
    cache_bytes: int | None,
    has_source: bool = False,
    share: int = 1,
) -> Attributes:
    """Return the attributes of a batch of completions: their tokens, lengths, FLOPs and bytes read.

    `cache_bytes` is the size of one cached value, or None where bandwidth cannot be known. `share` is the number of
    devices that split the work.
    """
    if not completions:
        return {}
    if has_source:
        load = flops.generation([1] * len(prompts), completions, prompts)
    else:
        load = flops.generation(prompts, completions)
    longest = max(completions)
    counted = {
        names.INPUT_TOKENS: sum(prompts),
        names.OUTPUT_TOKENS: sum(completions),
        names.SEQUENCES: len(completions),
        names.SHORTEST: min(completions),
        names.MEDIAN_LENGTH: float(statistics.median(completions)),
        names.LONGEST: longest,
        names.TRUNCATED: truncated / len(completions),
        **_flops(cost, load, share),
    }
    if cache_bytes and isinstance(cost, Cost) and (read := flops.decoding_bytes(cost, load, longest, cache_bytes)):
        counted[names.BYTES] = read / share
    return counted


def of_token_lists(
    cost: Cost | str,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    extra: Attributes,
    *,
    truncated: int,
    cache_bytes: int | None = None,
    share: int = 1,
) -> Measure:
    """Return a measure of generation, for an engine that gives each prompt and completion as a list of tokens."""
    prompts, completions = [len(prompt) for prompt, _ in pairs], [len(completion) for _, completion in pairs]
    return lambda: (
        extra | generation(cost, prompts, completions, truncated=truncated, cache_bytes=cache_bytes, share=share)
    )


def rewards(scores: Sequence[Any], *, nan_is_none: bool = True) -> Attributes:
    """Return the attributes of one reward function's scores.

    TRL turns None into NaN, so by default they count alike.
    """
    given = [float(score) for score in scores if score is not None and not (nan_is_none and math.isnan(score))]
    counted: Attributes = {names.REWARD_COUNT: len(scores), names.REWARD_NONE: len(scores) - len(given)}
    if not given:
        return counted
    mean = given[0] if len(set(given)) == 1 else sum(given) / len(given)
    variance = sum((score - mean) * (score - mean) for score in given) / len(given)
    return counted | {names.REWARD_MEAN: mean, names.REWARD_STD: math.sqrt(variance)}
