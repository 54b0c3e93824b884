"""A plain GRPO script. To trace it:  OTEL_TRAIN=1 python examples/train_grpo.py"""

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def correct(completions, answer, **_):
    return [float(right in messages[0]["content"]) for messages, right in zip(completions, answer, strict=True)]


def brevity(completion_ids, **_):
    return [-len(tokens) / 32 for tokens in completion_ids]


sums = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a in range(10)
    for b in range(10)
]
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brevity],
    train_dataset=Dataset.from_list(sums),
    args=GRPOConfig(
        output_dir="grpo-output",
        max_steps=4,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=32,
        beta=0.04,
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
        logging_steps=1,
        save_strategy="no",
    ),
)
trainer.train()
