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
ON_GPU = torch.cuda.is_available()
PLACE = {"use_cpu": not ON_GPU, "bf16": ON_GPU}


def llama(width: int, layers: int) -> torch.nn.Module:
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    if not ON_GPU:
        return tiny.model(**shape)
    with torch.device("cuda"):
        model = tiny.model(**shape, num_attention_heads=max(width // 128, 2))
    model.set_attn_implementation("sdpa")
    return model


def grpo(folder: Path, steps: int) -> transformers.Trainer:
    model, length = (llama(1024, 4), 10) if ON_GPU else (llama(256, 4), 20)
    options = {"per_device_train_batch_size": 8, "max_completion_length": length}
    return tiny.grpo(folder, policy=model, max_steps=steps, **options, **PLACE)


def sft(folder: Path, steps: int) -> transformers.Trainer:
    model, length, rows = (llama(2048, 16), 1000, 10) if ON_GPU else (llama(256, 4), 96, 4)
    data = {"train_dataset": tiny.texts(16 * rows, length)}
    return tiny.sft(folder, model, trainer=data, max_steps=steps, per_device_train_batch_size=rows, **PLACE)


def small(folder: Path, steps: int) -> transformers.Trainer:
    options = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
    return tiny.sft(folder, llama(16, 1), max_steps=steps, **options, **PLACE)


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
        self.marks: list[tuple[float, ...]] = []

    def on_step_end(self, _: object, state: transformers.TrainerState, *__: object, **___: object) -> None:
        if state.global_step in (WARM_UP, state.max_steps):
            if ON_GPU:
                torch.cuda.synchronize()
            reached, own = time.perf_counter(), own_seconds()
            # Training does not wait for deliveries, so both are left out of its elapsed time.
            self.marks.append((own, time.process_time(), reached if self.marks else time.perf_counter()))


def train(make: Callable, steps: int, mode: str) -> list[float]:
    """Seconds a step: tracing's own, the process's CPU, and elapsed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        if mode == "traced":
            otel_train.instrument(dir=folder)
        trainer, clock = make(Path(folder), steps + WARM_UP), Clock()
        trainer.add_callback(clock)
        with torch.profiler.profile() if mode == "profiled" else contextlib.nullcontext():
            trainer.train()
        otel_train.uninstrument()
    return [(after - before) / steps for before, after in zip(*clock.marks, strict=True)]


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


def compare(name: str, make: Callable, steps: int, wrapper: float, target: str = "") -> None:
    # Long enough for the sender's usual batches. The profiler keeps all it sees, so its runs are shorter.
    lengths = {"plain": steps // 3, "traced": steps, "profiled": steps // 6}
    results = alternate(*(partial(train, make, length, mode) for mode, length in lengths.items()), rounds=5)
    (_, _, plain), (own, cpu, traced), (_, _, profiled) = (zip(*found, strict=True) for found in results)
    through_wrapper = wrapper * module_calls(make)
    cost = [seconds + through_wrapper for seconds in own]
    share = ratio(cost, [whole - part for whole, part in zip(cpu, cost, strict=True)], ".2%")
    show(
        f"{name} step of {median(plain) * 1e3:.0f} ms: tracing's share of the CPU",
        f"{share}, {median(cost) * 1e3:.2f} ms",
        target,
    )
    show("  step time, traced against plain", ratio(traced, plain, "+.1%", less=1))
    show("  step time, torch.profiler against plain", ratio(profiled, plain, "+.1%", less=1))


if __name__ == "__main__":
    wrapper = max(wrapper_seconds(), 0)
    show("Trainers run on", torch.cuda.get_device_name() if ON_GPU else "the CPU")
    compare("GRPO", grpo, 36, wrapper, "0.5%")
    compare("SFT", sft, 36, wrapper, "0.5%")
    compare("Small SFT", small, 300, wrapper)
