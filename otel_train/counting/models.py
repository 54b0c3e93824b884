"""Keeps what is known about each model that has been called, beside the model and never on it."""

import functools
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, contains, is_not, methodcaller
from typing import Any
from weakref import ref

import msgspec

from otel_train import privacy
from otel_train.counting.flops import Cost
from otel_train.counting.layers import (
    all_layers,
    all_weights,
    children,
    holder_of,
    is_adapter,
    is_lazy,
    is_transformers_model,
    own_weights,
    shape_of,
    size_of,
)
from otel_train.counting.settings import settings_of
from otel_train.counting.stock import is_stock
from otel_train.counting.structure import UncountableError, cost_of, head_of, option_of
from otel_train.devices import backends
from otel_train.passive import declares, fields, fields_getter, library_attribute, package_of, stored
from otel_train.signal_safe import WeakMap

_WRAPPERS = {
    **dict.fromkeys(("DistributedDataParallel", "DataParallel", "DeepSpeedEngine"), "module"),
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_VALUES, _TAKES_GRADIENT, _IS_PRESENT = methodcaller("values"), attrgetter("requires_grad"), partial(is_not, None)
_MODULE_IDS = attrgetter("module_ids")
_MIXED_PRECISION = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}
# Rates are for one device.
SPREAD = "one process spreads the model over several devices"
UNCHECKED = "its own code decides what it runs, and that has not been checked against its layers"
NEGLIGIBLE = 0.01  # The share of a model's weights that may go uncounted.


def unwrap(module: Any) -> Any:
    """Return the model inside any wrappers for compiling or for data parallelism."""
    while (name := _WRAPPERS.get(type(module).__name__, "_orig_mod")) in (inner := children(module)):
        module = inner[name]
    return module


class ModelState(msgspec.Struct, gc=False):
    """What can change between two calls of a model with nothing to signal it, as it is at one moment."""

    device: Any
    dtype: str  # The format in which its matmuls run.
    trained: bytes  # A byte for each weight, which is 1 if it takes a gradient.
    is_training: bool


