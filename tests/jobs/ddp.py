"""A plain DDP loop. Arguments are name=value."""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import otel_train
from otel_train.clock import clock
from tests.jobs import sleep
from tests.jobs.faults import cause

options = dict(argument.split("=") for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-"))
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
device = options.get("device", "cpu")
restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def strike(phase):
    fault = options.get(phase)
    if fault and rank == int(options.get("rank", 1)) and int(options.get("at", step)) == step and not restarts:
        cause(fault)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)

    def forward(self, x):
        strike("forward")
        if "checkpoint" in options:
            x = checkpoint(self.first, x.requires_grad_(), use_reentrant=options["checkpoint"] == "reentrant")
        else:
            x = self.first(x)
        x = self.second(x)
        x.register_hook(lambda gradient: strike("backward"))
        return x


class SGD(torch.optim.SGD):
    def step(self):
        strike("optimizer")
        super().step()


class SlowToSave:
    def __reduce__(self):
        sleep(float(options["saving"]))
        return dict, ()


if "skew" in options:
    # This rank's host has a wall clock that is wrong.
    wall, skew = clock.wall_nanoseconds, int(float(options["skew"]) * rank * 1e9)
    clock.wall_nanoseconds = lambda: wall() + skew
    otel_train.instrument()
if restarts:
    sleep(1)  # Each process's manual clock starts from the same time, and this attempt is the later one.
    # Gloo would take the first attempt's addresses from the launcher's store.
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    for key in store.list_keys() if rank == 0 else ():
        if "cpu//" in key:
            store.delete_key(key)
    store.set("cleaned", "") if rank == 0 else store.wait(["cleaned"])
dist.init_process_group("nccl" if device == "cuda" else "gloo", rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(Net().to(device))
optimizer = SGD(model.parameters(), lr=0.01)
for step in range(1, int(options.get("steps", 6)) + 1):
    for context in [model.no_sync] * ("no_sync" in options) + [contextlib.nullcontext]:
        with context():
            model(torch.randn(4, 8, device=device)).square().sum().backward()
    if "beside" in options:
        torch.ones(2, device=device, requires_grad=True).exp().sum().backward()
    for _ in range(int(options.get("burst", 0))):
        dist.all_reduce(torch.ones(1, device=device))
    if "later" in options:
        work = dist.all_reduce(torch.ones(1, device=device), async_op=True)
        work.wait()
        dist.all_reduce(torch.ones(1, device=device), async_op=True).get_future().wait()
    optimizer.step()
    if "saving" in options and rank == 0 and step % 2:
        torch.save(SlowToSave(), "model.pt")
    sleep(float(options.get("pace", 0)))
    if step == int(options.get("pause_after", 0)):
        Path("paused").touch()
        while not Path("resume").exists():
            time.sleep(0.01)
        otel_train.flush()  # It also looks for a request for a profile.
dist.barrier()
dist.destroy_process_group()
