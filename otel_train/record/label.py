"""The few facts by which a run is recognised, which `list` and `watch` read from its state files."""

from typing import Annotated

import msgspec


class Label(msgspec.Struct, omit_defaults=True):
    """What a process says of its latest training. What is not known is None."""

    name: str | None = None  # The trainer's `run_name`.
    model: str | None = None
    steps: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None  # That it has finished, in all its trainings.
    total_steps: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None  # The number of its last step to come.
    step_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # The median of its latest steps.

    @classmethod
    def parse(cls, content: bytes) -> "Label":
        try:
            return msgspec.json.decode(content, type=cls)
        except (ValueError, RecursionError):  # There is none, or it was read as it was being written.
            return cls()