class Model:
    """A torch model's shape and cost, read once and kept until its structure changes."""

    def __init__(self, model: Any) -> None:
        layers, weights = all_layers(model), list(all_weights(model))
        self.module = ref(model)
        self.kind = type(model)  # Sharding gives a model another.
        self.name = type(model).__name__
        self.fields_of = fields_getter(type(model))
        # Not the weights: FSDP2 and .to() put others in their place, and a deleted model's must be freed.
        self._layers = [ref(holder_of(layer)) for layer in layers if own_weights(layer)]
        self._adapter = next((ref(layer) for layer in layers[1:] if is_adapter(layer)), lambda: None)
        self.module_ids = frozenset(map(id, layers))
        self._costs: dict[object, Cost | str] = {}
        self.is_lazy = any(map(is_lazy, weights))
        self.parameters = sum(map(size_of, weights))
        self.is_pretrained = _is_pretrained(model)
        # Whether this is a layer of a pretrained model whose own call was not seen.
        self.is_piece = not self.is_pretrained and model in _owners
        self._is_sharded = library_attribute(model, "_get_fsdp_state") is not None
        whole = next(filter(is_transformers_model, layers)) if self.is_pretrained else model
        config = stored(whole, "config")
        self.trained_sizes: dict[bytes, int] = {}  # By which of the weights take gradients.
        self._source = fields(config).get("_name_or_path")
        self.settings = settings_of(config, layers)
        self._class_name = privacy.public_class_name(type(whole)) or "a model"
        self.pad = option_of(config, "pad_token_id")
        self.has_source = option_of(config, "is_encoder_decoder") is True
        self.is_causal = not self.has_source and (can_generate(whole) or not self.is_pretrained)
        self.has_head = not self.is_pretrained or _has_head(whole)
        # An embedding that is called alone feeds some model, whose call has the tokens.
        self.is_lookup = _is_embedding(model)
        self.takes_tokens = not self.is_lookup and any(map(_is_embedding, layers))
        # A wrapper may call the models in it any number of times, so it is measured through those calls.
        self.is_shell = not self.is_pretrained and any(map(_is_pretrained, layers))
        if self.is_shell and _own_parameters(model) > NEGLIGIBLE * self.parameters:
            mark_parts(model)
        # A model with no storage does no arithmetic, and stands for its structure.
        has_no_storage = all(weight.is_meta for weight in weights)
        self.is_stock = self.is_pretrained and (all(map(is_stock, layers)) or has_no_storage)
        # For any other model: the kinds of call in which a count of operators has agreed with its structure.
        self.checked_calls: set[object] = set()
        self.is_spread = len(set(stored(whole, "hf_device_map", {}).values())) > 1
        self.is_batch_first = all(fields(layer).get("batch_first", True) for layer in layers)
        self.convolves = any(map(_is_convolution, layers))
        self._convolves_mostly = self.convolves and not self.takes_tokens
        self.drops_layers = any(value for name, value in fields(config).items() if name.endswith("layerdrop"))
        self.tensor_ranks = max(map(_tensor_ranks, weights), default=1)

    def state(self) -> ModelState | None:
        """Return how the model is set up at this moment, or None if it has no weights.

        There are hundreds of weights, so no Python runs for each.
        """
        model, layers = self.module(), filter(_IS_PRESENT, map(ref.__call__, self._layers))
        slots = chain.from_iterable(map(_VALUES, map(object.__getattribute__, layers, repeat("_parameters"))))
        if not (weights := list(filter(_IS_PRESENT, slots))):
            return None
        attributes, device = self.fields_of(model), weights[0].device
        if "_original_forward" in attributes or self._is_sharded:
            dtype = self._mixed_precision_dtype(weights[0])
        else:
            dtype = backends.matmul_dtype(device.type, weights[0].dtype, convolves=self._convolves_mostly)
        return ModelState(device, dtype, bytes(map(_TAKES_GRADIENT, weights)), bool(attributes.get("training", True)))

    def count_trained(self, trained: bytes) -> int:
        """Return how many of its parameters take gradients now. `trained` is from its present state."""
        if len(self.trained_sizes) > 16:
            self.trained_sizes.clear()
        self.trained_sizes[trained] = sum(map(size_of, filter(_TAKES_GRADIENT, all_weights(self.module()))))
        return self.trained_sizes[trained]

    @functools.cached_property
    def public_name(self) -> str:
        """Return the hub's id for the model, or the last name of its folder, or else the name of its class."""
        return (type(self._source) is str and privacy.public_model_name(self._source)) or self._class_name

    def _mixed_precision_dtype(self, weight: Any) -> str:
        """Return the format of its matmuls where Accelerate or FSDP may switch another on only inside the call."""
        model, accelerate = self.module(), sys.modules.get("accelerate.state")
        if accelerate and "_original_forward" in fields(model):
            mixed = accelerate.AcceleratorState._shared_state.get("_mixed_precision")
            if mixed in _MIXED_PRECISION:
                return _MIXED_PRECISION[mixed]
        policy = library_attribute(model, "_get_fsdp_state")()._mp_policy if self._is_sharded else None
        dtype = getattr(policy, "param_dtype", None) or weight.dtype
        return backends.matmul_dtype(weight.device.type, dtype, convolves=self._convolves_mostly)

    @property
    def weight(self) -> Any:
        """Return one weight, whose device and dtype stand for all, or None if the model has none."""
        layers = filter(_IS_PRESENT, map(ref.__call__, self._layers))
        return next((weight for layer in layers for weight in own_weights(layer).values()), None)

    def dtype(self) -> str | None:
        """Return the format in which its matmuls run now, or None if it has no weights."""
        return None if (state := self.state()) is None else state.dtype

    def is_negligible_beside(self, parameters: int) -> bool:
        """Return True for a lookup, which does no arithmetic, and for a small head beside a model of this size."""
        is_small = not self.convolves and not self.is_piece and self.parameters <= NEGLIGIBLE * parameters
        return self.is_lookup or is_small

    @property
    def is_part(self) -> bool:
        """Return whether this belongs to a larger model, whose other layers run where we cannot count them."""
        whole = _wholes.get(self.module())
        return whole is not None and whole() is not None

    @property
    def is_reference(self) -> bool:
        """Return whether a PEFT model is standing in for its own reference, as TRL has it do."""
        layer = self._adapter()
        return layer is not None and (layer.disable_adapters or "ref" in layer.active_adapters)

    def cost(self, *, trained: bytes = b"", input_learns: bool = False) -> Cost | str:
        """Return the cost of the model as it is set up now, or the reason that there is none.

        The cost of the backward pass is up to date only if it is given `trained`, from its present state.
        """
        layer = self._adapter()
        adapters = layer is not None and (layer.disable_adapters, layer.merged, *layer.active_adapters)
        key = adapters, trained, input_learns
        if key not in self._costs:
            if len(self._costs) > 16:
                self._costs.clear()
            self._costs[key] = self._read_cost(input_learns)
        return self._costs[key]

    @property
    def doubt(self) -> str | None:
        """Return why the cost should not be believed yet, or None if it may be."""
        return None if self.is_stock or self.checked_calls else UNCHECKED

    def _read_cost(self, input_learns: bool) -> Cost | str:
        model = self.module()
        if self.is_lazy:
            return "the model has lazy layers that have not run yet"
        if "prompt_encoder" in children(model):
            return "the model adds virtual tokens to its input"
        if self.is_spread:
            return SPREAD
        try:
            return cost_of(model, input_learns=input_learns)
        except UncountableError as error:
            return str(error)


