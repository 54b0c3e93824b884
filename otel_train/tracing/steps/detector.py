"""Finds the steps of a hand-written loop, from its optimizers and from the spans that open."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from otel_train.phases import phases_where
from otel_train.signal_safe import WeakMap
from otel_train.tracing.span import Span
from otel_train.tracing.steps.boundaries import Steps

STARTERS = frozenset(phases_where(lambda phase: phase.starts_step))

Group = WeakMap[None]
_NO_OPTIMIZER = ref(set[None]())  # A weak reference that is dead already.


class Detector:
    """Begins a step at the first span that may start one, once a whole group of optimizers has stepped.

    A group is the optimizers that were all created before any of them stepped, such as an actor's and a critic's.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._groups: WeakMap[Group] = WeakMap()
        self._forming = Group()
        # Those that have stepped in an incomplete step, each with the first starter that came after it.
        self._stepped: WeakMap[Span | None] = WeakMap()
        # Gives the optimizer that has made the last step all alone. While only it steps, there is nothing to find.
        self.sole_optimizer: Callable[[], Any] = _NO_OPTIMIZER
        # Of the optimizers that step inside backward, it gives the one that stands for all.
        self.in_backward: Callable[[], Any] = _NO_OPTIMIZER
        self.looks_around_backward = False  # Whether each backward pass may be, or may follow, an update.
        self.has_stepped_in_backward = False  # In the pass that is under way.
        # In a loop with no optimizer: what tells whether an update has followed the latest backward pass, and the first
        # starter since that pass.
        self._has_updated: Callable[[], bool] | None = None
        self._starter: Span | None = None

    def created(self, optimizer: Any) -> None:
        self.sole_optimizer = _NO_OPTIMIZER
        if self._has_updated is not None:  # The passes so far were trials, or another training.
            self.look_for_update()
            self._has_updated = None
            self._steps.end()
        if not self._steps.trainers:
            self._steps.trainings.optimizer_created(optimizer)
        self._join_group(optimizer)

    def _join_group(self, optimizer: Any) -> None:
        if self._steps.detecting and optimizer not in self._groups:
            self._groups[optimizer] = self._forming
            self._forming[optimizer] = None
            if self._steps.trace is None:
                self._steps.expect_step(True)

    def stepping(self, optimizer: Any) -> None:
        """Note that the optimizer is about to step, which may begin a new step. Call it before its span opens."""
        if not self._steps.detecting:
            return
        self._join_group(optimizer)
        group = self._groups[optimizer]
        if self._steps.trace is None or self._steps.is_complete:
            self._begin(None)
        elif optimizer in self._stepped or any(other not in group for other in self._stepped):
            # The group's other optimizers are idle, so the step was over sooner than we could tell.
            earlier = optimizer if optimizer in self._stepped else next(iter(self._stepped))
            for idle in [other for other in self._groups[earlier] if other not in self._stepped]:
                del self._groups[earlier][idle]
            self._begin(self._stepped[earlier])
        group[optimizer] = None

    def stepped(self, optimizer: Any) -> None:
        steps = self._steps
        if steps.trainers or self.sole_optimizer() is optimizer:
            steps.weights_updated(completes_step=True)
            return
        self.sole_optimizer = _NO_OPTIMIZER
        steps.trainings.optimizer_stepped(optimizer)
        steps.weights_updated(completes_step=steps.detecting and self._completes_step(optimizer))

    def steps_in_backward(self, optimizer: Any) -> None:
        """Note an optimizer that a gradient hook has stepped. There may be one for each weight."""
        self.has_stepped_in_backward = self.looks_around_backward = True
        if self.in_backward() is None:
            self.in_backward = ref(optimizer)
        elif optimizer is not self.in_backward() and (group := self._groups.get(optimizer)) is not None:
            group.pop(optimizer, None)

    def expect_update_by_hand(self, has_updated: Callable[[], bool]) -> None:
        """Note the end of a backward pass in a loop that has no optimizer."""
        self._has_updated, self._starter, self.looks_around_backward = has_updated, None, True
        if self._steps.updates:
            self._steps.may_have_updated()
        self._steps.expect_step(True)

    def look_for_update(self) -> None:
        """End the step if the loop has updated its weights. It may show that only after its next forward pass."""
        if self._has_updated is not None and self._has_updated():
            self._has_updated = None
            self._steps.weights_updated(completes_step=True)
            if self._starter is not None:
                self._begin(self._starter)

    def _completes_step(self, optimizer: Any) -> bool:
        """Note that the optimizer has stepped, and return whether all of its group now have."""
        if self._steps.trace is None or self._steps.is_complete:
            return False
        group = self._groups.get(optimizer)
        if group is self._forming:
            self._forming = Group()
        self._stepped[optimizer] = None
        if any(other not in self._stepped for other in group or ()):
            return False
        if group is not None and len(group) == len(self._stepped) == 1:
            self.sole_optimizer = ref(optimizer)
        self._stepped.clear()
        return True

    def starter_opens(self, span: Span, parent: Span | None) -> None:
        """Begin a step if one is due. `span` may start one, and is about to open outside all our phases."""
        # A span of the user's that has only just opened around it belongs to the new step as well.
        step, first = self._steps.trace, None
        while parent is not None and (step is None or parent in step.spans[max(self._steps.updated_at, 1) :]):
            first, parent = parent, parent.parent
        if self._has_updated is not None:
            self.look_for_update()
        if self._steps.is_complete:
            self._steps.begin(since=first)
        elif step is None:
            self._begin(first)
        else:
            for optimizer, starter in self._stepped.items():
                self._stepped[optimizer] = starter or first or span
            self._starter = self._starter or first or span
            self._steps.expect_step(False)

    def _begin(self, since: Span | None) -> None:
        self._stepped.clear()
        self._starter = None
        self._steps.begin(since=since if since and since.trace else None)
