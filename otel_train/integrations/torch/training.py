"""Holds what is known of the training that is under way. Each `train()`, `fit()` or new optimizer begins another."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from otel_train.counting.models import forget_models
from otel_train.integrations.torch.by_hand import Witness
from otel_train.integrations.torch.layers.schedule import Schedule
from otel_train.integrations.torch.learner import Learner
from otel_train.integrations.torch.memory.leaks import LeakSearch
from otel_train.integrations.torch.memory.watch import MemoryWatch
from otel_train.integrations.torch.rollouts import Rollouts
from otel_train.integrations.torch.settings import SlowSettings
from otel_train.integrations.torch.work import Work
from otel_train.integrations.trainers.trainer_log import TrainerLog
from otel_train.record.spans import Attributes
from otel_train.tracing.recorder import Recorder


@dataclass
class Parallelism:
    """Says how the ranks share the work."""

    batch_ranks: int = 1  # How many share each batch, where a trainer says so.
    splits_sequences: bool = False  # Context parallelism: each rank sees its own part of every sequence.
    sees_joins: bool = False  # Whether compute has been seen to wait for a side stream.
    syncs_gradients: bool = False  # Whether the backward pass that is under way ends in DDP's all-reduce.
    gradient_bytes: int | None = None  # What that reduces.

    @contextlib.contextmanager
    def of_trainer(self, batch_ranks: int, *, splits_sequences: bool) -> Iterator[None]:
        before = self.batch_ranks, self.splits_sequences
        self.batch_ranks, self.splits_sequences = batch_ranks, splits_sequences
        try:
            yield
        finally:
            self.batch_ranks, self.splits_sequences = before


class TrainingState:
    """All that the torch hooks have learnt of one training. Little of it says anything of the next."""

    def __init__(self, previous: "TrainingState | None" = None) -> None:
        self.has_compiled: bool = previous is not None and previous.has_compiled  # Compiled code outlasts a training.
        self.learner: Learner = Learner(previous.learner.optimized if previous else frozenset())
        self.parallelism = Parallelism()
        self.work = Work()
        self.rollouts = Rollouts()
        self.settings = SlowSettings()
        self.modules = Schedule()
        self.memory = MemoryWatch()
        self.leaks = LeakSearch()
        self.log = TrainerLog()
        self.awaited_hooks: set[str] = set()  # Those that the trainer's first step should run, and has yet to.
        self.about_next_batch: dict[str, Any] | None = None  # What a library knows of it, and does not tell the model.
        self.witness: Witness | None = None  # Of updates by hand.


current = TrainingState()


def begin(*, is_first: bool = False) -> None:
    """Begin a new training. One that `is_first` since tracing was switched on takes nothing from the last."""
    global current
    current = TrainingState(None if is_first else current)
    forget_models()


@contextlib.contextmanager
def led_by_trainer(recorder: Recorder, output_folder: str | None, about: Attributes) -> Iterator[None]:
    """Let a trainer lead the steps of a new training, for the length of its `train()` or `fit()`."""
    global current
    outer = current if recorder.steps.trainers else None
    begin()
    current.memory.trainer_began(about)
    try:
        with recorder.led_by_trainer(output_folder, about):
            yield
    finally:
        current = outer or TrainingState(current)
