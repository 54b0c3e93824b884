"""Real GRPO and SFT jobs with a fault planted in them. Each scenario in the argument is a run of its own."""

import asyncio
import functools
import json
import os
import sys
from pathlib import Path

import torch
import transformers

import otel_train
from tests.jobs.faults import cause
from tests.support import tiny

RANK = int(os.environ.get("RANK", 0))


def train(name, trainer="grpo", phase=None, rank=1, fault=0.0, at=None, steps=5, options=None, syncs=False):
    """`at` holds the steps at which the fault strikes, if not at all of them."""

    def strike(where):
        due = (where, rank) == (phase, RANK) and (at is None or job.state.global_step + 1 in at)
        if due and where not in struck:
            struck.add(where)
            cause(fault)

    def judge(completions, **_):
        strike("reward")
        return [index / 10 for index in range(len(completions))]

    async def remote(completions, **_):
        await asyncio.to_thread(strike, "async reward")
        return [index / 100 for index in range(len(completions))]

    def in_model(module, args, kwargs, output):
        if torch.is_grad_enabled():
            strike("forward")
            output.last_hidden_state.register_hook(lambda gradient: strike("backward"))
        else:
            strike("generate" if kwargs.get("use_cache") else "logprobs")

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None):
            strike("optimizer")
            return super().step(closure)

    class Callback(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            struck.clear()
            if syncs:  # Stands in for vLLM's, so that its panels have data.
                with otel_train.span("weight_sync", attributes={"train.weight_sync.bytes": 1000}):
                    pass

        def on_log(self, *_, **__):
            strike("log")

        def on_pre_optimizer_step(self, *_, **__):
            strike("callback")

    def collate(inner, rows):
        strike("data")
        return inner(rows)

    def clip(inner, *args, **kwargs):
        strike("clip")
        return inner(*args, **kwargs)

    def save(inner, *args, **kwargs):
        strike("checkpoint")
        return inner(*args, **kwargs)

    struck, model, folder = set(), tiny.model(), Path(name)
    model.model.register_forward_hook(in_model, with_kwargs=True)
    given = {"callbacks": [Callback()], "optimizers": (Optimizer(model.parameters(), lr=0.01), None)}
    options = {"max_steps": steps, "logging_steps": 1, "ddp_backend": "gloo", "ddp_find_unused_parameters": False} | (
        options or {}
    )
    # Texts of one length need no padding, which would be a finding of its own.
    given["train_dataset"] = tiny.prompts(length=6) if trainer == "grpo" else tiny.texts(length=8)
    if trainer == "grpo":
        job = tiny.grpo(
            folder, [tiny.length, judge, remote], model, trainer=given, **options | {"max_completion_length": 4}
        )
    else:
        job = tiny.sft(folder, model, trainer=given, **options)
    job.remove_callback(transformers.PrinterCallback)
    job.data_collator = functools.partial(collate, job.data_collator)
    job.save_model = functools.partial(save, job.save_model)
    job.accelerator.unscale_gradients = functools.partial(clip, job.accelerator.unscale_gradients)
    job.train()


if __name__ == "__main__":
    for scenario in json.loads(sys.argv[1]):
        if not os.environ.get("OTEL_TRAIN"):
            otel_train.instrument(run_id=scenario["name"])
        train(**scenario)
    torch.distributed.destroy_process_group()
