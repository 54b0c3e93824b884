"""A plain loop whose last rank gets stuck in a reward at step 9, to be ended from outside.

The argument says how: `sleep`, `regex` (which holds the GIL), `never` (it trains on), or `killed once`, in which it
is killed there unless torchrun has restarted it. The file `ready` appears when step 9 has got that far.
"""

import os
import re
import signal
import sys
import time
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

import otel_train
from tests.jobs import sleep

how, size = sys.argv[1], int(os.environ.get("WORLD_SIZE", 1))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.


def judge(is_stuck):
    sleep(0.01)
    if not is_stuck:
        return
    Path("ready").touch()
    if how == "regex":
        re.match(r"(\w+\s?)+$", "a" * 50 + "!")
    elif how == "sleep":
        time.sleep(3600)
    elif how == "killed once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


class Model(torch.nn.Linear):
    def forward(self, batch):
        sleep(0.2)
        return super().forward(batch)


model = Model(2, 2)
if size > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for number in range(1, 13) if how == "killed once" else count(1):
    loss = model(torch.ones(2)).sum()
    with otel_train.span("reward", "judge"):
        judge(number == 9 and int(os.environ.get("RANK", 0)) == size - 1)
    loss.backward()
    optimizer.step()
