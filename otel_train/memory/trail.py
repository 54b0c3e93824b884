"""Reads the allocator all through one forward and backward pass, to find its peak without resetting torch's.

A reading is taken as each module is entered and left, and after each of autograd's nodes. At that moment the node's
saved tensors, its incoming gradients and its results are all alive.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from threading import get_ident
from typing import Any

import torch

from otel_train import faults
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.devices.allocator import Allocator
from otel_train.memory import storages
from otel_train.memory.census import Census
from otel_train.passive import fields, is_a
from otel_train.record.memory import Kind

_MAX_CALLS = 5_000  # Of modules. Any more get no reading.
_MAX_NODES, _FIRST_NODES = 2_000, 200  # In a larger graph, only the first and a sample of the others get a hook.
_RECOUNT_AT = 1.01  # The kinds are counted anew each time that the peak has grown by this factor.
_SITE = "Following memory through a pass"


class Trail:
    """The readings of one pass. Modules are known by their ids."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator, self._thread = allocator, get_ident()
        self._last = allocator.read()
        self.nanoseconds = 0  # What it has cost.
        self.highest = self._last.allocated
        self.entered: dict[int, int] = {}  # In the latest call of a model: the bytes allocated at each entry.
        self.grown: dict[int, int] = {}  # The bytes that each module has left behind, in the order of their return.
        self.latest_layer: tuple[int, tuple[int, ...]] | None = None  # One with no layers, and the shape of its input.
        self.has_repeats = False  # Whether a layer with weights ran twice in one call, or a model ran again and again.
        self.is_cut_short = False
        self.checkpoints = Counter[int]()  # All that was allocated inside each, which bounds what it would save.
        self.recomputed = 0
        self.kinds_in_backward: Counter[Kind] | None = None  # At the peak, if that is there. They may fall short.
        self._calls, self._model_calls = 0, Counter[int]()
        self._checkpoint: int | None = None
        self._survivors: Survivors | None = None
        self._depth = self._entered_at = self._just_recomputed = self._counted_at = 0
        self._has_node_run = False

    def call_begins(self, model: Any) -> None:
        self._model_calls[id(model)] += 1
        self.has_repeats |= self._model_calls[id(model)] > 2
        self.entered.clear()

    def enter(self, module: Any, args: tuple[Any, ...]) -> None:
        """Note that a module is about to run."""
        self._guarded(self._enter, module, args)

    def leave(self, module: Any) -> None:
        """Note that a module has returned or raised."""
        self._guarded(self._leave, module)

    def _guarded(self, note: Any, *args: Any) -> None:
        if self.is_cut_short or (self._survivors is None and get_ident() != self._thread):
            return
        began = clock.nanoseconds()
        try:
            with torch._C.DisableTorchFunction():
                note(*args)
        except Exception as error:
            self.is_cut_short = True
            faults.report(_SITE, error)
        self.nanoseconds += clock.nanoseconds() - began

    def _enter(self, module: Any, args: tuple[Any, ...]) -> None:
        allocated = self._read()
        if self._survivors is not None:  # A module that runs during backward is being recomputed.
            self._entered_at, self._depth = self._entered_at if self._depth else allocated, self._depth + 1
            return
        self._calls += 1
        self.is_cut_short = self._calls > _MAX_CALLS
        own = fields(module)
        self.has_repeats |= id(module) in self.entered and bool(own.get("_parameters")) and "in_features" in own
        self.entered[id(module)] = allocated
        if not own.get("_modules") and args and is_a(args[0], torch.Tensor) and not args[0].is_nested:
            self.latest_layer = id(module), tuple(storages.shape_of(args[0]))

    def _leave(self, module: Any) -> None:
        allocated = self._read()
        if self._survivors is None:
            self.grown[id(module)] = allocated - self.entered.get(id(module), allocated)
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            made = max(allocated - self._entered_at, 0)
            self._just_recomputed = made + (0 if self._has_node_run else self._just_recomputed)
            self.recomputed, self._has_node_run = self.recomputed + made, False

    def _read(self, in_flight: Sequence[Any] = ()) -> int:
        """Take a reading, and return the bytes that are allocated. `in_flight` are the gradients of a node."""
        last, now = self._last, self._allocator.read()
        self._last, before, self._checkpoint = now, self._checkpoint, None if self._survivors else _checkpoint()
        if before is not None and before == self._checkpoint:
            self.checkpoints[before] += now.ever - last.ever
        level = now.peak if now.peak > last.peak else now.allocated  # A new record is exact, between readings too.
        if level > self.highest:
            self.highest = level
            if self._survivors is not None and level > _RECOUNT_AT * self._counted_at:
                self._counted_at = level
                self.kinds_in_backward = kinds = self._survivors.by_kind(in_flight)
                recomputed = now.allocated - self._entered_at if self._depth else self._just_recomputed
                kinds["activations"] += max(min(recomputed, level - kinds.total()), 0)
        return now.allocated

    @contextlib.contextmanager
    def backward(self, outputs: Sequence[Any], survivors: "Survivors") -> Iterator[None]:
        """Follow the backward pass from these tensors."""
        handles: list[Any] = []
        self._guarded(self._read)
        self._survivors, self.is_cut_short = survivors, False
        try:
            graph.with_collector_paused(self._hook_nodes, outputs, handles)
            yield
            self._guarded(self._read)
        finally:
            self._survivors = None
            for handle in handles:
                handle.remove()

    def _hook_nodes(self, outputs: Sequence[Any], handles: list[Any]) -> None:
        if graph.compiles_backward():
            return
        nodes = [node for node in graph.nodes_behind(outputs) if type(node).__name__ != "AccumulateGrad"]
        for node in (*nodes[:_FIRST_NODES], *nodes[_FIRST_NODES :: len(nodes) // _MAX_NODES + 1]):
            handles.append(node.register_hook(self.node_ran))

    def node_ran(self, results: Sequence[Any], incoming: Sequence[Any]) -> None:
        self._has_node_run = True
        self._guarded(self._read, (*results, *incoming))


class Survivors:
    """Tells what is left of a census's storages as backward frees them, and what gradients have come since."""

    def __init__(self, census: Census, hidden: int) -> None:
        """`hidden` is the bytes that were allocated before the pass, and that the census could not find."""
        self._blocks = {key: (weakref.ref(block.storage), block.kind) for key, block in census.blocks.items()}
        self._trained = [weight for weight in census.parameters if storages.takes_gradient(weight)]
        self._place, self._vocabularies, self._hidden = census.place, census.vocabularies, hidden + census.given_back

    def by_kind(self, in_flight: Sequence[Any]) -> Counter[Kind]:
        alive = {key: (storage, kind) for key, (held, kind) in self._blocks.items() if (storage := held()) is not None}
        wide = [one for one in in_flight if one is not None and self._is_wide(storages.shape_of(one))]
        found: tuple[tuple[Kind, Any], ...] = ("gradients", map(storages.gradient_of, self._trained)), ("logits", wide)
        for kind, tensors in found:
            for part in (part for tensor in tensors if tensor is not None for part in storages.dense_parts(tensor)):
                if storages.lies_on(part, self._place):
                    alive.setdefault((storage := storages.storage_of(part))._cdata, (storage, kind))
        kinds = Counter[Kind]({"other": self._hidden})
        for storage, kind in alive.values():
            kinds[kind] += storages.allocated_size(storage)
        return kinds

    def _is_wide(self, shape: Sequence[int]) -> bool:
        return len(shape) > 1 and shape[-1] in self._vocabularies


def _checkpoint() -> int | None:
    """Return a number for the checkpoint whose forward pass this thread is in, or None."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return graph.next_node_number()  # It is inside an autograd function, as a re-entrant checkpoint is.
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    hooks = top_hooks and top_hooks(True)
    is_checkpoint = hooks and type(hooks[1]) is type(_checkpoint) and hooks[1].__module__ == "torch.utils.checkpoint"
    return id(hooks[1]) if hooks and is_checkpoint else None
