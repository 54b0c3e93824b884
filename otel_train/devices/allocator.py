"""Reads an accelerator's caching allocator. No reading waits for the device, and none resets a statistic."""

from typing import Any, NamedTuple


class Reading(NamedTuple):
    """The allocator's counts of bytes at one moment."""

    allocated: int
    peak: int  # Since the program last reset it.
    ever: int  # The sum of all allocations so far, freed or not.


class Space(NamedTuple):
    """How the device is shared out. A figure that the backend does not give is None."""

    limit: int | None = None
    usable: int | None = None  # What torch has reserved, and what it could yet.
    reserved: int | None = None
    outside: int | None = None  # Other processes, and this one's context and libraries.


class Allocator:
    """The allocator of one device, on a backend that keeps statistics as CUDA does."""

    def __init__(self, module: Any, index: int | None) -> None:
        self._module, self._index = module, index

    @classmethod
    def of(cls, module: Any, index: int | None) -> "Allocator | None":
        return cls(module, index) if hasattr(module, "memory_stats_as_nested_dict") else None

    def read(self) -> Reading:
        counts = self._counts("allocated_bytes")
        return Reading(counts.get("current", 0), counts.get("peak", 0), counts.get("allocated", 0))

    def space(self, given_back: int) -> Space:
        """Ask the driver. `given_back` is what torch still counts, although a sleeping vLLM has freed it."""
        if not hasattr(self._module, "mem_get_info"):
            return Space()
        free, total = self._module.mem_get_info(self._index)
        reserved = min(max(self._counts("reserved_bytes").get("current", 0) - given_back, 0), total - free)
        has_fraction = hasattr(self._module, "get_per_process_memory_fraction")
        limit = int(total * self._module.get_per_process_memory_fraction(self._index)) if has_fraction else total
        usable = min(reserved + free, limit)
        if given_back:  # The engine's pools are larger than its tensors, by an amount that we cannot see.
            return Space(limit, usable)
        return Space(limit, usable, reserved, limit - usable)

    def _counts(self, statistic: str) -> dict[str, int]:
        return dict(self._module.memory_stats_as_nested_dict(self._index).get(statistic, {}).get("all", {}))
