"""Draws up the account of an out-of-memory error, from a census and from what was seen before it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from otel_train import names
from otel_train.devices.allocator import Space
from otel_train.memory import kept
from otel_train.memory.census import Census
from otel_train.memory.kept import Baseline, Likeness
from otel_train.memory.needs import Needs, Situation
from otel_train.memory.passes import adding_up_to, hidden_in_forward
from otel_train.record.memory import Account, Advice, Batch, Difference, Kind, Remedy, Tensors

_LARGER = 1.1  # A batch is larger than those before it from this factor on.
_PILE = 0.1  # Of what is allocated, from which kept tensors are worth naming.
_LATEST_RESULTS, _MANY = 2, 8  # Tensors.
_RESIDENT: tuple[Kind, ...] = "weights", "gradients", "optimizer", "kv_cache"


@dataclass
class History:
    """What came before the error in this training."""

    updates: int = 0
    batches: Collection[Batch] = ()  # The latest ones that were trained on.
    largest_batch: int = 0  # In elements.
    is_growing: bool = False  # Whether the memory has been rising from step to step.
    kept_in_evaluation: int = 0  # What this evaluation's calls have piled up.


def of_device(census: Census, situation: Situation, history: History, space: Space, allocated: int) -> Account:
    """Return the account of an accelerator, which has `allocated` bytes by torch's count."""
    pile = None
    if history.is_growing or history.kept_in_evaluation >= _PILE * allocated:
        pile = _largest_pile(
            census, situation.watched.baseline if situation.watched else Baseline(), situation, allocated
        )
    if pile is not None and pile.count <= _LATEST_RESULTS and not _has_more_rows(pile, situation):
        pile, history.is_growing = None, False  # It is only the latest batch's result.
    sizes = [batch.size for batch in history.batches]
    history.is_growing &= pile is not None or not sizes or sizes[-1] <= _LARGER * sizes[0]
    kinds = _kinds(census, situation, history, allocated)
    kinds["activations" if situation.is_training else "other"] += situation.freed or 0
    account = _described(situation, history, kinds)
    account.limit, account.usable, account.outside = space.limit, space.usable, space.outside
    if space.reserved is not None and situation.freed is not None:  # What was freed is in the cache.
        account.fragmented = max(space.reserved - account.allocated, 0)
    if pile is not None:
        account.kept, account.advice = pile, _stop_keeping(pile)
    elif account.usable and account.difference != "growth":
        account.advice = _in_samples(_advice(census, situation, account), situation, account)
    return account


def _advice(census: Census, situation: Situation, account: Account) -> Advice | None:
    """Return what would fit. A batch that a teacher or a reference scores is then trained on, and must fit then too."""
    advice, watched, workload = Needs(census, situation, account).advice(), situation.watched, situation.workload
    if advice is None or workload is None or situation.is_training or situation.has_own_batch or not census.optimizers:
        return advice
    if watched is None or watched.workload.model.module() is None:
        return Advice(why_unknown="the training pass that follows had never run")
    in_training = replace(situation, phase=names.FORWARD, workload=replace(watched.workload, shape=workload.shape))
    trained = Needs(census, in_training, account).advice() or advice
    lower = min(advice, trained, key=lambda one: one.batch or 0)
    lower.length, lower.remedies = min(advice.length or 0, trained.length or 0) or None, ()
    return lower


def _in_samples(advice: Advice | None, situation: Situation, account: Account) -> Advice | None:
    """Return the advice with its batches as the trainer's setting counts them, and in whole groups if there is room."""

    def samples(rows: int) -> int:
        size = rows // account.rows_per_sample
        return size - size % situation.group_size or size

    if advice is not None and advice.batch:
        advice.batch, accumulated = samples(advice.batch) or None, advice.batch_with_accumulation
        advice.batch_with_accumulation = None if accumulated is None else samples(accumulated)
        advice.needed_by_one = advice.needed_by_one if account.rows_per_sample == 1 else None
    return advice


def of_host(census: Census, situation: Situation, history: History) -> Account:
    """Return the account of the host's tensors. With no allocator to say how much room there is, it names no batch."""
    found = census.by_kind()
    account = _described(situation, history, adding_up_to(found.total(), found, rest="other"))
    account.is_host = True
    if account.difference in ("evaluation", "growth"):
        pile = _largest_pile(census, Baseline(), situation, account.allocated)
        if pile is not None and pile.bytes >= account.allocated / 2:
            is_gathered = _has_more_rows(pile, situation) or not situation.running
            if pile.count >= _MANY or (pile.kind == "logits" and is_gathered):
                account.kept, account.advice = pile, _stop_keeping(pile)
    return account


