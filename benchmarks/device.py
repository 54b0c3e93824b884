"""What tracing adds to a step on a device, by the wall clock. It takes CUDA if there is any, or else the simulation.

Each step ends in a read, so the wall clock sees all that was queued. Traced and untraced rounds take turns.
"""

import tempfile
import time
from functools import partial
from statistics import median

import torch
from torch import nn

import otel_train
from benchmarks.measure import alternate, ratio, show
from tests.support.devices import Cuda, Simulated

ROUNDS, STEPS, WARM_UP = 5, 50, 4
device = Cuda() if torch.cuda.is_available() else Simulated("Simulated")


class Block(nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.norm, self.mix, self.seconds = nn.LayerNorm(64), nn.Linear(64, 64), seconds

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return device.compute(x + self.mix(self.norm(x)), self.seconds)


def step_times(seconds: float, *, is_traced: bool) -> list[float]:
    """Return the length of each step of a model whose 48 blocks each have a kernel of these seconds."""
    with tempfile.TemporaryDirectory() as folder, device.with_autograd_thread():
        if is_traced:
            otel_train.instrument(dir=folder, device=device.kind)
        model = nn.Sequential(*(Block(seconds) for _ in range(48))).to(device.tensors)
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, 64, device=device.tensors)
        times = []
        for _ in range(STEPS):
            began = time.perf_counter()
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            device.synchronize()
            times.append(time.perf_counter() - began)
        otel_train.uninstrument()
    return times[WARM_UP:]


def compare(what: str, seconds: float) -> None:
    contenders = (partial(step_times, seconds, is_traced=is_traced) for is_traced in (True, False))
    ours, plain = alternate(*contenders, rounds=ROUNDS)
    usual = median(map(median, plain))
    for name, figure in (("the median step", median), ("all steps", sum)):
        added = ratio([*map(figure, ours)], [*map(figure, plain)], ".1%", less=1)
        show(f"{what}, {usual * 1e3:.0f} ms: added to {name}", added)


if __name__ == "__main__":
    if device.kind != "cuda":
        device.kind, torch.simulated = "simulated", device
    show("Device", torch.cuda.get_device_name() if device.kind == "cuda" else "simulated")
    compare("Bound by the device", 0.0007)
    compare("Bound by the host", 0.00001)
