"""Reads the size and the place of a tensor's storage, without running any code of the tensor's class."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from otel_train.memory.heap import tensors_under
from otel_train.passive import fields, is_a, owner_of

_BASE = torch._C.TensorBase
_ALIGNMENT = 512  # The allocator rounds each size up to this.

shape_of, dtype_of, device_of = _BASE.shape.__get__, _BASE.dtype.__get__, _BASE.device.__get__
takes_gradient = _BASE.requires_grad.__get__


def node_of(tensor: Any) -> Any:
    try:
        return _BASE.grad_fn.__get__(tensor)
    except RuntimeError:  # It is a view that was taken without gradients, of a weight that has been updated since.
        return None


def gradient_of(tensor: Any) -> Any:
    """Return the tensor's gradient, or None. Asking one that is no leaf would make torch warn."""
    return _BASE.grad.__get__(tensor) if node_of(tensor) is None else None


def dense_parts(tensor: Any) -> Iterator[Any]:
    """Yield the ordinary tensors that hold this one's data. A DTensor or a quantized weight only wraps some."""
    if type(tensor) is not torch.Tensor and owner_of(type(tensor), "__torch_dispatch__") is not torch.Tensor:
        in_slots = [part for part in gc.get_referents(tensor) if is_a(part, torch.Tensor)]
        for inner in {id(part): part for part in (*in_slots, *tensors_under(fields(tensor), 1))}.values():
            yield from () if inner is tensor else dense_parts(inner)
    elif is_dense(tensor):
        yield tensor


def is_dense(tensor: Any) -> bool:
    is_strided = _BASE.layout.__get__(tensor) is torch.strided and not _BASE.is_nested.__get__(tensor)
    return is_strided and torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_of(tensor: Any) -> Any:
    return _BASE.untyped_storage(tensor)


def allocated_size(storage: Any) -> int:
    return int(-(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT)


def own_bytes(tensor: Any) -> int:
    """Return the bytes of the tensor's elements on this rank, whatever else shares their storage."""
    return sum(_BASE.numel(part) * dtype_of(part).itemsize for part in dense_parts(tensor))


def lies_on(tensor: Any, place: Any) -> bool:
    """Return whether an ordinary tensor is on this torch.device. One with no index stands for all of its type."""
    device = device_of(tensor)
    return bool(device.type == place.type and (place.index is None or device.index in (None, place.index)))
