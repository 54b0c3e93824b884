"""Notes each moment at which the time passes from one class of module to another.

Forward, that is as a module is entered or left. The numbers of the autograd nodes that it makes meanwhile say which
nodes are its own. Autograd runs nodes by falling number, so backward needs a hook only where the owner changes. A
module that is called during backward is being recomputed.
"""

import contextlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch

from otel_train import faults
from otel_train.clock import clock
from otel_train.counting import graph
from otel_train.devices.clocks import excused
from otel_train.integrations.torch.layers.functions import FunctionWatch
from otel_train.integrations.torch.layers.owners import Owners, add_call
from otel_train.tape.modules import Owner, Pass, StampedModules, Switch
from otel_train.tracing import current
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.trace import Trace

_ENOUGH = 2_000  # Switches, after which a model's further micro-batches go untimed.
_MAX_SWITCHES = 12_000
_TOO_MANY_CALLS = "a step calls them many thousands of times, most often `{}`"
_TOO_MANY_NODES = f"a backward pass has over {graph.MAX_NODES:,} operations, most of them from `{{}}`"
_COMPILED_AUTOGRAD = "backward is compiled as a whole"
_SEVERAL_THREADS = "a backward pass runs on more than one device"
_SITE = "Timing modules"


class Running:
    """Holds the timer that is to be told of each module's call, if there is one. Autograd's thread sees it too."""

    timer: "ModuleTimer | None" = None


running = Running()


class _Entered(NamedTuple):
    owner: Owner
    first_node: int
    before: Owner | None
    was_during: Pass


