"""A model with one slow class, checkpointed, under DDP and under FSDP2. Then a loop that calls collectives itself."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import otel_train
from tests.jobs import by_name, run_each, sleep


class Slow(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        sleep(0.02)
        result = (x * self.weight).tanh()
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda gradients: sleep(0.04))
        return result


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(64, 64), nn.ModuleList([Slow(), Slow()])

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def train(model):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(8):
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()


def ddp():
    train(nn.parallel.DistributedDataParallel(Net()))


def fsdp():
    model = Net()
    for module in (*model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    train(model)


def by_hand():
    def slowly(collective):
        return lambda *args, **kwargs: (sleep(0.01), collective(*args, **kwargs))[1]

    dist.ProcessGroup.allreduce = slowly(dist.ProcessGroup.allreduce)
    dist.ProcessGroup.allgather = slowly(dist.ProcessGroup.allgather)
    values = torch.zeros(100)
    for _ in range(4):
        with otel_train.step():
            for _ in range(20):
                dist.all_reduce(values)
            dist.all_gather([torch.empty(100), torch.empty(100)], values)
            dist.broadcast(values, 0, async_op=True).wait()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_each(by_name(ddp, fsdp, by_hand))
    dist.destroy_process_group()
