"""Fine-tunes a small model on docstrings. To trace it:  OTEL_TRAIN=1 python examples/train_sft.py"""

import inspect
import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

# Real text that needs no download. Like most, it has many short rows and a few long ones.
docstrings = [function.__doc__ for _, function in inspect.getmembers(inspect, inspect.isfunction) if function.__doc__]

trainer = SFTTrainer(
    model="distilbert/distilgpt2",
    train_dataset=Dataset.from_dict({"text": docstrings}),
    args=SFTConfig(
        output_dir="sft-output",
        run_name=sys.argv[1] if len(sys.argv) > 1 else None,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        max_length=256,
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
        save_strategy="no",
    ),
)
trainer.train()
