"""Counts every storage on one device once, under the kind of its first owner.

Take a census with the collector paused and `__torch_function__` off. It holds the program's objects, so it must not
outlive the function that takes it.
"""

import functools
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from otel_train.counting.layers import all_layers, children, own_weights, weights_of
from otel_train.memory import heap, storages
from otel_train.memory.heap import tensors_under
from otel_train.passive import contents, fields, is_a, package_of, stored
from otel_train.record.memory import Kind

_MAX_NODES = 200_000
# Objects that hold tensors of one kind, by the module and the name of their class.
_CACHES = (("transformers.cache_utils", "Cache"),)
_ZERO_OPTIMIZERS = (("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"),)
_GRADIENT_WORDS = ("grad", "ipg")  # In the attributes by which ZeRO, FSDP and Megatron keep gradients.


@dataclass(slots=True)
class Block:
    """One storage, with the dtype and the shape of the first tensor that was found on it."""

    storage: Any
    size: int
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    owner: Any  # The object by which Python reaches it. For a saved tensor, that is a tensor with the graph behind it.
    is_kept: bool = False  # Whether only the program's own variables hold it, and no model, optimizer or pass.
    is_engines: bool = False  # Whether it is vLLM's.


class Census:
    """The storages on one device at one moment."""

    def __init__(self, device: Any, first_node: int = 0, asleep: Collection[Kind] = ()) -> None:
        """Take the census. Autograd's nodes before `first_node` are of earlier steps.

        `asleep` has the kinds that a vLLM engine has given back to the driver.
        """
        caches, zero_optimizers = _classes(_CACHES), _classes(_ZERO_OPTIMIZERS)
        objects = heap.instances([torch.Tensor, torch.nn.Module, torch.optim.Optimizer, *caches, *zero_optimizers])
        tensors = [found for found in objects if is_a(found, torch.Tensor)]
        self.modules = [found for found in objects if is_a(found, torch.nn.Module) and "_modules" in fields(found)]
        self.optimizers = [o for o in objects if is_a(o, torch.optim.Optimizer) and "param_groups" in fields(o)]
        self.place = _place_of(device, tensors)
        self.vocabularies = _vocabularies(self.modules)
        self.blocks: dict[int, Block] = {}
        self.parameters = [tensor for tensor in tensors if is_a(tensor, torch.nn.Parameter) or _is_marked(tensor)]
        self.node_names: set[str] = set()  # Of this step's graph.

        self._add_engines()
        self._add_models()
        self._add_optimizers([found for found in objects if is_a(found, zero_optimizers)])
        self._add_attributes_of_weights()
        for cache in (found for found in objects if is_a(found, caches)):
            self._add(tensors_under(cache, 4), "kv_cache")
        self._add_graphs(tensors, first_node)
        self._add(tensors, "other", is_kept=True)
        sleeping = [key for key, block in self.blocks.items() if block.is_engines and block.kind in asleep]
        self.given_back = sum(self.blocks.pop(key).size for key in sleeping)

    def by_kind(self) -> Counter[Kind]:
        sums = Counter[Kind]()
        for block in self.blocks.values():
            sums[block.kind] += block.size
        return sums

    def is_wide(self, shape: Collection[int]) -> bool:
        """Return whether a tensor of this shape has a score for each word of a model's vocabulary."""
        return len(shape) > 1 and tuple(shape)[-1] in self.vocabularies

    def _add(self, tensors: Iterable[Any], kind: Kind, owner: Any = None, **marks: bool) -> None:
        for tensor in tensors:
            for part in storages.dense_parts(tensor) if tensor is not None else ():
                if not storages.lies_on(part, self.place):
                    continue
                storage = storages.storage_of(part)
                if storage._cdata not in self.blocks and (size := storages.allocated_size(storage)):
                    shape, dtype = tuple(storages.shape_of(part)), str(storages.dtype_of(part)).removeprefix("torch.")
                    own_kind = "logits" if kind in ("activations", "other") and self.is_wide(shape) else kind
                    holder = tensor if owner is None else owner
                    self.blocks[storage._cdata] = Block(storage, size, own_kind, dtype, shape, holder, **marks)

    def _add_engines(self) -> None:
        roots = [module for module in self.modules if package_of(type(module)) == "vllm"]
        for layer in {id(layer): layer for root in roots for layer in all_layers(root)}.values():
            self._add(_weights_and_buffers(layer), "weights", is_engines=True)
            self._add(tensors_under(fields(layer).get("kv_cache"), 2), "kv_cache", is_engines=True)

    def _add_models(self) -> None:
        self._add(self.parameters, "weights")
        for module in self.modules:
            self._add(_weights_and_buffers(module), "weights")
        self._add(map(storages.gradient_of, self.parameters), "gradients")

    def _add_attributes_of_weights(self) -> None:
        """Add ZeRO-3's shards and a quantized weight's scales. ZeRO-2 puts views of its optimizer's state there too."""
        for parameter in self.parameters:
            for name, value in fields(parameter).items():
                self._add(tensors_under(value, 2), "gradients" if _names_gradients(name) else "weights")

    def _add_optimizers(self, zero_optimizers: list[Any]) -> None:
        for optimizer in self.optimizers:
            updated = weights_of(optimizer)  # Any that are no model's are master copies.
            self._add(map(storages.gradient_of, updated), "gradients")
            self._add([*updated, *tensors_under(contents(fields(optimizer).get("state")), 3)], "optimizer")
        for optimizer in zero_optimizers:
            for name, value in fields(optimizer).items():
                if _names_gradients(name) or "fp32" in name:
                    self._add(tensors_under(value, 4), "gradients" if _names_gradients(name) else "optimizer")

    def _add_graphs(self, tensors: list[Any], first_node: int) -> None:
        """Add what autograd has saved, which native operators keep out of Python's sight, and what has a graph."""
        in_graphs = [tensor for tensor in tensors if storages.node_of(tensor) is not None]
        data_sets = self._sizes_without_graph(tensors)
        seen: set[Any] = set()
        for root in in_graphs:
            for node in _new_nodes(storages.node_of(root), seen):
                is_stale = node._sequence_nr() < first_node
                if not is_stale:
                    self.node_names.add(type(node).__name__)
                saved = [part for tensor in _saved_by(node) for part in storages.dense_parts(tensor)]
                # A batch may be a small slice of data that the program keeps on the device.
                saved = [
                    t for t in saved if data_sets.get(storages.storage_of(t)._cdata, 0) < 2 * storages.own_bytes(t)
                ]
                self._add(saved, "activations", root, is_kept=is_stale)
        for tensor in in_graphs:
            self._add([tensor], "activations", is_kept=storages.node_of(tensor)._sequence_nr() < first_node)

    def _sizes_without_graph(self, tensors: list[Any]) -> dict[int, int]:
        """Return, for each storage, the bytes of the largest tensor on it that takes no gradient."""
        sizes: dict[int, int] = {}
        for tensor in tensors:
            for part in () if storages.takes_gradient(tensor) else storages.dense_parts(tensor):
                key = storages.storage_of(part)._cdata
                sizes[key] = max(sizes.get(key, 0), storages.own_bytes(part))
        return sizes


