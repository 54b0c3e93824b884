"""Plain loops that stop for a reason which the report must tell from the others."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import otel_train

how, rank = sys.argv[1], int(os.environ.get("RANK", 0))


def read_shard():
    if how == "worker killed":
        os.kill(os.getpid(), signal.SIGKILL)
    Path("planted").write_text(str(os.getpid()))
    time.sleep(3600)


class Shard(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.ones(5 - rank if how == "uneven" else 5, 2)
        if how.startswith("worker"):
            while how == "worker killed" and not Path("scoring").exists():
                time.sleep(0.01)
            read_shard()


def report_metric():
    dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.zeros(1))


model = torch.nn.Linear(2, 2)
if not how.startswith("worker"):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for number, batch in enumerate(torch.utils.data.DataLoader(Shard(), num_workers=int(how.startswith("worker"))), 1):
    loss = model(batch).sum()
    if how == "skipped backward" and (number, rank) == (3, 1):
        continue  # As for a loss that is not finite on this rank alone.
    loss.backward()
    optimizer.step()
    if how == "worker killed" and number == 5:
        with otel_train.span("reward"):
            Path("scoring").touch()
            time.sleep(3600)
    if how == "lone collective" and (number, rank) == (3, 0):
        report_metric()
dist.barrier()
