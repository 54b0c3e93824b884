"""Estimates what the layers that have yet to run will allocate, when no pass of the model has finished.

A module that has a twin, of the same class and with weights of the same shapes, takes what that twin was measured to
take. Any other layer is taken to keep one output, whose size follows from the layers before it.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

from otel_train.counting.custom_functions import has_matmul
from otel_train.counting.layers import all_layers, all_weights, children, own_weights, shape_of, size_of, weights_of
from otel_train.memory import storages
from otel_train.memory.census import Census
from otel_train.memory.trail import Trail
from otel_train.memory.workload import Workload
from otel_train.passive import LIBRARIES, contents, function_behind, owner_of, package_of, stored, undecorated

# A module's own code calls functions between its layers, which keep tensors too. These allow for them.
_AROUND_LINEAR_LAYERS, _AROUND_CONVOLUTIONS = 1.75, 1.1
_IN_PLACE_OF_INPUT = ("ReLU", "Tanh", "Sigmoid", "Identity", "Flatten")  # They save their output, or make none.
_UPSAMPLING = (
    "interpolate",
    "upsample",
    "Upsample",
    "ConvTranspose",
    "PixelShuffle",
    "pixel_shuffle",
    "conv_transpose",
)


class UnforeseeableError(Exception):
    """Too little has been seen to say what the pass needs. The message completes "since ..."."""


class Ahead:
    """Adds up the bytes of the layers that have yet to run."""

    def __init__(self, census: Census, workload: Workload, trail: Trail | None, running: Collection[int]) -> None:
        """Walk the model. `running` has the ids of the modules that the error came through.

        With no `trail`, all the layers are ahead.
        """
        self.activations = self.largest = 0.0
        self.has_head = False
        self._census, self._workload, self._running = census, workload, running
        self._entered, self._grown = (trail.entered, trail.grown) if trail else ({}, {})
        self._latest, shape = (trail and trail.latest_layer) or (0, workload.shape)
        layers = {id(layer): layer for layer in census.modules}
        finished = [layers[number] for number in self._grown if number in layers and number not in running]
        self._twins = {
            _signature(twin): twin for twin in finished if children(twin) and any(map(size_of, all_weights(twin)))
        }
        self._begin_at(shape, layers.get(self._latest))
        self._walk(workload.model.module(), is_in_own_code=False)
        for module in _other_models(census, workload) if trail else ():
            self._walk(module, is_in_own_code=False)

    def _begin_at(self, shape: tuple[int, ...], layer: Any) -> None:
        """Split a layer's input into its width, which is its channels or features, and all its other positions."""
        has_channels = self._workload.model.convolves and len(shape) > 2 and stored(layer, "in_features") is None
        is_ids = self._workload.is_tokens and shape == self._workload.shape
        self._width = 1 if is_ids or not shape else shape[1 if has_channels else -1]
        self._positions = math.prod(shape) / max(self._width, 1)

    def _has_run(self, module: Any) -> bool:
        number = id(module)
        is_from_this_call = number in self._entered or number not in self._workload.model.module_ids
        return number in self._grown and is_from_this_call and number not in self._running and number != self._latest

    def _walk(self, module: Any, *, is_in_own_code: bool) -> None:
        if self._has_run(module):
            return
        if not children(module):
            self._add_layer(module, is_in_own_code=is_in_own_code)
        elif (twin := self._twins.get(_signature(module))) is not None:
            self._add_twin(module, twin)
        else:
            self._check(module)
            is_in_own_code |= package_of(owner_of(type(module), "forward")) != "torch"
            if own_weights(module):
                self._add_layer(module, is_in_own_code=True)
            for child in children(module).values():
                self._walk(child, is_in_own_code=is_in_own_code)

    def _add_twin(self, module: Any, twin: Any) -> None:
        grown = self._grown[id(twin)]
        if grown > (casts := cast_bytes(all_weights(twin), self._workload)):
            grown -= casts
        finished = (self._grown[id(child)] for child in children(module).values() if self._has_run(child))
        self.activations += max(grown - sum(size for size in finished if size > 0), 0)

    def _check(self, module: Any) -> None:
        """Add the scores of an attention that has no twin. Raise UnforeseeableError for work that we cannot size."""
        kind = type(module)
        owner = owner_of(kind, "forward")
        forward = function_behind(vars(owner)["forward"]) if owner else None
        code = undecorated(forward).__code__ if forward else None
        if any(word in name for name in (kind.__name__, *(code.co_names if code else ())) for word in _UPSAMPLING):
            raise UnforeseeableError("the layers that had yet to run enlarge their input")
        is_attention = kind.__name__.endswith("Attention")
        if is_attention and (scores := self._workload.scores()) is not None:
            self.activations += scores.saved
            self.largest = max(self.largest, scores.with_gradient)
        elif is_attention or (code and has_matmul(code) and package_of(owner) not in LIBRARIES):
            raise UnforeseeableError(f"no `{kind.__name__}` had run to its end")

    def _add_layer(self, layer: Any, *, is_in_own_code: bool) -> None:
        if not children(layer):
            self._check(layer)
        name, is_convolution = type(layer).__name__, type(stored(layer, "out_channels")) is int
        if stored(layer, "out_features") in self._census.vocabularies:
            self.has_head = True
            return
        self._follow_shape(layer, is_convolution=is_convolution)
        output = self._positions * self._width * self._workload.value_bytes
        self.largest = max(self.largest, output)
        if name in _IN_PLACE_OF_INPUT or stored(layer, "inplace") is True or stored(layer, "p") == 0:
            return
        copies = 2 if "Dropout" in name else 3 if name.startswith("MaxPool") else 1  # With the mask, or the indices.
        has_channels = self._workload.model.convolves and not self._workload.is_tokens and self._is_image
        around = 1 if not is_in_own_code else _AROUND_CONVOLUTIONS if has_channels else _AROUND_LINEAR_LAYERS
        self.activations += copies * around * output

    _is_image = True  # Until a linear layer comes.

    def _follow_shape(self, layer: Any, *, is_convolution: bool) -> None:
        """Move on to the width and the positions of the layer's output."""
        matrices = [shape for weight in own_weights(layer).values() if len(shape := shape_of(weight)) > 1]
        stride = stored(layer, "stride")
        shrinks_by = math.prod(contents(stride)) if type(stride) is tuple else 1
        if type(stride) is int and type(layer).__name__[-2:] in ("1d", "2d", "3d"):
            shrinks_by = stride ** int(type(layer).__name__[-2])
        if is_convolution:  # A shortcut strides beside the main path, not after it. It takes other channels.
            self._positions /= shrinks_by if stored(layer, "in_channels") == self._width else 1
            self._width, self._is_image = stored(layer, "out_channels"), True
        elif matrices:
            inputs = stored(layer, "in_features", self._width)
            if self._is_image and self._workload.model.convolves and inputs > self._width:
                self._positions *= self._width / inputs  # The image has been flattened.
            outputs = (stored(layer, name) for name in ("out_features", "nf", "embedding_dim"))
            self._width = next(
                filter(None, outputs), sum(max(shape[-2:]) * math.prod(shape[:-2]) for shape in matrices)
            )
            self._positions, self._is_image = max(self._positions, self._workload.tokens), False
        elif type(layer).__name__.startswith("Adaptive") and stored(layer, "output_size") in (1, (1, 1)):
            self._positions = self._workload.shape[0]
        else:
            self._positions /= shrinks_by


