"""Tracing's share of a real step's CPU time, all threads counted, with the record and OTLP both on.

Two runs of one step differ by more than tracing costs, so the share is also added up from its parts: the
CPU time of our threads and hooks, which the record holds, and of the wrapper that each module call passes.
"""

import contextlib
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch
import transformers

import otel_train
from benchmarks.measure import alternate, ratio, show
from tests.support import spans, tiny

WARM_UP = 2


def grpo(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    return tiny.grpo(folder, policy=model, max_steps=steps, per_device_train_batch_size=8, max_completion_length=12)


def sft(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    return tiny.sft(folder, model, trainer={"train_dataset": tiny.texts(length=72)}, max_steps=steps)


def small(folder: Path, steps: int) -> transformers.Trainer:
    model = tiny.model(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    return tiny.sft(folder, model, max_steps=steps, per_device_train_batch_size=1, gradient_checkpointing=False)


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.marks.append(time.process_time())


def train(make: Callable, steps: int, mode: str) -> tuple[float, float]:
    """CPU seconds a step, and those of them that tracing accounts to itself."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        if mode == "traced":
            otel_train.instrument(dir=folder)
        trainer, clock = make(Path(folder), steps + WARM_UP), Clock()
        trainer.add_callback(clock)
        with torch.profiler.profile() if mode == "profiled" else contextlib.nullcontext():
            trainer.train()
        otel_train.uninstrument()
        own = [step["train.overhead.seconds"] for step in spans.read(folder).steps()[WARM_UP:]]
    return (clock.marks[-1] - clock.marks[WARM_UP - 1]) / steps, fmean(own or [0])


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
for name, make, steps in (("GRPO", grpo, 15), ("SFT", sft, 15), ("Small SFT", small, 300)):
    results = alternate(
        *(lambda m=m, make=make, n=steps: train(make, n, m) for m in ("plain", "traced", "profiled")), rounds=5
    )
    (plain, _), (traced, own), (profiled, _) = (zip(*found, strict=True) for found in results)
    through_wrapper = wrapper * module_calls(make)
    share = ratio([seconds + through_wrapper for seconds in own], plain, ".2%")
    show(f"{name} step of {median(plain) * 1e3:.0f} ms: tracing, from its parts", share, "0.5%" * (make is not small))
    show("  tracing, traced against plain", ratio(traced, plain, "+.1%", less=1))
    show("  torch.profiler, profiled against plain", ratio(profiled, plain, "+.1%", less=1))