class _Makers:
    """The owners of one thread's autograd nodes. Each thread numbers its own."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.owners: list[Owner | None] = []

    def from_now(self, owner: Owner | None) -> None:
        self.owners.append(owner)
        self.starts.append(graph.next_node_number())

    def of(self, number: int) -> Owner | None:
        index = bisect_right(self.starts, number) - 1
        return self.owners[index] if index >= 0 else None


class ModuleTimer:
    """Times the modules of one step."""

    def __init__(self, recorder: Recorder, trace: Trace, stamped: StampedModules) -> None:
        self.trace, self.step = trace, trace.step or 0
        self.nanoseconds = 0  # What it has cost.
        self._recorder, self._stamped = recorder, stamped
        self._models: defaultdict[int, Owners] = defaultdict(Owners)
        self._owners: Owners | None = None  # Those of the latest model that was timed.
        self._untimed = Owners().outside  # It has the nodes of calls that were not timed, and gets no row.
        self._has_enough = False
        self._makers: defaultdict[int, _Makers] = defaultdict(_Makers)
        self._entered: list[_Entered] = []
        self._owner: Owner | None = None
        self._during: Pass = "forward"
        self._functions = FunctionWatch(self._function_runs)

    @contextlib.contextmanager
    def model_call(self, module: Any, model_id: int, args: tuple[Any, ...]) -> Iterator[None]:
        """Time the outermost call of a model. What follows it, up to backward, is outside the modules."""
        owners = self._models[model_id]
        if running.timer is not None:
            yield
            return
        self._functions.stop()
        owners.calls.made += 1
        if (owners.calls.timed and self._has_enough) or self._stamped.why_not:
            self._makers[get_ident()].from_now(self._untimed)
            yield
            return
        owners.calls.timed += 1
        self._owners, self._owner, self._has_enough, running.timer = owners, owners.outside, False, self
        self._entered.clear()
        try:
            has_entered = self.enter(module)
            yield
            if has_entered:
                self.leave(module, args)
            if self._stamped.has_functions:
                self._functions.start()
        finally:
            running.timer = None

    @never_compiled
    def enter(self, module: Any) -> bool:
        """Note that a module is about to run, and return whether `leave` is to be told when it has."""
        began = clock.nanoseconds()
        try:
            if self._owners is None or not self._may_switch():
                return False
            during: Pass = "forward" if self._during == "forward" else "recompute"
            if self._entered or during == "forward":
                around = self._owners.placed[id(module)] = self._entered[-1].owner if self._entered else None
            else:  # A recomputed module is taken to be where it was in forward.
                around = self._owners.placed.get(id(module))
            owner = self._owners.of_module(module, around)
            self._entered.append(_Entered(owner, graph.next_node_number(), self._owner, self._during))
            if (owner, during) != (self._owner, self._during):
                owner.row.calls += during == "forward"
                self._switch(began, owner, during)
        except Exception as error:
            self._fail(error)
            return False
        return True

    @never_compiled
    def leave(self, module: Any, args: tuple[Any, ...]) -> None:
        """Note that the module which was entered last has returned or raised."""
        began = clock.nanoseconds()
        try:
            owner, first_node, before, was_during = self._entered.pop()
            if self._during == "forward":
                with torch._C.DisableTorchFunction():
                    add_call(owner, module, args, has_nodes=graph.next_node_number() > first_node)
            if (before, was_during) != (self._owner, self._during) and self._may_switch():
                self._switch(began, before, was_during)
        except Exception as error:
            self._fail(error)

    @contextlib.contextmanager
    def backward(self, outputs: Sequence[Any]) -> Iterator[None]:
        """Time a backward pass from these tensors. Re-entrant checkpointing runs one inside another."""
        self._functions.stop()
        is_wanted = not self._has_enough or not all(owners.calls.has_backward for owners in self._models.values())
        is_nested, before = self._during != "forward", self._owner
        if self._owners is None or not (is_wanted or is_nested) or self._stamped.why_not:
            yield
            return
        began, handles = clock.nanoseconds(), list[Any]()
        try:
            graph.with_collector_paused(self._hook_nodes, self._owners, outputs, handles)
        except Exception as error:
            self._fail(error)
        try:
            running.timer = self
            self._switch(began, before if is_nested else self._owners.outside, "backward")
            yield
        finally:
            began = clock.nanoseconds()
            for handle in handles:
                handle.remove()
            self._switch(began, before if is_nested else None, "backward" if is_nested else "forward")
            if not is_nested:
                running.timer = None
                self._has_enough = len(self._stamped.switches) >= _ENOUGH

    def _hook_nodes(self, owners: Owners, outputs: Sequence[Any], handles: list[Any]) -> None:
        """Hook each node that has another owner than the node which runs before it, and add the hooks' handles."""
        makers = self._makers[get_ident()]
        if graph.compiles_backward():
            self._stamped.why_not = _COMPILED_AUTOGRAD
            return
        if len(nodes := graph.nodes_behind(outputs)) > graph.MAX_NODES:
            made = Counter(makers.of(node._sequence_nr()) or owners.outside for node in nodes)
            self._stamped.why_not = _TOO_MANY_NODES.format(made.most_common(1)[0][0].row.name)
            return
        # A weight's gradient is added up as soon as it is there, so that is part of the node before.
        numbered = {node._sequence_nr(): node for node in nodes if type(node).__name__ != "AccumulateGrad"}
        previous = None
        for number in sorted(numbered, reverse=True):
            owner = owners.of_node(numbered[number], makers.of(number) or owners.outside)
            if owner is not previous:
                handles.append(_hook_first(numbered[number], partial(self._node_runs, owner)))
                previous = owner

    @never_compiled
    def _node_runs(self, owner: Owner, gradients: object) -> None:
        began = clock.nanoseconds()
        try:
            if running.timer is self and not self._entered:
                if self._recorder.timing.autograd_thread is None:
                    self._recorder.autograd_runs_here()
                if self._recorder.timing.autograd_thread != get_ident():  # Autograd has a thread for each device.
                    self.give_up(_SEVERAL_THREADS)
                if self._may_switch():
                    self._switch(began, owner, "backward")
        except Exception as error:
            self._fail(error)

    def _function_runs(self, began: int, code: Any) -> bool:
        """Book what follows to a function between the models' calls. Return False if no more need be followed."""
        if self._owners is None or self.trace.closed or not self._may_switch():
            return False
        if (owner := self._owners.outside if code is None else self._owners.of_function(code)) is not self._owner:
            self._switch(began, owner, "forward")
        return True

    def _may_switch(self) -> bool:
        """Return whether this thread is the one that has the device, and the step has room for another switch."""
        timing, stamped = self._recorder.timing, self._stamped
        is_forked = current.recorder is not self._recorder
        if is_forked or get_ident() != (timing.autograd_thread or timing.thread) or stamped.why_not:
            return False
        if len(stamped.switches) >= _MAX_SWITCHES:
            owners = Counter(switch.owner.row.name for switch in stamped.switches if switch.owner)
            stamped.why_not = _TOO_MANY_CALLS.format(owners.most_common(1)[0][0])
        return not stamped.why_not

    def _switch(self, began: int, owner: Owner | None, during: Pass) -> None:
        self._owner, self._during, device = owner, during, self.trace.device
        self._makers[get_ident()].from_now(owner)
        was_excused = excused.nanoseconds
        mark = None if device.clock is None else device.mark()
        ended = clock.nanoseconds()
        self._stamped.switches.append(Switch(began, ended, mark, owner, during))
        # Assembly takes this time out of the step, so a hook around us must not be charged for it as well.
        cost = max(ended - began - (excused.nanoseconds - was_excused), 0)
        excused.nanoseconds += cost
        self.nanoseconds += cost
        self._recorder.session.hooks.nanoseconds += cost

    def _fail(self, error: Exception) -> None:
        faults.report(_SITE, error)
        self.give_up("timing them has failed")

    def give_up(self, reason: str) -> None:
        """Leave this step without a table, since it would be wrong."""
        self._stamped.why_not = reason

    def stop(self) -> None:
        """End the timing, since its step is over."""
        self._functions.stop()
        running.timer = None


def _hook_first(node: Any, hook: Callable[[object], None]) -> Any:
    """Have the hook run before the node and before its other hooks, which are its owner's work. Return the handle."""
    handle = node.register_prehook(hook)
    hooks = handle.hooks_dict_ref()
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle
