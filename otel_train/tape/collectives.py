"""What the training thread records of a call of a collective."""

from typing import NamedTuple


class CollectiveCall(NamedTuple):
    """A collective's name and size, and the span in which the rank waited for it."""

    name: str
    bytes: int | None  # Of the whole array.
    bus_bytes: float | None  # What must cross each link at the least, as nccl-tests counts it.
    span_id: int  # It is 0 for a call that returned at once, and ran beside other work.
