"""Says to whom a module's time is booked, and reads the signs of its work."""

import math
import sys
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from otel_train import names, passive, privacy
from otel_train.counting import graph
from otel_train.counting.layers import children, own_weights, shape_of
from otel_train.counting.structure import UncountableError
from otel_train.record.samples import Code
from otel_train.record.tables import ModuleRow
from otel_train.tape.modules import ModelCalls, Owner

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList)
_MAX_NAME = 80
_COMPILED = "CompiledFunction"


class Owners:
    """The owners in one model's calls: a class of module or a function, inside the class around it."""

    def __init__(self) -> None:
        self.calls = ModelCalls()
        self.outside = Owner(ModuleRow(names.OUTSIDE_MODULES), self.calls)
        self.placed: dict[int, Owner | None] = {}  # The owner around each module, by the module's id.
        self._known: dict[tuple[int, Owner | None], Owner] = {}  # By the id of a class or of a function's code.

    def of_module(self, module: Any, around: Owner | None) -> Owner:
        """Return the module's owner. A mere container, and a class inside itself, are part of what is around them."""
        kind = type(module)
        if (owner := self._known.get((id(kind), around))) is None:
            row = _row_of(module, around)
            if around is not None and (id(kind) in map(id, _CONTAINERS) or row.name == around.row.name):
                owner = around
            self._known[id(kind), around] = owner = owner or Owner(row, self.calls)
        return owner

    def of_function(self, code: CodeType) -> Owner:
        """Return the owner of a function that runs between the models' calls."""
        if (owner := self._known.get((id(code), None))) is None:
            place = _place_of(code)
            row = ModuleRow(place.function, names.OUTSIDE_MODULES, "function", code=place)
            owner = self._known[id(code), None] = Owner(row, self.calls)
        return owner

    def of_node(self, node: Any, maker: Owner) -> Owner:
        """Add the node's work to its owner's, and return that. An autograd function's nodes are its own."""
        owner = maker
        if issubclass(type(node), BackwardCFunction):
            function = type(node)._forward_cls
            if graph.is_checkpoint(node):
                return maker
            if function.__name__ == _COMPILED:
                maker.row.is_compiled = True
            elif passive.package_of(function) != "torch":
                owner = self._of_autograd_function(function, maker)
        _add_work(owner, node)
        return owner

    def _of_autograd_function(self, function: type, maker: Owner) -> Owner:
        if (owner := self._known.get((id(function), maker))) is None:
            inside = names.OUTSIDE_MODULES if maker.row.kind == "function" else maker.row.name
            name, place = _name_of(function, "backward")
            row = ModuleRow(name, inside, "function", code=place)
            owner = self._known[id(function), maker] = Owner(row, maker.model)
        return owner


def _add_work(owner: Owner, node: Any) -> None:
    row = owner.row
    owner.nodes[node._sequence_nr()] += 1
    owner.model.has_backward = True
    shapes = [output.shape for output in node._input_metadata if not output.is_nested_tensor]
    row.elements += sum(map(math.prod, shapes))
    if row.flops is not None and graph.may_have_flops(node):
        try:
            row.flops = row.flops + sum(graph.flops_of(node)) if shapes else None
        except UncountableError:
            row.flops = None


def add_call(owner: Owner, module: Any, args: tuple[Any, ...], *, has_nodes: bool) -> None:
    """Note what a call shows of its work. A layer reads its input, and one with no graph has only its weight."""
    if has_nodes and owner.row.kind != "layer":
        return
    given = args[0] if args and type(args[0]) is torch.Tensor else None
    owner.input_elements += 0 if given is None else given.numel()
    if owner.frozen_flops is not None:
        flops = _flops_from_weight(module, given, is_layer=owner.row.kind == "layer")
        owner.frozen_flops = None if flops is None else owner.frozen_flops + flops


def _flops_from_weight(module: Any, given: torch.Tensor | None, *, is_layer: bool) -> float | None:
    """Return the FLOPs of a call as far as the weights tell, or None if it may have done any amount of work."""
    matrices = {name: shape for name, weight in own_weights(module).items() if len(shape := shape_of(weight)) > 1}
    if not matrices:
        return 0.0 if is_layer else None
    stride, groups = passive.fields(module).get("stride", ()), passive.fields(module).get("groups", 1)
    is_usual = type(stride) is tuple and all(type(number) is int and number > 0 for number in (*stride, groups))
    if given is None or list(matrices) != ["weight"] or not is_usual:
        return None
    if not given.is_floating_point():
        return 0.0  # It looks its rows up.
    # Each input meets a weight for each output and, in a convolution, each place of the kernel.
    outputs, _, *kernel = matrices["weight"]
    return float(2 * given.numel() * outputs * math.prod(kernel) / math.prod(stride) / groups)


def _row_of(module: Any, around: Owner | None) -> ModuleRow:
    inner = children(module).get("_orig_mod", module)  # That is where torch.compile's wrapper has it.
    kind = _unsharded(type(inner))
    name, place = _name_of(kind, "forward")
    is_layer = kind.__module__.startswith("torch.nn.modules.") and not children(inner)
    return ModuleRow(
        name,
        None if around is None else around.row.name,
        "layer" if is_layer else "module",
        is_compiled=inner is not module or passive.fields(module).get("_compiled_call_impl") is not None,
        setting=_slow_path_of(inner, name),
        code=None if passive.package_of(kind) == "torch" else place,
    )


def _unsharded(kind: type) -> type:
    """Return the class that a module had before FSDP2 gave it one with `FSDPModule` as its first base."""
    return kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind


def _name_of(kind: type, method: str) -> tuple[str, Code | None]:
    """Return the class's name, and the place of this method of its. Code that has no file has no name either."""
    found = vars(passive.owner_of(kind, method) or object).get(method)
    found = found.__func__ if type(found) is staticmethod else found
    if type(found) is not FunctionType:
        return kind.__name__[:_MAX_NAME], None
    code = passive.undecorated(found).__code__
    return (kind.__name__[:_MAX_NAME], _place_of(code)) if privacy.has_file(code) else (privacy.NO_FILE, None)


def _place_of(code: CodeType) -> Code:
    function, file, line = privacy.public_place(code, code.co_firstlineno)
    if line and sys.version_info >= (3, 11):
        function = code.co_qualname.rpartition("<locals>.")[2]
    return Code(function, file, line)


def _slow_path_of(module: Any, name: str) -> str | None:
    """Return the known slow path that this module of a Transformers model is on. It falls back to those silently."""
    config = passive.fields(passive.fields(module).get("config"))
    if name.endswith("Experts") and config.get("_experts_implementation_internal") == "eager":
        return names.EAGER_EXPERTS
    if name.endswith("Attention") and config.get("_attn_implementation_internal") == "eager":
        siblings = passive.fields(sys.modules.get(type(module).__module__)).values()
        if any(passive.is_a(one, type) and vars(one).get("_supports_sdpa") is True for one in list(siblings)):
            return names.EAGER_ATTENTION
    return None
