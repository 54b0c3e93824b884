"""Chooses the steps that keep their detail under OTEL_TRAIN_BUDGET. The others are only counted and timed."""

import math
from collections.abc import Callable

from otel_train.clock import clock
from otel_train.record import pace
from otel_train.session import identity
from otel_train.settings import Settings

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no cycle.
_WARM_UP, _FIRST_BLOCK, _LONGEST_BLOCK = 4, 16, 256  # Steps.
_SHORTEST_WINDOW = 2.0  # Seconds. Export works in bursts, so a shorter time says little of its cost.
_LEAST = 1 / 200
_MARGIN = 0.85  # For what tracing costs and cannot time, such as the caches that it empties.
# Unless the user has chosen a budget, it starts after this much cost, and spares steps of about 100 ms or more.
_FREE_SECONDS, _LONG_STEP = 1.0, 0.09


class Pace:
    """The usual length of a step. One that takes much longer keeps a span of its own, and gets more stack samples."""

    def __init__(self) -> None:
        self.usual = 0.0  # Seconds.
        self.late_after = 0  # Nanoseconds.
        self._steps = 0

    def step_took(self, nanoseconds: int) -> None:
        self._steps += 1
        weight = 1 if self._steps <= _WARM_UP else 1 / 50 if nanoseconds > self.late_after else 1 / 4
        self.usual += weight * (nanoseconds / 1e9 - self.usual)
        self.late_after = int(1e9 * (pace.TIMES_USUAL * self.usual + pace.LEAST_SECONDS))


class Budget:
    """Sets the share of steps with detail anew for each block of steps, by what tracing has lately cost."""

    def __init__(self, settings: Settings, cost: Callable[[], float], pace: Pace) -> None:
        """`cost` returns the seconds that tracing has taken so far."""
        self._allowed = settings.budget_percent / 100
        self._is_default = settings.budget is None
        self._whole_cost, self._set_aside = cost, 0.0
        self._pace = pace
        self._share = 1.0
        self._blocks = 0
        self._block_ends = math.inf if math.isinf(self._allowed) else _FIRST_BLOCK
        self._start = self._window = 0.0, 0.0  # The time and the cost, after warm-up and at the last reckoning.

    def set_aside(self, seconds: float) -> None:
        """Leave out a cost that has an allowance of its own, and that fewer steps with detail would not lower."""
        self._set_aside += seconds

    def _cost(self) -> float:
        return self._whole_cost() - self._set_aside

    def steps_without_detail(self, ordinal: int, number: int, job: str) -> int:
        """Return how many steps in a row go without detail, from the one that is beginning. It is 0 if that has it.

        `ordinal` counts the steps that the process has begun. All the ranks of a `job` get the same answer.
        """
        usual = self._pace.usual if self._is_default else 0.0
        if ordinal == _WARM_UP:
            self._start = self._window = clock.seconds(), self._cost()
        elif ordinal >= self._block_ends:
            self._block_ends, self._blocks = ordinal + min(ordinal, _LONGEST_BLOCK), self._blocks + 1
            if usual < 2 * _LONG_STEP:  # With longer steps every rank keeps its detail, and none need ask the others.
                proposal = str(self._affordable_share(ordinal))
                self._share = float(identity.agree_in_turn(f"otel_train/{job}/detail", self._blocks, proposal))
        if usual >= _LONG_STEP:
            return 0
        steps, rest_of_block = 0, self._block_ends - ordinal
        while steps < rest_of_block and (number + steps) * _GOLDEN % 1 >= self._share:
            steps += 1
        return steps

    def _affordable_share(self, ordinal: int) -> float:
        """Return the share of steps that can have detail in the next block."""
        now, cost = clock.seconds(), self._cost()
        seconds, spent = now - self._window[0], cost - self._window[1]
        if seconds < _SHORTEST_WINDOW and ordinal > _LONGEST_BLOCK and self._share < 1:
            return self._share
        self._window = now, cost
        seconds_in_all, spent_in_all = now - self._start[0], cost - self._start[1]
        if self._is_default and spent_in_all < _FREE_SECONDS:
            return 1.0
        allowed = _MARGIN * self._allowed * seconds
        if self._is_default and spent_in_all > self._allowed * seconds_in_all:
            allowed /= 2  # Until the free second has been made up for.
        return min(max(self._share * allowed / max(spent, allowed / 2), _LEAST), 1.0)
