"""Puts an account of memory into words. The job's own message and the report say the same."""

import math

from otel_train import names
from otel_train.record.memory import Account, Advice, Batch, Change, Difference, Kind, Remedy, Tensors

KIND_NAMES: dict[Kind, str] = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "logits": "logits",
    "kv_cache": "KV cache",
    "temporary": "temporaries",
    "other": "other tensors",
}
OUTSIDE = "other processes and the driver"
_DIFFERENCES: dict[Difference, str] = {
    "first_step": "No step had finished yet.",
    "first_update": "It was the first optimizer step, which makes the optimizer's state.",
    "second_step": "It was the first step to run beside the optimizer's state.",
    "larger_batch": "No batch that we saw before it was as large.",
    "evaluation": "It was evaluating.",
    "rollout": "It was generating.",
    "growth": "Memory had been growing from step to step.",
}
_CHANGES: dict[Change, str] = {
    "stop_keeping": "not keeping those tensors",
    "expandable_segments": "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    "other_processes": "a device that no other process uses",
    "vllm_share": "a lower gpu_memory_utilization for vLLM",
    "vllm_sleep": "vLLM's sleep mode",
    "fused_loss": "a fused or chunked loss",
    "checkpointing": "gradient checkpointing",
    "fused_optimizer": "fused=True on the optimizer",
    "smaller_optimizer": "an optimizer that keeps less or is sharded (Adafactor, ZeRO, FSDP)",
    "smaller_weights": "weights that are in 16 bits, quantized, frozen under LoRA or sharded",
}
_LEAST_SHARE = 0.005  # Of the device, for a kind to be listed.


