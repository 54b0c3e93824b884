"""GRPO on an older TRL: generating in the process, and then through a stand-in for the vLLM server's client.

The argument is TRL's version, for the runs' ids.
"""

import os
import sys
from pathlib import Path
from unittest.mock import Mock

import torch
from trl.trainer import grpo_trainer

import otel_train
from tests.jobs import sleep
from tests.support import tiny

RANK = int(os.environ["RANK"])


def judge(completions, **_):
    sleep(0.4 * RANK)
    return [float(len(text)) for text in completions]


def brevity(completions, **_):
    return [-float(len(text)) for text in completions]


def serve(prompts, n, **_):
    sleep(0.5)
    completions = [[4, 5, 1]] * (n * len(prompts))
    if hasattr(grpo_trainer.GRPOTrainer, "_generate"):
        asked = [tiny.tokenizer()(prompt)["input_ids"] for prompt in prompts]
        return {"prompt_ids": asked, "completion_ids": completions, "logprobs": [[-1.0] * 3] * len(completions)}
    return completions


def train(name, rewards, **options):
    otel_train.instrument(run_id=f"{name}-{sys.argv[1]}")
    tokenizer = tiny.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    given = {"max_steps": 5, "beta": 0.04, "ddp_backend": "gloo", "ddp_find_unused_parameters": False, **options}
    tiny.grpo(Path(), rewards, tiny.saved(f"model-{RANK}"), trainer={"processing_class": tokenizer}, **given).train()
    otel_train.uninstrument()


train("local", [brevity, judge])
client = Mock(generate=serve, update_named_param=lambda *_: sleep(0.01))
grpo_trainer.VLLMClient, grpo_trainer.is_vllm_available = lambda *_, **__: client, lambda: True
torch.cuda.current_device = lambda: 0
train("served", [brevity], use_vllm=True)