def can_generate(model: Any) -> bool:
    """Return whether a Transformers model is one that generates text."""
    return bool(library_attribute(model, "can_generate", bool)())


def _is_pretrained(module: Any) -> bool:
    """Return whether it is a Transformers model, or one of PEFT's wrappers around one."""
    if package_of(type(module)) == "peft":
        return any(map(is_transformers_model, all_layers(module)))
    return is_transformers_model(module)


def _has_head(whole: Any) -> bool:
    """Return whether a Transformers model has a head.

    A bare backbone has the base model's layers as its own, where a model with a head holds the base model.
    """
    return head_of(whole) is not None or stored(whole, "base_model_prefix") in children(whole)


def _is_embedding(layer: Any) -> bool:
    wrapped = children(layer).get("base_layer", children(layer).get("original_module"))  # By PEFT.
    return declares(layer, "num_embeddings") or (wrapped is not None and _is_embedding(wrapped))


def _is_convolution(layer: Any) -> bool:
    return declares(layer, "stride") and any(len(shape_of(weight)) > 2 for weight in all_weights(layer))


def _own_parameters(module: Any) -> int:
    """Return the number of parameters outside any pretrained model. A head tied to one's embedding is included."""
    if _is_pretrained(module):
        return 0
    return sum(map(size_of, own_weights(module).values())) + sum(map(_own_parameters, children(module).values()))


def mark_parts(whole: Any) -> None:
    """Note that the pretrained models inside `whole` are only parts of it."""
    _wholes.update((part, ref(whole)) for part in pretrained_in(whole) if part is not whole)


def note_transformers_model(model: Any) -> None:
    """Remember whose layers these are. A fused loss calls the backbone alone, and applies the head's weight itself."""
    for layer in children(model).values():
        _owners[layer] = ref(model)
        _known.pop(layer, None)
    if can_generate(model):
        mark_parts(model)


def owners_of(layer: Any) -> Iterator[Any]:
    """Yield the pretrained models around a layer, innermost first."""
    while (held := _owners.get(layer)) is not None and (layer := held()) is not None:
        yield layer


def pretrained_in(module: Any) -> list[Any]:
    return list(filter(_is_pretrained, all_layers(module)))


def _tensor_ranks(weight: Any) -> int:
    """Return the number of ranks over which tensor parallelism splits this weight's matmuls."""
    mesh = library_attribute(weight, "device_mesh")
    return int(mesh["tp"].size()) if mesh is not None and "tp" in (mesh.mesh_dim_names or ()) else 1


_known: WeakMap[Model] = WeakMap()
_wholes: WeakMap[ref[Any]] = WeakMap()
_owners: WeakMap[ref[Any]] = WeakMap()


def structure_changed(module: Any) -> None:
    """Forget each model that holds this module, which has gained a layer or a weight, such as an adapter."""
    is_wrapper = type(module).__name__ in _WRAPPERS or id(module) in _known.by_id
    if is_wrapper or any(map(contains, map(_MODULE_IDS, list(_known.by_id.values())), repeat(id(module)))):
        for whole in _known:
            model = _known.get(whole)
            if model is not None and (id(module) in model.module_ids or whole is not model.module()):
                _known.pop(whole, None)


def forget_models() -> None:
    _known.clear()


def known_model(module: Any) -> Model | None:
    """Return what has been learnt of the module so far, if anything. It looks at neither the module nor its weights."""
    return _known.by_id.get(id(module))


def model_with_layers(module: Any) -> Model | None:
    """Return what `model_of` does, or None for a module with no layers and no weights.

    A loss or a transform is often made anew for each call, and is not worth knowing.
    """
    model = _known.by_id.get(id(module))
    if model is not None and not model.is_lazy and type(model.module()) is model.kind:
        return model
    own = fields(module)
    return model_of(module) if own.get("_modules") or own.get("_parameters") or "_actual_script_module" in own else None


def model_of(module: Any) -> Model:
    """Return what is known of the module, or of the model inside it if it is a wrapper."""
    model = _known.get(module)
    if model is None or model.is_lazy or type(model.module()) is not model.kind:
        inner = unwrap(module)
        model = _known[module] = Model(module) if inner is module else model_of(inner)
    return model
