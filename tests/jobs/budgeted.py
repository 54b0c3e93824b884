"""A DDP loop of very short steps, with a fault at a step that is sure to have no detail."""

import os
import sys

import torch
import torch.distributed as dist

from tests.jobs import sleep
from tests.jobs.faults import hang

FAULT, RANK = sys.argv[1], int(os.environ["RANK"])
AT = 377  # Times the golden ratio, it is just short of a whole number.


def stumble():
    if FAULT == "crash":
        raise KeyError
    hang() if FAULT == "hang" else sleep(1.5)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for number, batch in enumerate(torch.utils.data.DataLoader(torch.ones(700, 4)), 1):
    loss = model(batch).sum()
    sleep(0.002)
    if (number, RANK) == (AT, 1):
        stumble()
    loss.backward()
    optimizer.step()
del model
dist.destroy_process_group()
