"""ZeRO on two CPU ranks: alone, in a pipeline, or under a trainer."""

import sys
from pathlib import Path

import deepspeed
import torch

from tests.jobs import sleep
from tests.support import tiny

mode, stage = sys.argv[-2:]
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": int(stage)},
}
# It takes a minute to build, and only inference uses it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
if mode == "alone":
    model = tiny.model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    if torch.distributed.get_rank() == 1:
        model.model.norm.register_forward_hook(lambda *_: sleep(0.15))
    ids = torch.arange(2, 10).repeat(4, 1)
    for _ in range(10):
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
elif mode == "pipeline":
    layers = [torch.nn.Linear(4, 4) for _ in range(4)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for _ in range(4):
        engine.train_batch(iter([(torch.ones(4, 4), torch.ones(4, 4))] * 2))
else:
    tiny.sft(
        Path(),
        deepspeed=config | {"gradient_clipping": "auto"},
        gradient_accumulation_steps=2,
        max_steps=5,
        ddp_backend="gloo",
    ).train()
