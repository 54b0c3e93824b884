"""Walks a torch module's layers and weights. A module's own methods for that may be the user's, so none is called."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from otel_train.passive import contents, declares, entries, fields, package_of, stored


def holder_of(module: Any) -> Any:
    """Return the module that holds this one's layers and weights. That is itself, unless `torch.jit.trace` made it."""
    return fields(module).get("_actual_script_module", module)


def children(module: Any) -> dict[str, Any]:
    """Return its layers by name. One that is listed twice is there twice."""
    return {name: child for name, child in fields(holder_of(module)).get("_modules", {}).items() if child is not None}


def all_layers(module: Any) -> list[Any]:
    """Return the module and all the modules inside it, each once, parents first."""
    found: dict[int, Any] = {}
    waiting = [module]
    while waiting:
        if id(layer := waiting.pop()) not in found:
            found[id(layer)] = layer
            waiting += reversed(children(layer).values())
    return list(found.values())


def own_weights(module: Any) -> dict[str, Any]:
    weights = fields(holder_of(module)).get("_parameters", {})
    return {name: weight for name, weight in weights.items() if weight is not None}


def named_weights(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield each weight inside the module once, with its dotted name."""
    seen: set[int] = set()
    waiting = [("", module)]
    for prefix, layer in waiting:
        if id(layer) not in seen:
            yield from ((prefix + name, w) for name, w in own_weights(layer).items() if id(w) not in seen)
            seen.update([id(layer), *map(id, own_weights(layer).values())])
            waiting += [(f"{prefix}{name}.", child) for name, child in children(layer).items()]


def all_weights(module: Any) -> Iterator[Any]:
    return (weight for _, weight in named_weights(module))


def weights_of(optimizer: Any) -> list[Any]:
    groups = contents(fields(optimizer).get("param_groups"))
    return [weight for group in groups for weight in contents(entries(group).get("params"))]


def plain(tensor: Any) -> Any:
    """Return the tensor or, if its class is not torch's, a stand-in with its shape and no storage."""
    torch = sys.modules["torch"]
    base = torch.Tensor
    if type(tensor) is base or package_of(type(tensor)) == "torch":
        return tensor
    dtype, needs_gradient = base.dtype.__get__(tensor), base.requires_grad.__get__(tensor)
    return torch.empty(base.size(tensor), dtype=dtype, device="meta", requires_grad=needs_gradient)


def shape_of(weight: Any) -> tuple[int, ...]:
    """Return the whole weight's shape, also where ZeRO-3 or quantisation holds it in another."""
    if is_lazy(weight):
        return (0,)
    packed = stored(fields(weight).get("quant_state"), "shape")
    return tuple(fields(weight).get("ds_shape") or packed or plain(weight).shape)


def size_of(weight: Any) -> int:
    return math.prod(shape_of(weight))


def is_lazy(weight: Any) -> bool:
    """Return whether it gets its shape only at its module's first call."""
    return declares(weight, "cls_to_become")


def is_training(module: Any) -> bool:
    """Return whether the module is in training mode. A compiled wrapper keeps that on the module inside it."""
    return bool(fields(children(module).get("_orig_mod", module)).get("training", True))


def is_adapter(layer: Any) -> bool:
    """Return whether this is one of PEFT's layers, which wrap a base layer."""
    return package_of(type(layer)) == "peft" and "base_layer" in children(layer)


def is_transformers_model(module: Any) -> bool:
    return declares(module, "get_output_embeddings")
