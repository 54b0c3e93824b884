"""Finds a job that is close to its device's limit, or whose allocator has to empty its cache to make room."""

from collections.abc import Iterator

from otel_train.analysis.diagnosis.checks.stops import Stop
from otel_train.analysis.diagnosis.finding import Finding, count
from otel_train.analysis.model.memory import Usage, usages
from otel_train.analysis.model.run import RecordedRun
from otel_train.record.blame import ranks_in_words
from otel_train.record.memory import Kind
from otel_train.record.memory_words import KIND_NAMES, advice_in_words, in_units, on_batch

_CLOSE = 0.9
_FEWEST_STEPS = 2  # With retries. A single one follows many a change of shape, as at the first evaluation.
_ON_FRAGMENTS = "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or batches of fewer different shapes."
_MAKES_ROOM: dict[Kind, str] = {
    "activations": "A smaller micro-batch would make room.",
    "logits": "A fused or chunked loss would make room.",
    "optimizer": "An optimizer that keeps less, or is sharded, would make room.",
    "kv_cache": "A smaller KV cache would make room. For vLLM, that is its gpu_memory_utilization.",
}


def find(run: RecordedRun, stops: list[Stop]) -> Iterator[Finding]:
    """Yield one finding at most. A launch that has run out of memory needs no warning."""
    tight = [usage for usage in usages(run) if usage.share >= _CLOSE or _keeps_retrying(usage) or _keeps_failing(usage)]
    if not tight or any(stop.ran_out_of_memory and stop.finding.launch == run.launch.id for stop in stops):
        return
    worst, ranks = tight[0], {usage.process.rank for usage in tight}
    who = f"Rank {worst.process.rank}" if run.launch.world_size > 1 else "The job"
    if _keeps_failing(worst):
        yield _caught_errors(run, worst, who)
        return
    summary = f"{who} has used up to {in_units(worst.highest)}"
    summary += (
        f", which is {min(worst.share, 1):.0%} of the {in_units(worst.usable)} that it can have."
        if worst.usable
        else "."
    )
    if _keeps_retrying(worst):
        summary += (
            f" Its allocator had to empty its cache {count(worst.retries, 'time')}, in "
            f"{count(len(worst.steps_with_retries), 'step')}, and each time waits for the device."
        )
    if len(ranks) > 1:
        summary += f" Memory is tight on {ranks_in_words(ranks)}."
    rank = worst.process.rank if len(ranks) == 1 and run.launch.world_size > 1 else None
    role = worst.process.role if len(run.views) > 1 else None
    yield Finding("memory", summary, _advice(worst), rank=rank, role=role, steps=worst.steps_with_retries)


def _keeps_failing(usage: Usage) -> bool:
    return usage.errors >= _FEWEST_STEPS


def _caught_errors(run: RecordedRun, usage: Usage, who: str) -> Finding:
    accounts = [error.account for error in run.out_of_memory.values() if error.process == usage.process]
    summary = f"{who} ran out of memory {count(usage.errors, 'time')}, and went on."
    summary += (
        f" One of those times was{on_batch(accounts[-1]).lstrip(',')}." if accounts and on_batch(accounts[-1]) else ""
    )
    advice = advice_in_words(accounts[-1]) if accounts else None
    rank = usage.process.rank if run.launch.world_size > 1 else None
    return Finding("memory", summary, advice or "If it skips those batches, it never learns from them.", rank=rank)


def _keeps_retrying(usage: Usage) -> bool:
    return len(usage.steps_with_retries) >= _FEWEST_STEPS


def _advice(usage: Usage) -> str:
    if usage.share < _CLOSE:
        return f"It has room, so its memory is fragmented. {_ON_FRAGMENTS}"
    warning = "A longer batch or an evaluation may not fit."
    if (account := usage.typical) is None or not account.allocated:
        return warning
    kind = max(account.by_kind, key=account.by_kind.__getitem__)
    largest = f"The largest part is {KIND_NAMES[kind]}, with {in_units(account.by_kind[kind])}."
    return f"{warning} {largest} {_MAKES_ROOM.get(kind, '')}".rstrip()
