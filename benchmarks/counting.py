"""What counting a step's operators adds to that step, in time and in peak memory. Each round has its own process."""

import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import otel_train
from benchmarks.measure import show

Job = tuple[torch.nn.Module, Callable[[], None]]


def vision() -> Job:
    """A ViT of 24 narrow layers, with 16 micro-batches."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "image_size": 32, "patch_size": 8}
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=24, **shape))

    def step() -> None:
        for _ in range(16):
            model(torch.ones(2, 3, 32, 32))[0].mean().backward()

    return model, step


def scan(turns: int) -> Job:
    """A recurrence in Python, with three operators a turn."""

    class Scan(torch.nn.Linear):
        def forward(self, values: torch.Tensor) -> torch.Tensor:
            state = values = super().forward(values)
            for _ in range(turns):
                state = (0.9 * state + values).tanh()
            return state

    model = Scan(8, 8)
    return model, lambda: model(torch.ones(4, 8)).mean().backward()


JOBS: dict[str, Callable[[], Job]] = {
    "ViT": vision,
    "scan of 9,000": lambda: scan(9_000),
    "scan of 100,000": lambda: scan(100_000),
}


def measure(name: str) -> tuple[float, float, float]:
    """Compare the second and third steps, which are the counted ones, with the first and with the later ones."""
    with tempfile.TemporaryDirectory() as folder:
        otel_train.instrument(dir=folder)
        model, step = JOBS[name]()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        seconds, peaks = [], []
        for _ in range(7):
            began = time.perf_counter()
            step()
            optimizer.step()
            seconds.append(time.perf_counter() - began)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        otel_train.uninstrument()
    usual = statistics.median(seconds[3:])
    return usual, max(seconds[1:3]) - usual, peaks[2] - peaks[0]


if __name__ == "__main__":
    for job in JOBS:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            usual, seconds, megabytes = map(statistics.median, zip(*pool.map(measure, [job] * 3, 1), strict=True))
        show(f"A counted step: {job}, {usual:.2f} s", f"{seconds:+.2f} s, {megabytes:+.0f} MB", "0.25 s, 20 MB")
