"""Adds up the FLOPs of torch's functions as a model calls them. It keeps no tensor, and changes no result.

It is a torch function mode, which is told of each call made from Python. Whatever suggests work that the mode cannot
see ends the count, and so does the count's own cost.
"""

import functools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from otel_train import passive
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.counting.layers import own_weights
from otel_train.counting.models import NEGLIGIBLE
from otel_train.counting.operators import FORMULAS, UNCOUNTED, most_flops_of, multiplies_matrices
from otel_train.counting.structure import UncountableError
from otel_train.faults import pass_on_interruption
from otel_train.integrations.torch_state import thread
from otel_train.signal_safe import IgnoredWarnings
from otel_train.tracing.eager import never_compiled

COMPILED = "compiled code hides its operators"
TOO_COSTLY = "counting a step's operators would hold the step up"

_MAX_NANOSECONDS = 70_000_000  # In a step. Walking the graph of the last micro-batch comes on top.
_DETOUR_NANOSECONDS = 2_000  # The least that a call's way into the mode takes. It is in torch, where we cannot time it.
_DYNAMO = "torch._dynamo.eval_frame"
_EXPORTS = ("numpy", "data_ptr", "__dlpack__")
_LIGHT_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional", "c10d_functional", "fsdp", "torchvision")


class Noted:
    """What one call of a function will cost in backward."""

    def __init__(self, backward_flops: int) -> None:
        self.backward_flops = backward_flops


