"""Two pipeline stages, in which sleeps stand for the device. Each case is a run of its own."""

import torch
from torch.distributed import pipelining

import otel_train
from tests.jobs import sleep


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, values, seconds):
        context.seconds = seconds
        sleep(seconds)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        sleep(2 * context.seconds)
        return gradient, None


class Block(torch.nn.Linear):
    def __init__(self, seconds):
        super().__init__(8, 8)
        self.seconds = seconds

    def forward(self, values):
        return Work.apply(super().forward(values), self.seconds)


def train(name, schedule, seconds):
    """`seconds` has an entry for each stage."""
    otel_train.instrument(run_id=name)
    rank, cpu = torch.distributed.get_rank(), torch.device("cpu")
    stages = [pipelining.PipelineStage(Block(seconds[i]), i, len(seconds), cpu) for i in range(rank, len(seconds), 2)]
    runner = schedule(stages if len(stages) > 1 else stages[0], 4, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD([weight for stage in stages for weight in stage.submod.parameters()])
    for _ in range(6):
        runner.step(target=torch.zeros(8, 8)) if rank else runner.step(torch.ones(8, 8))
        optimizer.step()
    otel_train.uninstrument()


torch.distributed.init_process_group("gloo")
train("even", pipelining.Schedule1F1B, [0.04, 0.04])
train("uneven", pipelining.Schedule1F1B, [0.015, 0.065])
train("zero-bubble", pipelining.ScheduleInterleavedZeroBubble, [0.02] * 4)
torch.distributed.destroy_process_group()
