"""Knows the signature of each of torch's collectives, and so how many bytes a call of it moves."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from otel_train.counting.layers import plain
from otel_train.integrations.hooks import Call
from otel_train.passive import contents, is_a


def _each_link_once(ranks: int) -> float:
    return 1.0


def _all_but_its_own(ranks: int) -> float:
    return (ranks - 1) / ranks


def _there_and_back(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


class Signature(NamedTuple):
    """Where a collective has its arguments, and what share of its array crosses a link, as nccl-tests reckons it."""

    async_position: int | None = None
    array: tuple[int, str] | None = None  # The position and the name of the argument that is the whole array.
    on_the_bus: Callable[[int], float] = _each_link_once
    is_one_ranks: bool = False  # Whether that argument is only this rank's piece of the array.


_TENSOR = 0, "tensor"
_OF_OBJECTS = ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list")
# Older versions of torch lack some.
COLLECTIVES = {
    "all_reduce": Signature(3, _TENSOR, _there_and_back),
    "all_gather": Signature(3, (0, "tensor_list"), _all_but_its_own),
    "all_gather_single": Signature(3, (0, "output_tensor"), _all_but_its_own),
    "all_gather_into_tensor": Signature(3, (0, "output_tensor"), _all_but_its_own),
    "reduce_scatter": Signature(4, (1, "input_list"), _all_but_its_own),
    "reduce_scatter_single": Signature(4, (1, "input"), _all_but_its_own),
    "reduce_scatter_tensor": Signature(4, (1, "input"), _all_but_its_own),
    "all_to_all": Signature(3, (1, "input_tensor_list"), _all_but_its_own),
    "all_to_all_single": Signature(5, (1, "input"), _all_but_its_own),
    "gather": Signature(4, _TENSOR, _all_but_its_own, is_one_ranks=True),
    "scatter": Signature(4, _TENSOR, _all_but_its_own, is_one_ranks=True),
    "broadcast": Signature(3, _TENSOR),
    "reduce": Signature(4, _TENSOR),
    "send": Signature(None, _TENSOR),
    "recv": Signature(None, _TENSOR),
    "barrier": Signature(1),
    **dict.fromkeys((*_OF_OBJECTS, "monitored_barrier", "send_object_list", "recv_object_list"), Signature()),
}


def size_of(call: Call, signature: Signature, world_size: int) -> tuple[int, float] | tuple[None, None]:
    """Return the bytes of the call's whole array, and those that must cross a link. They are None if not known."""
    array = None if signature.array is None else call.get(*signature.array)
    tensors = [array] if is_a(array, torch.Tensor) else contents(array)
    if not tensors or not all(is_a(tensor, torch.Tensor) and not plain(tensor).is_sparse for tensor in tensors):
        return None, None
    groups = (value for value in (*call.args, *call.kwargs.values()) if is_a(value, torch.distributed.ProcessGroup))
    ranks = next(map(torch.distributed.ProcessGroup.size, groups), world_size)
    size = sum(tensor.numel() * tensor.element_size() for tensor in map(plain, tensors))
    size *= ranks if signature.is_one_ranks else 1
    return size, size * signature.on_the_bus(ranks)
