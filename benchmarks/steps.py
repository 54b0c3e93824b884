"""Tracing's share of a real step's CPU time, all threads counted, with the record and OTLP both on.

Two runs of one step differ by more than tracing costs, so the share is also added up from its parts: the
CPU time of our threads, and the time in our hooks and in the wrapper that each module call passes.
"""

import contextlib
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import otel_train
from benchmarks.measure import alternate, ratio, show
from otel_train.recording import span
from tests.support import tiny

WARM_UP = 2


def grpo(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    return tiny.grpo(folder, policy=model, max_steps=steps, per_device_train_batch_size=8, max_completion_length=15)


def sft(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    return tiny.sft(folder, model, trainer={"train_dataset": tiny.texts(length=96)}, max_steps=steps)


def small(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    return tiny.sft(folder, model, max_steps=steps, per_device_train_batch_size=1, gradient_checkpointing=False)


def own_seconds() -> float:
    """What tracing has taken so far, with nothing left to send."""
    if span.active is None:
        return 0.0
    assert otel_train.flush()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("otel-train")]
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
    return span.active.run.hook_nanoseconds / 1e9 + sum(map(time.clock_gettime, clocks))


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def on_step_end(self, _: object, state: transformers.TrainerState, *__: object, **___: object) -> None:
        if state.global_step in (WARM_UP, state.max_steps):
            self.marks.append((own_seconds(), time.process_time()))


def train(make: Callable, steps: int, mode: str) -> tuple[float, float]:
    """Seconds a step: tracing's own, and the process's."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        if mode == "traced":
            otel_train.instrument(dir=folder)
        trainer, clock = make(Path(folder), steps + WARM_UP), Clock()
        trainer.add_callback(clock)
        with torch.profiler.profile() if mode == "profiled" else contextlib.nullcontext():
            trainer.train()
        otel_train.uninstrument()
    own, whole = ((after - before) / steps for before, after in zip(*clock.marks, strict=True))
    return own, whole


def module_calls(make: Callable) -> float:
    calls = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        trainer = make(Path(folder), 2)
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(1)):
            trainer.train()
    return len(calls) / 2


def wrapper_seconds() -> float:
    class Outer(torch.nn.Module):
        def forward(self) -> float:
            return min(timeit.repeat(lambda: inner(1), number=20_000, repeat=3)) / 20_000

    def call(traced: bool) -> float:
        if traced:
            otel_train.instrument(dir="off")
        seconds = Outer()()
        otel_train.uninstrument()
        return seconds

    inner = torch.nn.Identity()
    return median(a - b for a, b in zip(*alternate(lambda: call(True), lambda: call(False), rounds=7), strict=True))


wrapper = max(wrapper_seconds(), 0)
for name, make, steps in (("GRPO", grpo, 48), ("SFT", sft, 48), ("Small SFT", small, 1000)):
    # Long enough for the sender's usual batches. The profiler keeps all it sees, so its runs are shorter.
    lengths = {"plain": steps // 3, "traced": steps, "profiled": steps // 3}
    results = alternate(*(partial(train, make, length, mode) for mode, length in lengths.items()), rounds=5)
    (_, plain), (own, traced), (_, profiled) = (zip(*found, strict=True) for found in results)
    through_wrapper = wrapper * module_calls(make)
    cost = [seconds + through_wrapper for seconds in own]
    share = ratio(cost, [whole - part for whole, part in zip(traced, cost, strict=True)], ".2%")
    show(
        f"{name} step of {median(plain) * 1e3:.0f} ms: tracing, from its parts",
        f"{share}, {median(cost) * 1e3:.1f} ms",
        "0.5%" * (make is not small),
    )
    show("  tracing, traced against plain", ratio(traced, plain, "+.1%", less=1))
    show("  torch.profiler, profiled against plain", ratio(profiled, plain, "+.1%", less=1))