def cast_bytes(weights: Iterable[Any], workload: Workload) -> int:
    """Return the bytes of the copies that autocast makes of these weights. They do not shrink with the batch."""
    wider = (weight for weight in weights if storages.dtype_of(weight).itemsize > workload.value_bytes)
    return workload.value_bytes * sum(size_of(weight) for weight in wider if len(shape_of(weight)) > 1)


def _signature(module: Any) -> tuple[int, tuple[tuple[int, ...], ...]]:
    return id(type(module)), tuple(map(shape_of, all_weights(module)))


def _other_models(census: Census, workload: Workload) -> list[Any]:
    """Return the largest modules apart from the one that was called, through which its gradients may pass.

    Those are the ones that an optimizer has and, unless the input is tokens, frozen ones, as in a perceptual loss.
    """
    called = workload.model.module_ids
    optimized = {id(weight) for optimizer in census.optimizers for weight in weights_of(optimizer)}
    apart = [module for module in census.modules if all(id(layer) not in called for layer in all_layers(module))]
    inner = {id(child) for module in apart for child in children(module).values()}
    outermost = [module for module in apart if id(module) not in inner and any(map(size_of, all_weights(module)))]
    return [module for module in outermost if not workload.is_tokens or optimized & set(map(id, all_weights(module)))]
