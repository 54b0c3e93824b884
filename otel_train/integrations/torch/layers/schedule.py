"""Chooses the steps whose modules are timed, and the calls in them."""

import math

from otel_train.clock import clock
from otel_train.devices import backends
from otel_train.integrations.torch.layers import functions
from otel_train.integrations.torch.layers.timer import ModuleTimer
from otel_train.tape.modules import Outside, StampedModules
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.trace import Trace

_FIRST_GAP, _LONGEST_GAP = 2, 257  # Steps. The gaps are mostly odd, so as not to fall in step with a cycle.
_PATIENCE = 3  # Steps. Where shapes keep changing, operators are counted in many steps in a row.
_OF_BUDGET, _MOST_SHARE = 0.25, 0.005  # Of the wall clock.
_FREE_SECONDS = 0.1  # Of the default budget's free second.
_MUCH_OUTSIDE = 0.15  # Of a step.
_NO_EVENTS = "that takes the device's events, and this run's timing is `{}`"


class Schedule:
    """Times a training's third step, and then steps that lie ever further apart, while the budget allows it."""

    def __init__(self) -> None:
        self.due_at = -math.inf  # The number of the first step in which `timer_for` has anything to do.
        self.timer: ModuleTimer | None = None  # That of the latest step which was chosen.
        self._gap = 0
        self._began = 0.0
        self._spent = 0.0
        self._outside = Outside()

    def timer_for(self, recorder: Recorder, trace: Trace, *, is_counted: bool) -> ModuleTimer | None:
        """Return the timer for a call of a model that learns, if its step has one.

        Counting operators adds to the times of small ones, so a call that `is_counted` begins none for a few steps.
        """
        assert trace.step is not None
        if self.timer is not None:
            if self.timer.trace is trace:
                return self.timer
            self._put_away(self.timer)
        if not self._gap:
            self._began, self._gap, self.due_at = clock.seconds(), _FIRST_GAP, trace.step + _FIRST_GAP
        if trace.step < self.due_at + _PATIENCE * is_counted:
            return None
        if self._spent > self._allowed_seconds(recorder) or recorder.profiles.capture is not None:
            self._skip_from(trace.step)
            return None
        has_functions = functions.IS_SAFE and self._outside.share >= _MUCH_OUTSIDE
        trace.modules = stamped = StampedModules(self._outside, has_functions)
        if trace.device.timing != "events" and trace.device.type != backends.CPU:
            stamped.why_not = _NO_EVENTS.format(trace.device.timing)
        self.timer, self.due_at = ModuleTimer(recorder, trace, stamped), -math.inf
        return self.timer

    def _put_away(self, timer: ModuleTimer) -> None:
        timer.stop()
        self.timer = None
        self._spent += timer.nanoseconds / 1e9
        self._skip_from(timer.step)

    def _skip_from(self, step: int) -> None:
        self.due_at, self._gap = step + self._gap, min(2 * self._gap - 1, _LONGEST_GAP)

    def _allowed_seconds(self, recorder: Recorder) -> float:
        settings = recorder.settings
        share = min(_OF_BUDGET * settings.budget_percent / 100, _MOST_SHARE)
        has_free_second = settings.budget is None or math.isinf(settings.budget_percent)
        return share * (clock.seconds() - self._began) + _FREE_SECONDS * has_free_second
