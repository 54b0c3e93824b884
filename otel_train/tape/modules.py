"""What the training thread records of the modules, in the occasional step in which they are timed."""

from collections import Counter
from typing import Literal, NamedTuple

import msgspec

from otel_train.devices.clocks import Mark
from otel_train.record.tables import ModuleRow

Pass = Literal["forward", "backward", "recompute"]


class ModelCalls(msgspec.Struct, eq=False):
    """How many of one model's calls in the step were timed. Those stand for them all."""

    made: int = 0
    timed: int = 0
    has_backward: bool = False


class Owner(msgspec.Struct, eq=False):
    """A class or a function to which time and autograd nodes are booked. Assembly fills in its row's seconds."""

    row: ModuleRow
    model: ModelCalls
    nodes: Counter[int] = msgspec.field(default_factory=Counter)  # The backward passes through each, by its number.
    # What its calls show of its work, which stands in where it leaves no graph, as in a frozen part of the model.
    input_elements: int = 0
    frozen_flops: float | None = 0.0


class Switch(NamedTuple):
    """A moment from which the time is another owner's, or nobody's. Noting it took from `began` to `ended`."""

    began: int
    ended: int
    mark: Mark | None  # On a CPU there is none.
    owner: Owner | None
    during: Pass


class Outside(msgspec.Struct):
    """The share of a training's latest timed step that went to backward through nodes which no module had made.

    Assembly writes it, and the training thread reads it to see whether those nodes' functions are worth finding.
    """

    share: float = 0.0


class StampedModules(msgspec.Struct, eq=False):
    """One step's switches, in order."""

    outside: Outside
    has_functions: bool  # Whether the functions between the models' calls are followed too.
    switches: list[Switch] = []
    why_not: str | None = None  # Why the timing was given up.
