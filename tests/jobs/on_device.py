"""Loops on a device with a queue, each with one cause or with none. With the argument `cuda`, the device is real.

Each run's folder gets `truth.json`, with the share of the steps for which the device had nothing to do.
"""

import gc
import json
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import otel_train
from tests.jobs import by_name, with_twins
from tests.support.devices import Cuda, Simulated

device = Cuda() if "cuda" in sys.argv else Simulated("Simulated")


class Stage(nn.Module):
    def __init__(self, ms, kernels=20):
        super().__init__()
        self.mix, self.seconds, self.kernels = nn.Linear(8, 8), ms / 1e3, kernels

    def forward(self, x):
        return device.compute(self.mix(x).relu(), self.seconds, self.kernels)


def stages(count, ms, kernels=20, kind=Stage):
    return [kind(ms, kernels) for _ in range(count)]


def train(layers, before=lambda: None, after=lambda: None, steps=40):
    """Return the device's idle share, from the end of the second step."""
    model, batch = nn.Sequential(*layers).to(device.tensors), torch.ones(4, 8, device=device.tensors)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(steps):
        if step == 2:
            device.synchronize()
            began, busy_before = time.perf_counter(), device.busy_seconds
        before()
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
    device.synchronize()
    return max(1 - (device.busy_seconds - busy_before) / (time.perf_counter() - began), 0)


def count_pairs(ms):
    """Do arithmetic in plain Python for this long."""
    deadline, total = time.perf_counter() + ms / 1e3, 0
    while time.perf_counter() < deadline:
        for number in range(50):
            total += int(number * 0.5) % 7
    return total


def read_scores():
    return {name: device.scalar(1.0).item() for name in ("loss", "accuracy")}


def python_after_a_read(fixed):
    """The host spends longer in the read, but there it only waits for the device."""
    return train(stages(6, 4), before=lambda: fixed or count_pairs(45), after=read_scores)


def python_in_a_gradient_hook(fixed):
    def tally_gradient(gradient):
        count_pairs(20)

    layers = stages(4, 4)
    for layer in () if fixed else layers:
        layer.mix.weight.register_hook(tally_gradient)
    return train(layers)


def short_python_in_each_layer(fixed):
    """Each stretch ends before the sampler can get the GIL."""

    class Planned(Stage):
        def forward(self, x):
            count_pairs(0 if fixed else 4)
            return device.compute(self.mix(x).relu(), self.seconds, self.kernels)

    return train(stages(12, 1.5, kernels=2, kind=Planned), after=read_scores)


def small_kernels(fixed):
    return train(stages(3, 5, kernels=2) if fixed else stages(20, 0.3, kernels=150))


def small_kernels_before_a_large_head():
    return train([*stages(40, 0.02, kernels=80), Stage(8, kernels=1)])


def a_read_in_each_layer(fixed):
    class Checked(Stage):
        def forward(self, x):
            x = device.compute(x + 1, 0.0003, kernels=400)
            x = super().forward(x)
            return x if fixed or device.scalar(1.0).item() > 0 else -x

    return train(stages(8, 3, kernels=2, kind=Checked))


def one_slow_class(fixed):
    kinds = [type(name, (Stage,), {}) for name in ("Gate", "Mixer", "Scan")]
    return train([kind(8 if kind is kinds[2] and not fixed else 1) for _ in range(3) for kind in kinds])


def a_thread_holds_the_gil(fixed):
    """Its twin is as busy with copies, which leave the GIL free, as a DataLoader's thread for pinning is."""
    source, target, is_over = torch.ones(2_000_000), torch.empty(2_000_000), threading.Event()

    def compress_logs():
        while not is_over.is_set():
            target.copy_(source) if fixed else count_pairs(20)

    (thread := threading.Thread(target=compress_logs, name="logs")).start()
    try:
        return train(stages(3, 8, kernels=2), after=read_scores, steps=30)
    finally:
        is_over.set()
        thread.join()


def collections(fixed):
    """Both twins collect in each step. Only a read before that keeps the host from being ahead."""
    heap = [[] for _ in range(1_000_000)]
    began = time.perf_counter()
    gc.collect()
    ms = max(time.perf_counter() - began, 0.02) * 1e3
    idle_share = train(stages(6, ms / 6, kernels=60), after=lambda: (fixed or read_scores(), gc.collect()), steps=20)
    del heap
    return idle_share


class Pause(nn.Module):
    def forward(self, x):
        count_pairs(25)
        return x


def python_behind_the_queue():
    return train([Pause(), *stages(6, 5, kernels=60)])


def python_behind_the_layers_before_it():
    """A read empties the queue in each step, so the spans' marks alone cannot tell that this Python is free."""
    return train([*stages(3, 12), Pause(), *stages(1, 1)], after=read_scores)


def more_kernels_than_the_queue_holds():
    return train(stages(8, 12, kernels=400), after=read_scores, steps=16)


def a_full_queue_in_one_module():
    """The host is held back inside a loop, where no module's mark can show that."""

    class Unrolled(Stage):
        def forward(self, x):
            for _ in range(8):
                x = device.compute(x * self.mix.bias, self.seconds, self.kernels)
            return x

    return train([Unrolled(8, kernels=400)], after=read_scores, steps=30)


def run_each(jobs):
    for name, job in jobs.items():
        gc.collect()
        gc.freeze()
        otel_train.instrument(run_id=name, device=device.kind)
        with device.with_autograd_thread():
            idle_share = job()
        otel_train.uninstrument()
        Path("otel-train-runs", name, "truth.json").write_text(json.dumps({"idle_share": idle_share}))


if __name__ == "__main__":
    if device.kind != "cuda":
        device.kind, torch.simulated = (
            "simulated",
            device,
        )  # Unlike an NPU's, its events are read as soon as they are done.
    in_python = python_after_a_read, python_in_a_gradient_hook, short_python_in_each_layer, a_thread_holds_the_gil
    healthy = python_behind_the_queue, python_behind_the_layers_before_it, more_kernels_than_the_queue_holds
    others = small_kernels, a_read_in_each_layer, one_slow_class, collections
    run_each(
        with_twins(*in_python, *others)
        | by_name(*healthy, a_full_queue_in_one_module, small_kernels_before_a_large_head)
    )
