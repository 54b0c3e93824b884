"""Runs the jobs of `memory.py` on a device with a cap, and then again as their reports advise.

The arguments are the simulated allocator's library or `cuda`, and the names of some cases. Each run is a forked process
for each rank. A case leaves `<name>/result.json`, with its report and what really happened.
"""

import inspect
import json
import multiprocessing
import os
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

import otel_train
from tests.jobs import memory
from tests.jobs import memory_shapes as shapes
from tests.support import capped
from tests.support.capped import MIB
from tests.support.processes import free_port, report


@dataclass(frozen=True)
class Case:
    """A job, its batch size and its device's size."""

    job: object
    batch: int
    mib: float
    changes: tuple = ()
    ranks: int = 1
    grows_with: str = "batch"  # The argument by which it is made larger for a card, whose allocator is coarse.
    device: dict = field(default_factory=dict)  # Options of the simulated one.


WIDE = {"hidden_size": 192, "intermediate_size": 512, "length": 32}
CASES = {
    "large_batch": Case(memory.trainer, 16, 64),
    "large_vocabulary": Case(partial(memory.tokens, vocab_size=32000, hidden_size=32, num_hidden_layers=2), 4, 176),
    "long_sample": Case(memory.long_sample, 4, 32),
    "adam_state": Case(partial(memory.perceptron, layers=8), 8, 100, grows_with="layers"),
    "keeps_outputs": Case(memory.keeps_outputs, 4, 48),
    "adam_temporaries": Case(partial(memory.perceptron, layers=8), 8, 150, grows_with="layers"),
    "second_step": Case(partial(memory.perceptron, width=512), 1024, 58),
    "evaluation": Case(memory.evaluation, 32, 40),
    "rollout": Case(memory.rollout, 64, 12),
    "images": Case(memory.images, 64, 24),
    "eager_attention": Case(partial(memory.tokens, attention="eager", length=200), 16, 70),
    "autocast": Case(partial(memory.tokens, **WIDE), 32, 48, ("autocast",)),
    "accumulation": Case(partial(memory.tokens, accumulate=2, **WIDE), 32, 56),
    "lora": Case(partial(memory.tokens, wrap=memory.with_adapters), 24, 32),
    "checkpointing": Case(partial(memory.tokens, num_hidden_layers=8), 32, 26, ("checkpointing",)),
    "reentrant": Case(partial(memory.tokens, num_hidden_layers=8), 32, 26, ("checkpointing", "reentrant")),
    "leaked_features": Case(memory.leaking, 512, 32),
    "leaked_graph": Case(partial(memory.leaking, keeps="graph"), 512, 32),
    "no_observer": Case(memory.tokens, 24, 48, device={"has_observer": False}),
    "no_observer_in_backward": Case(
        partial(memory.tokens, num_hidden_layers=8), 32, 26, ("checkpointing",), device={"has_observer": False}
    ),
    "fragmented": Case(memory.tokens, 8, 48, device={"fragmented": 20 * MIB}),
    "shared_device": Case(memory.tokens, 8, 64, device={"others": 40 * MIB}),
    "ddp": Case(partial(memory.tokens, wrap=memory.with_ddp, **WIDE), 32, 64, ranks=2),
    "fsdp": Case(partial(memory.tokens, wrap=memory.with_fsdp, num_hidden_layers=8, **WIDE), 32, 80, ranks=2),
    "zero_2": Case(partial(memory.zero, stage=2), 16, 70, ranks=2),
    "zero_3": Case(partial(memory.zero, stage=3), 16, 70, ranks=2),
    "vllm": Case(memory.beside_vllm, 16, 112),
    "latest_output": Case(shapes.holds_the_latest_output, 16, 40),
    "curriculum": Case(partial(shapes.curriculum, steps=34), 8, 48),
    "teacher": Case(partial(shapes.teacher, long_step=3), 64, 24),
    "perceptual_loss": Case(shapes.perceptual_loss, 8192, 24),
    "gradient_penalty": Case(shapes.gradient_penalty, 4096, 48),
    "preferences": Case(shapes.preferences, 32, 400),
    "teacher_at_once": Case(shapes.teacher, 64, 24),
    "two_views": Case(shapes.two_views, 4096, 24),
    "unrolled": Case(shapes.unrolled, 1024, 24),
    # These live.
    "whole_curriculum": Case(shapes.curriculum, 8, 64),
    "skips": Case(shapes.skips_large_batches, 256, 24),
    "contrastive": Case(shapes.contrastive, 512, 64),
    "retries": Case(memory.retries, 16, 44),
    "roomy": Case(memory.tokens, 4, 128),
    "roomy_checkpointing": Case(partial(memory.tokens, num_hidden_layers=8), 8, 128, ("checkpointing",)),
    "peak_in_loss": Case(partial(memory.tokens, vocab_size=32000, hidden_size=32, num_hidden_layers=2), 4, 300),
    "peak_in_update": Case(partial(memory.perceptron, layers=8), 8, 220, grows_with="layers"),
    "peak_in_fsdp": Case(partial(memory.tokens, wrap=memory.with_fsdp, **WIDE), 32, 128, ranks=2),
    "tight": Case(memory.tokens, 8, 33),
    "keeps_features": Case(memory.leaking, 512, 256),
    "keeps_graph": Case(partial(memory.leaking, keeps="graph"), 512, 256),
    "keeps_records": Case(partial(memory.leaking, keeps="records"), 512, 256),
    "keeps_nothing": Case(memory.leaking, 512, 256, ("stop_keeping",)),
}
ON_A_CARD = 32  # Times as large.