def _classes(places: Iterable[tuple[str, str]]) -> tuple[type, ...]:
    return tuple(kind for module, name in places if (kind := fields(sys.modules.get(module)).get(name)) is not None)


def _is_marked(tensor: Any) -> bool:
    """Return whether torch has marked this tensor as a parameter, as it does a DTensor that is one."""
    return fields(tensor).get("_is_param") is True


def _names_gradients(name: object) -> bool:
    return type(name) is str and any(word in name for word in _GRADIENT_WORDS)


def _place_of(device: Any, tensors: list[Any]) -> Any:
    """Return the device whose tensors count. A backend that has none of its own holds the host's."""
    parts = (part for tensor in tensors for part in storages.dense_parts(tensor))
    return device if any(storages.lies_on(part, device) for part in parts) else torch.device("cpu")


def _weights_and_buffers(module: Any) -> list[Any]:
    return [*own_weights(module).values(), *contents(fields(module).get("_buffers"))]


def _vocabularies(modules: list[Any]) -> set[int]:
    """Return the numbers of words that some embedding has and some head scores, and that no layer takes as input."""

    def sizes(name: str) -> set[int]:
        return {size for module in modules if not children(module) and type(size := stored(module, name)) is int}

    return (sizes("num_embeddings") & sizes("out_features")) - sizes("in_features")


def _new_nodes(root: Any, seen: set[Any]) -> Iterator[Any]:
    waiting = [root]
    while waiting and len(seen) < _MAX_NODES:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node


def _saved_by(node: Any) -> Iterator[Any]:
    """Yield the tensors that a node has saved. Reading `_saved_*` instead would run a checkpointed pass again."""
    if is_a(node, BackwardCFunction):
        yield from tensors_under(fields(node), 2)
    node_class: Any = type(node)
    for name in ("_raw_saved_tensors",) if is_a(node, BackwardCFunction) else _raw_names(node_class):
        try:
            raw = getattr(node, name)
        except RuntimeError:  # Backward has run through this node already.
            continue
        for saved in raw if type(raw) is tuple else (raw,):
            if is_a(data := getattr(saved, "data", None), torch.Tensor):
                yield data


@functools.cache
def _raw_names(node_class: type) -> tuple[str, ...]:
    return tuple(name for name in vars(node_class) if name.startswith("_raw_saved_"))
