"""Compares the batch that is advised after an out-of-memory error with the largest that fits, on a simulated device."""

import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from functools import partial

import torch
from torch import nn

import otel_train
from tests.jobs import memory, on_capped
from tests.jobs.on_capped import WIDE
from tests.support import capped
from tests.support.processes import report

CHECKPOINTED = partial(memory.tokens, changes=("checkpointing",))
# Each has the batch that it is started with.
JOBS = {
    "Llama": (memory.tokens, 24),
    "16 layers": (partial(memory.tokens, num_hidden_layers=16), 12),
    "eager attention": (partial(memory.tokens, attention="eager", length=200), 16),
    "GPT-2": (partial(memory.tokens, kind="gpt2"), 24),
    "8,003 words": (partial(memory.tokens, vocab_size=8003), 16),
    "checkpointing": (partial(CHECKPOINTED, num_hidden_layers=8), 32),
    "re-entrant": (partial(memory.tokens, changes=("checkpointing", "reentrant"), num_hidden_layers=8), 32),
    "checkpointing, 4,003 words": (partial(CHECKPOINTED, vocab_size=4003), 16),
    "autocast": (partial(memory.tokens, changes=("autocast",), **WIDE), 32),
    "LoRA": (partial(memory.tokens, wrap=memory.with_adapters), 24),
    "accumulation": (partial(memory.tokens, accumulate=2, **WIDE), 32),
    "a chunked loss": (partial(memory.tokens, changes=("fused_loss",), vocab_size=8003), 16),
    "Trainer": (memory.trainer, 16),
    "evaluation": (memory.evaluation, 32),
    "a long sample": (memory.long_sample, 8),
    "the same, eager": (partial(memory.long_sample, attention="eager", length=400), 8),
    "the same, checkpointing": (partial(memory.long_sample, changes=("checkpointing",), num_hidden_layers=4), 8),
    "a perceptron": (partial(memory.perceptron, width=256), 4096),
    "ReLU": (partial(memory.perceptron, width=256, activation=nn.ReLU), 4096),
    "SGD": (partial(memory.perceptron, width=512, kind=torch.optim.SGD), 1024),
    "one layer": (partial(memory.perceptron, width=256, layers=1), 4096),
    "images": (memory.images, 64),
    "upsampling": (partial(memory.images, enlarges=True), 16),
    "generation": (memory.rollout, 64),
}
SHARES = (0.97, 0.8, 0.55, 0.3, 0.15)  # Of that batch, for which the device has room.


def peak(library, job, batch):
    device = capped.Simulated(library, 2**40)
    with contextlib.redirect_stdout(io.StringIO()):
        job("cpu", batch)
    return device.highest()


def traced(library, job, batch, cap, folder):
    device, sys.stdout, sys.stderr = capped.Simulated(library, cap), io.StringIO(), io.StringIO()
    otel_train.instrument(device=device.kind, dir=folder)
    job("cpu", batch)


def advised(library, job, batch, cap):
    folder = tempfile.mkdtemp(dir=".")
    process = multiprocessing.get_context("fork").Process(target=traced, args=(library, job, batch, cap, folder))
    process.start()
    process.join()
    account = report(folder)["memory"]
    assert account["at"] == "error"
    return account["batch_that_fits"]


def in_a_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def verdict(batch, largest):
    if batch is None:
        return "not given"
    return "too large" if batch > largest else "at least half" if 2 * batch >= largest else "less than half"


def main():
    os.chdir(tempfile.mkdtemp())
    library, verdicts = capped.build("."), Counter()
    on_capped.import_all()
    for name, (job, batch) in JOBS.items():
        pairs = []
        for largest in (max(int(batch * share), 1) for share in SHARES):
            cap = sum(in_a_fork(peak, library.absolute(), job, size) for size in (largest, largest + 1)) // 2
            pairs.append((advised(library.absolute(), job, batch, cap), largest))
        verdicts.update(verdict(*pair) for pair in pairs)
        print(f"{name:28}", *(f"{given} of {largest}".ljust(14) for given, largest in pairs), flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
