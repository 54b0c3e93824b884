"""A Trainer that saves every 5 steps and is killed in step 10. With `resume`, it goes on from step 5, slowly."""

import os
import signal
import sys
from pathlib import Path

import torch
import transformers

from tests.jobs import sleep
from tests.support import tiny

resumes = "resume" in sys.argv


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(100):
            sleep(0.9 * (resumes and index < 5))
            yield {"input_ids": torch.arange(8), "labels": torch.arange(8)}


class Preempted(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        sleep(0.15)
        if self.state.global_step == 9 and not resumes:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(*args, **kwargs)


options = tiny.QUIET | {"save_strategy": "steps", "save_steps": 5, "max_steps": 12, "per_device_train_batch_size": 1}
arguments = transformers.TrainingArguments("private-folder", **options)
Preempted(tiny.model(), arguments, train_dataset=Stream()).train(resume_from_checkpoint=resumes)
Path("trained").touch()