def _unit(size: float) -> tuple[int, str]:
    return (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")


def in_units(size: float) -> str:
    """Return the bytes in the binary units that torch's error and nvidia-smi use."""
    unit, name = _unit(size)
    return f"{size / unit:,.1f} {name}"


def batch_in_words(batch: Batch) -> str:
    return f"{batch.rows:,} x {batch.row_size:,} tokens" if batch.is_tokens else f"{batch.rows:,}"


def on_batch(account: Account) -> str:
    """Return the clause that says how large the batch was, or nothing if that is unknown or has no bearing."""
    batch, usual = account.batch, account.usual_batch
    if batch is None or account.phase == names.OPTIMIZER:
        return ""
    if usual is None or account.difference != "larger_batch":
        return f", on a batch of {batch_in_words(batch)}"
    if batch.is_tokens or batch.row_size == usual.row_size:
        return f", on a batch of {batch_in_words(batch)} (usually {batch_in_words(usual).removesuffix(' tokens')})"
    return f", on a batch of {batch.rows:,} that is {batch.size / max(usual.size, 1):.1f} times the usual size"


def explanation(account: Account) -> str:
    """Return the sentences on what set the step apart and what held the memory."""
    difference = _DIFFERENCES[account.difference] if account.difference else None
    kept = f"The program keeps {tensors_in_words(account.kept)}." if account.kept else None
    return " ".join(filter(None, (difference, holdings(account), kept)))


def holdings(account: Account) -> str:
    whole = account.limit or account.allocated
    parts = sorted(((size, KIND_NAMES[kind]) for kind, size in account.by_kind.items()), reverse=True)
    parts += [(account.fragmented or 0, "fragmented"), (account.outside or 0, OUTSIDE)]
    listed = ", ".join(
        f"{name} {size / _unit(whole)[0]:,.1f}" for size, name in parts if size >= max(_LEAST_SHARE * whole, 1)
    )
    of = f"the {in_units(whole)} in tensors on the host" if account.is_host else in_units(whole)
    asked = f" It asked for {in_units(account.requested)} more." if account.requested else ""
    return f"Of {of}: {listed or 'no tensors'}.{asked}"


def tensors_in_words(tensors: Tensors) -> str:
    shape = " x ".join("n" if length is None else f"{length:,}" for length in tensors.shape) or "one element"
    noun = "array" if tensors.dtype.startswith("numpy.") else "tensor"
    what = f"{tensors.count:,} {tensors.dtype.removeprefix('numpy.')} {noun}{'' if tensors.count == 1 else 's'}"
    kind = "" if tensors.kind == "other" else f" of {KIND_NAMES[tensors.kind]}"
    holder = f", held by {tensors.holder}" if tensors.holder else ""
    return f"{what} of {shape} ({in_units(tensors.bytes)}{kind}){holder}"


def on_keeping(tensors: Tensors) -> str:
    if tensors.kind == "activations":
        return "A tensor that is kept without detach() or item() keeps its step's activations alive."
    return "Keep only the latest few, or only a number for each step."


def _on_outputs(account: Account) -> str:
    if account.kept is not None and "EvalLoopContainer" in (account.kept.holder or ""):  # Transformers' Trainer.
        to_host = "" if account.is_host else ", or move them to the host with eval_accumulation_steps"
        return f"Reduce each batch's outputs with preprocess_logits_for_metrics{to_host}."
    return f"Reduce each batch's outputs at once{'' if account.is_host else ', or move them to the host'}."


def advice_in_words(account: Account) -> str | None:
    """Return what to do, or None if the account has nothing to say of that."""
    if (advice := account.advice) is None:
        return None
    if account.kept is not None and any(remedy.change == "stop_keeping" for remedy in advice.remedies):
        if account.difference != "growth":
            return f"No batch size cures this, since they pile up over the whole evaluation. {_on_outputs(account)}"
        return f"A smaller batch would only put this off. {on_keeping(account.kept)}"
    enough = [_change(remedy, account) for remedy in advice.remedies if remedy.is_enough]
    is_too_long = account.difference == "larger_batch" or not advice.batch
    enough[:0] = [f"a cut at {advice.length:,} tokens"] if advice.length and is_too_long else []
    if advice.batch:
        others = f" The present batch fits with {', or with '.join(enough)}." if enough else ""
        return f"{_fitting_batch(account, advice)}{others}"
    verdict = _without_batch(account, advice)
    if enough:
        return f"{verdict} It fits with {', or with '.join(enough)}."
    return f"{verdict} {_savings(advice.remedies)}".strip()


def _change(remedy: Remedy, account: Account) -> str:
    if remedy.change == "vllm_share" and account.limit:
        return f"{math.ceil(100 * remedy.saves / account.limit) / 100:.2f} taken off vLLM's gpu_memory_utilization"
    return _CHANGES[remedy.change]


def _fitting_batch(account: Account, advice: Advice) -> str:
    what = {names.EVAL: "An evaluation batch", names.GENERATE: "A generation batch"}.get(account.phase or "")
    accumulated = advice.batch_with_accumulation
    if accumulated is None:
        caveat = ""
    else:
        caveat = f" ({accumulated:,} with gradient accumulation)" if accumulated else ", without gradient accumulation"
    return f"{what or 'A micro-batch'} of {advice.batch:,} fits{caveat}."


def _without_batch(account: Account, advice: Advice) -> str:
    of_usable = f", of {in_units(account.usable)}" if account.usable else ""
    if advice.least:
        return f"No batch size cures this: a step needs {in_units(advice.least)} whatever its batch{of_usable}."
    if advice.why_unknown:
        return f"We cannot tell what batch would fit, since {advice.why_unknown}."
    if account.batch is not None and account.batch.rows == 1:
        packed = ", unless several samples are packed into it" if account.batch.is_tokens else ""
        return f"The batch has only one row, so no batch size cures this{packed}."
    if advice.needed_by_one is None:
        return "Even a batch of 1 may not fit."
    return f"Even a batch of 1 may not fit: it needs up to {in_units(advice.needed_by_one)}{of_usable}."


def _savings(remedies: tuple[Remedy, ...]) -> str:
    listed = [f"{_CHANGES[remedy.change]} (up to {in_units(remedy.saves)})" for remedy in remedies[:3]]
    return f"What would save most: {'; '.join(listed)}." if listed else ""