class OperatorCounter(TorchFunctionMode):  # type: ignore[misc]
    """Counts for one step. It is in force from `enter` to `leave`, which go around each call of a model."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # Of forward passes, so far.
        self.noted: graph.NodeRanges[Noted] = graph.NodeRanges()
        self.obstacle: str | None = None  # Once there is one, the counts are worthless.
        self.running = ""  # The name of the function that it is passing on.
        self._calls = 0
        self._timed_nanoseconds = 0
        self._unread: dict[int, int] = {}  # The sizes of frozen matrices whose layers have run, by id.
        self._matrix_sizes = 0
        self._left_out: Counter[str] = Counter()  # The most FLOPs that each function with no formula can have taken.
        self._swaps: list[tuple[Any, str, Any]] = []
        # A warning names the line that called torch, which is now one of ours. The first step has shown it already.
        self._warnings = IgnoredWarnings(rf"{__name__}|torch\.overrides|torch\.nn\.functional")

    @property
    def nanoseconds(self) -> int:
        """What counting has cost so far."""
        return self._timed_nanoseconds + self._calls * _DETOUR_NANOSECONDS

    @property
    def is_over_budget(self) -> bool:
        return self.nanoseconds > _MAX_NANOSECONDS

    def add_cost(self, nanoseconds: int) -> None:
        self._timed_nanoseconds += nanoseconds

    def enter(self) -> None:
        if any(frame.f_globals.get("__name__") == _DYNAMO for frame, _ in traceback.walk_stack(sys._getframe())):
            self.obstacle = COMPILED
        if self.obstacle is not None:
            return
        thread.counter = self
        self._warnings.begin()
        self._swap(torch.overrides, "has_torch_function", self._unseen_by)
        self._swap(torch.cuda.CUDAGraph, "replay", self._before_replay)
        if (dynamo := sys.modules.get(_DYNAMO)) is not None:
            self._swap(dynamo, "_callback_from_stance", self._before_compiled_code)
        torch._C._push_on_torch_function_stack(self)

    def leave(self) -> None:
        """Undo all that `enter` did. It may be called again, as after a signal's handler has interrupted it."""
        is_off = self._come_off_the_stack() or not self.running
        while self._swaps:
            setattr(*self._swaps[-1])
            del self._swaps[-1]
        self._warnings.end()
        if is_off:
            thread.counter = None

    def call_ended(self) -> None:
        self.running = ""
        self.leave()
        if sys.getprofile() == self._leave_once_back:
            sys.setprofile(None)
        if sum(self._unread.values()) > NEGLIGIBLE * self._matrix_sizes:
            self.obstacle = self.obstacle or "a layer ran without passing its weights to any of torch's functions"
        if self._left_out.total() > NEGLIGIBLE * self.flops:
            self.obstacle = self.obstacle or f"there is no formula for `{self._left_out.most_common()[0][0]}`"
        self._unread, self._matrix_sizes = {}, 0

    @never_compiled
    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self.leave()
        # torch takes a mode off its stack for the length of a call, and then puts it back.
        if self.running and sys.getprofile() is None:
            sys.setprofile(self._leave_once_back)

    def _leave_once_back(self, *event: object) -> None:
        if self._come_off_the_stack():
            thread.counter = None
            sys.setprofile(None)

    def _come_off_the_stack(self) -> bool:
        """Return whether it was there. Modes that the model has entered since stay as they are."""
        modes = [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]
        position = next((index for index, mode in enumerate(modes) if mode is self), None)
        if position is None:
            return False
        for _ in modes[position:]:
            torch._C._pop_torch_function_stack()
        for mode in modes[position + 1 :]:
            torch._C._push_on_torch_function_stack(mode)
        return True

    def _swap(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        self._swaps.append((owner, name, original))
        setattr(owner, name, wrap(original))

    def _unseen_by(self, has_torch_function: Any) -> Any:
        """torch's attention layers ask this. Told of a mode, they leave their fast path, and their results change."""

        def as_if_absent(values: Any) -> Any:
            was_there = self._come_off_the_stack()
            answer = has_torch_function(values)
            if was_there:
                torch._C._push_on_torch_function_stack(self)
            return answer

        return as_if_absent

    def _before_replay(self, replay: Any) -> Any:
        def giving_up(cuda_graph: Any) -> Any:
            if thread.counter is self:
                self.give_up("a CUDA graph hides its operators")
            return replay(cuda_graph)

        return giving_up

    def _before_compiled_code(self, callback_from_stance: Any) -> Any:
        """Dynamo asks this as it enters compiled code, which under a mode it would compile again."""

        def giving_up(callback: Any) -> Any:
            if callback is not None and thread.counter is self:
                self.give_up(COMPILED)
            return callback_from_stance(callback)

        return giving_up

    def layer_runs(self, layer: Any) -> None:
        """A frozen layer leaves no node in the graph, so the evidence for it is that torch reads its weights."""
        if self.obstacle is not None or passive.is_a(layer, torch.jit.ScriptModule):
            self.give_up("TorchScript hides its operators")
            return
        for weight in own_weights(layer).values():
            if type(weight) is torch.nn.Parameter and sum(side > 1 for side in weight.shape) > 1:
                self._matrix_sizes += weight.numel()
                if not (weight.requires_grad and torch.is_grad_enabled()):
                    self._unread[id(weight)] = weight.numel()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.running = name = getattr(function, "__name__", "")
        kind: Any = type(function)
        is_of_interest = self.obstacle is None and (self._unread or _is_of_interest(name, kind))
        first_node = graph.next_node_number() if is_of_interest else 0
        try:
            result = function(*args, **kwargs)
            self._calls += 1
            if is_of_interest:
                self._look_at(function, args, kwargs, result, first_node)
            if not self._calls % 256 and self.is_over_budget:
                self.give_up(TOO_COSTLY)
        finally:
            self.running = ""
        return result

    def _look_at(self, function: Any, args: Any, kwargs: Any, result: Any, first_node: int) -> None:
        began = clock.nanoseconds()
        try:
            with torch._C.DisableTorchFunction():
                self._count(function, args, kwargs, result, first_node)
        except UncountableError as error:
            self.give_up(str(error))
        except Exception as error:
            pass_on_interruption(error)
            self.give_up(f"the formula for `{self.running}` does not fit its arguments")
        self._timed_nanoseconds += clock.nanoseconds() - began

    def _count(self, function: Any, args: Any, kwargs: Any, result: Any, first_node: int) -> None:
        name = self.running
        if self._unread and _has_a_tensor(result):
            for operand in _flattened([*args, *kwargs.values()]):
                self._unread.pop(id(operand), None)
        if passive.is_a(function, _OPERATOR_TYPES):
            name = _name_of_operator(function)
        if (formula := FORMULAS.get(name)) is not None:
            flops = formula(result, *args, **kwargs)
            self.flops += flops.forward
            self.noted.add(first_node, graph.next_node_number(), Noted(flops.backward))
        elif UNCOUNTED.fullmatch(name):
            self._left_out[name] += most_flops_of(result, *args, **kwargs)
        elif name in _EXPORTS and _leaves_torch(name, args[0]):
            raise UncountableError(f"the model hands its tensors to code outside torch, by `{name}`")
        elif _is_heavy(name):
            raise UncountableError(f"there is no formula for `{name[:80]}`")


_OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_is_heavy = functools.lru_cache(maxsize=4096)(multiplies_matrices)


@functools.lru_cache(maxsize=4096)
def _is_of_interest(name: str, kind: Any) -> bool:
    is_work = name in FORMULAS or multiplies_matrices(name) or UNCOUNTED.fullmatch(name) is not None
    return is_work or name in _EXPORTS or issubclass(kind, _OPERATOR_TYPES)


def _name_of_operator(operator: Any) -> str:
    """Return the name of one of `torch.ops`. Raise UncountableError for one that some other library has added."""
    namespace, _, name = str(operator).partition(".")
    if namespace not in _LIGHT_NAMESPACES:
        raise UncountableError(f"we cannot see into the operator `{str(operator)[:80]}`")
    return name.partition(".")[0]


def _leaves_torch(export: str, tensor: Any) -> bool:
    """Return whether a matrix is handed to another library. Sharding, in torch itself, only compares addresses."""
    frames = traceback.walk_stack(sys._getframe())
    caller = next(name for frame, _ in frames if (name := str(frame.f_globals.get("__name__"))) != __name__)
    is_sharding = export == "data_ptr" and caller.startswith(("torch.", "deepspeed."))
    return bool(tensor.is_floating_point()) and tensor.ndim > 1 and not is_sharding


def _flattened(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) in (list, tuple) else (value,))]


def _has_a_tensor(result: Any) -> bool:
    return any(passive.is_a(item, torch.Tensor) for item in _flattened([result]))