def bytes_of(tensors):
    """Count each storage once. A sharded tensor keeps its own part in an attribute."""
    local = (getattr(one, "ds_tensor", getattr(one, "_local_tensor", one)) for one in tensors if torch.is_tensor(one))
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in local}.values())


def truth(device):
    weights = [weight for model in memory.held.models for weight in model.parameters()]
    states = [state for optimizer in memory.held.optimizers for state in optimizer.state.values()]
    return {
        "allocated": device.allocated(),
        "highest": device.highest(),
        "weights": bytes_of(weights),
        "gradients": bytes_of(weight.grad for weight in weights),
        "optimizer": bytes_of(value for state in states for value in state.values()),
    }


def run_rank(case, rank, port, folder, is_traced):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if case.ranks > 1:
        torch.distributed.init_process_group("gloo")
    else:
        del os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
    limit = case.mib * MIB
    device = capped.Cuda(limit) if sys.argv[1] == "cuda" else capped.Simulated(sys.argv[1], limit, **case.device)

    def tell(**more):
        Path(f"truth-{rank}.json").write_text(json.dumps(truth(device) | more))

    device.at_error(tell)
    if is_traced:
        otel_train.instrument(device=device.kind)
    torch.manual_seed(0)
    returned = case.job(device.tensors, case.batch, case.changes)
    tell(returned=returned, checksum=[w.sum().item() for w in memory.held.models[0].parameters() if case.ranks == 1])


def run(case, folder, *, is_traced=False):
    """Return whether the job fitted, with the truth of each rank at its error or its end."""
    arguments = free_port(), folder.absolute(), is_traced
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(case, rank, *arguments)) for rank in range(case.ranks)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    logs = [path.read_text() for path in sorted(folder.glob("*.log"))]
    fits = not any(process.exitcode for process in ranks)
    assert fits or any("OutOfMemoryError" in log for log in logs), logs
    truths = {path.stem[-1]: json.loads(path.read_text()) for path in folder.glob("truth-*.json")}
    return {"fits": fits, "truths": truths, "logs": logs}


def as_advised(case, found, advice):
    """Yield the name and the case of each piece of advice, and of the batch that shows how far from the best it is."""
    if batch := found["batch_that_fits"]:
        yield "batch", replace(case, batch=batch)
        yield "over twice the batch", replace(case, batch=2 * batch + 1)
    elif found["at"] == "error" and "No batch size cures" in advice and found["difference"] != "evaluation":
        yield "batch of 1", replace(case, batch=1)
    if (length := found["length_that_fits"]) and "length" in inspect.signature(case.job).parameters:
        yield "length", replace(case, job=partial(case.job, length=length))
    if "vllm_share" in found["remedies"]:
        lower = float(re.search(r"([\d.]+) taken off", advice)[1])
        yield "vllm_share", replace(case, job=partial(case.job, cache_mib=64 - lower * case.mib))
    for change in set(found["remedies"]) - {"vllm_share", "vllm_sleep"}:  # On a CPU, an engine cannot sleep.
        relieved = {} if change in ("expandable_segments", "other_processes") else case.device
        yield change, replace(case, changes=(*case.changes, change), device=relieved)
    if batch := found["larger_batch"]:
        yield "larger batch", replace(case, batch=batch)
    if found["without_checkpointing_bytes"]:
        yield "no checkpointing", replace(case, changes=())


def for_a_card(case):
    if case.grows_with == "layers":
        return replace(case, job=partial(case.job, layers=8 * ON_A_CARD), mib=case.mib * ON_A_CARD)
    return replace(case, batch=case.batch * ON_A_CARD, mib=case.mib * ON_A_CARD)


def import_all():
    """Have the libraries import what they leave until it is used, so that no fork need do that."""
    memory.with_adapters(memory.language_model("cpu"))
    memory.optimizer_for(memory.held.models.pop())
    memory.held.optimizers.clear()


def main():
    import_all()
    for name in sys.argv[2:]:
        case, folder = for_a_card(CASES[name]) if sys.argv[1] == "cuda" else CASES[name], Path(name)
        result = run(case, folder / "traced", is_traced=True)
        result["report"] = report(folder / "traced/otel-train-runs")
        advice = " ".join(finding["advice"] for finding in result["report"]["findings"])
        tries = dict(as_advised(case, result["report"]["memory"], advice))
        tries |= {"untraced": case} if result["fits"] else {}
        result["tries"] = {what: run(again, folder / what) for what, again in tries.items()}
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