def _largest_pile(census: Census, baseline: Baseline, situation: Situation, allocated: int) -> Tensors | None:
    return next(iter(kept.piles(census.blocks, baseline, situation.frames, _PILE * allocated / 2)), None)


def _has_more_rows(pile: Tensors, situation: Situation) -> bool:
    """Return whether the tensors have more than a batch in them, as results that are concatenated do."""
    workload = situation.workload
    if workload is None or not workload.shape or not pile.shape:
        return False
    return (pile.shape[0] or 0) > (
        workload.tokens if len(pile.shape) == 2 and workload.is_tokens else workload.shape[0]
    )


def _stop_keeping(pile: Tensors) -> Advice:
    return Advice(remedies=(Remedy("stop_keeping", pile.bytes, is_enough=True),))


def _described(situation: Situation, history: History, kinds: dict[Kind, int]) -> Account:
    batch = situation.workload.batch if situation.workload else None
    by_size = sorted(history.batches, key=lambda one: one.size)
    return Account(
        "error",
        kinds,
        situation.phase,
        batch=batch,
        rows_per_sample=situation.rows_per_sample if batch and not batch.rows % situation.rows_per_sample else 1,
        requested=situation.requested or None,
        usual_batch=by_size[len(by_size) // 2] if by_size and situation.is_training else None,
        difference=_difference(situation, history, batch, has_state=kinds["optimizer"] > 0),
    )


def _difference(situation: Situation, history: History, batch: Batch | None, *, has_state: bool) -> Difference | None:
    is_larger = batch is not None and 0 < _LARGER * history.largest_batch < batch.size
    if history.is_growing and not (is_larger and situation.is_training):
        return "growth"
    if situation.has_own_batch:
        return "evaluation" if situation.phase == names.EVAL else "rollout"
    if situation.phase == names.OPTIMIZER:
        return None if history.updates else "first_update"
    if not situation.is_training:
        return None
    if is_larger:
        return "larger_batch"
    return "first_step" if not history.updates else "second_step" if history.updates == 1 and has_state else None


def _kinds(census: Census, situation: Situation, history: History, allocated: int) -> dict[Kind, int]:
    """Return the census's kinds, with what it has not found put down to what was running."""
    kinds, total, watched = census.by_kind(), allocated - census.given_back, situation.watched
    if situation.phase == names.FORWARD:
        if situation.hides_graph:
            before = situation.start - census.given_back - sum(kinds[kind] for kind in _RESIDENT)
            made = max(kinds["other"] - max(before, 0), 0)
            is_loss = situation.workload is not None and situation.workload.has_fused_head and not situation.is_compiled
            kinds.update({"other": -made, "logits" if is_loss else "activations": made})
        kinds["other"] += hidden_in_forward(census, situation.start, allocated)[0]
        return adding_up_to(total, kinds, rest="activations")
    if not situation.is_training:
        return adding_up_to(total, kinds, rest="other")
    if watched is not None:
        kinds["other"] += min(watched.hidden, max(total - kinds.total(), 0))
        if not history.is_growing:
            is_recomputed = situation.phase == names.BACKWARD and watched.footprint.recomputed > 0
            new = _beyond(census, watched.baseline)
            kinds.update({"other": -new, "activations" if is_recomputed else "temporary": new})
    kinds["logits"] += min(_incoming_logits(census), max(total - kinds.total(), 0))
    return adding_up_to(total, kinds, rest="temporary")


def _beyond(census: Census, baseline: Baseline) -> int:
    """Return the bytes of the tensors with no owner that an ordinary pass did not have. Torch has just made those."""
    sizes = Counter[Likeness]()
    for block in census.blocks.values():
        sizes[Likeness.of(block)] += block.size if block.kind == "other" else 0
    return (sizes - baseline.sizes).total()


def _incoming_logits(census: Census) -> int:
    """Return the bytes of the gradient that autograd's running node was given, if that is as wide as the logits."""
    node = torch._C._current_autograd_node()
    incoming = () if node is None else node._input_metadata
    wide = [one for one in incoming if not one.is_nested_tensor and census.is_wide(one.shape)]
    return sum(torch.Size(one.shape).numel() * one.dtype.itemsize for one in wide)
