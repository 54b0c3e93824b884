"""Splits the time before a process's first step into its stages, and names what is left from its stacks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from otel_train import names
from otel_train.analysis.model.causes import Cause, Seconds, leading_cause
from otel_train.analysis.model.step_history import StepHistory
from otel_train.record import stacks
from otel_train.record.history import START

_MAX_NAMED = 4  # Functions, in the time that no stage covers.
_LEAST_NAMED = 0.25  # Seconds.


class StageTime(NamedTuple):
    """The self time of one stage. The time that no stage covers has one for each large function, and one more."""

    stage: str
    seconds: float
    cause: Cause | None = None
    call: str = ""  # The library's function of its longest span.


def stages_of(history: StepHistory) -> list[StageTime]:
    """Return the stages, largest first. They add up to the start-up, and there are none if that is not known."""
    recorded = history.startup.attributes if history.startup else {}
    sampled: defaultdict[str, Seconds] = defaultdict(dict)
    for stack, seconds in stacks.unfold(str(recorded.get(names.STARTUP_STACKS, history.startup_stacks))):
        stage = names.IMPORTS if stack.call == names.IMPORT_CALL else stack.part.target or names.OTHER_STAGE
        sampled[stage][stack] = sampled[stage].get(stack, 0.0) + seconds
    found = []
    for stage, seconds in _totals(history, sum(sampled[names.IMPORTS].values())).items():
        if stage == names.OTHER_STAGE:
            found += _by_function(seconds, sampled[stage])
        elif stage == names.IMPORTS:  # The line that imports is not what makes it slow.
            found.append(StageTime(stage, seconds))
        else:
            call = history.startup_calls.get(stage, (0.0, ""))[1]
            found.append(StageTime(stage, seconds, leading_cause(sampled[stage], at_least=seconds / 2), call))
    return sorted((one for one in found if one.seconds > 0), key=lambda one: -one.seconds)


def _totals(history: StepHistory, imports: float) -> dict[str, float]:
    """Return each stage's seconds. Where no span has them, the first step's stacks tell only the imports apart."""
    if (span := history.startup) is not None:
        keys = [key for key in span.attributes if key.startswith(names.PHASE_SECONDS_PREFIX)]
        return {key.removeprefix(names.PHASE_SECONDS_PREFIX): span.number(key) or 0.0 for key in keys}
    if not history.startup_stacks or not len(history):
        return {}
    whole = float(history[START][0]) - history.began
    return {names.IMPORTS: min(imports, whole), names.OTHER_STAGE: whole - imports}


def _by_function(seconds: float, sampled: Seconds) -> list[StageTime]:
    found: list[StageTime] = []
    while len(found) < _MAX_NAMED and (cause := leading_cause(sampled, at_least=_LEAST_NAMED)):
        found.append(StageTime(names.OTHER_STAGE, min(cause.seconds, seconds), cause))
        seconds -= found[-1].seconds
        sampled = {stack: value for stack, value in sampled.items() if stack not in cause.stacks}
    return [*found, StageTime(names.OTHER_STAGE, seconds)]


def of_ranks(histories: Sequence[StepHistory], leader: StepHistory) -> list[tuple[StepHistory, list[StageTime]]]:
    """Return the stages of each rank that has started beside this one. The rank that waited least comes first."""
    together = (leader.process.attempt, leader.process.process_group)
    peers = [one for one in histories if (one.process.attempt, one.process.process_group) == together]
    found = [(history, stages) for history in peers if (stages := stages_of(history))]
    return sorted(found, key=lambda pair: -sum(one.seconds for one in pair[1] if one.stage not in names.WAITING_STAGES))
