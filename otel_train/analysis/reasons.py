"""Says why two runs differ in speed: the functions that grew, and what was set up differently."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from otel_train import names
from otel_train.analysis.model.causes import Seconds, leading_cause
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.stack_profile import PROGRAMS_OWN
from otel_train.record import stacks
from otel_train.record.breakdown import Part
from otel_train.record.stacks import Code, Stack

_LEAST_EVIDENCE = 0.1  # Sampled seconds.
_MOST = 3  # In a part.
TOKENS = "tokens a step"
_OTHER_WORK = 0.1  # By this share, the tokens of a step differ for more than the draw of the data.


@dataclass
class Growth:
    """A function that takes longer in the second run, where its `code` is."""

    phase: str
    target: str | None
    code: Code
    call: str | None
    seconds: float  # More, in a step.
    library: Code | None = None  # The innermost function of a library that holds most of that, if it is further down.


@dataclass
class Difference:
    """Something that both runs have recorded, and that bears on speed."""

    name: str
    before: object
    after: object


def functions_grown(before: RecordedRun, after: RecordedRun, part: Part, excess: float) -> list[Growth]:
    """Return the functions that each hold a quarter of the part's `excess` seconds.

    An edit moves lines, so functions are matched by name. Older records name a method without its class.
    """
    if not before.stack_profile.sampled:
        return []
    old, new = _seconds(before, part), _seconds(after, part)
    old_sums, new_sums = _by_name(old), _by_name(new)
    left = {stack: s * max(1 - old_sums[_name(stack)] / new_sums[_name(stack)], 0) for stack, s in new.items() if s}
    grown: list[Growth] = []
    while len(grown) < _MOST and (cause := leading_cause(left, at_least=excess / 4)):
        left = {stack: seconds for stack, seconds in left.items() if stack not in cause.stacks}
        if after.stack_profile.evidence(cause.stacks) >= _LEAST_EVIDENCE:
            grown.append(Growth(*part, cause.code, cause.call or None, min(cause.seconds, excess), cause.deeper))
    return grown


def _seconds(run: RecordedRun, part: Part) -> Seconds:
    return run.stack_profile.seconds(part, (stacks.WORKER,)) or run.stack_profile.seconds(part, PROGRAMS_OWN)


def _name(stack: Stack) -> tuple[str, str]:
    return stack.frames[-1].function.rpartition(".")[2], stack.call


def _by_name(seconds: Seconds) -> defaultdict[tuple[str, str], float]:
    sums: defaultdict[tuple[str, str], float] = defaultdict(float)
    for stack, value in seconds.items():
        sums[_name(stack)] += value
    return sums


def differences(before: RecordedRun, after: RecordedRun) -> list[Difference]:
    """Return the settings, versions and sizes that both runs have recorded, and that differ."""
    old, new = _set_up(before), _set_up(after)
    found = [Difference(name, old[name], new[name]) for name in old if name in new and old[name] != new[name]]
    tokens = tokens_a_step(before), tokens_a_step(after)
    if all(tokens) and not math.isclose(*tokens, rel_tol=_OTHER_WORK):
        found.append(Difference(TOKENS, *map(round, tokens)))
    return found


def tokens_a_step(run: RecordedRun) -> float:
    return fmean(step.tokens for step in run.steady)


def _set_up(run: RecordedRun) -> dict[str, object]:
    launch, facts = run.launch, run.measured.facts
    about = facts.about
    settings = {key: value for key, value in about.items() if key.startswith(names.CONFIG_PREFIX)}
    settings.pop(names.UNSET, None)
    unset = facts.listed(names.UNSET) + ["lora_rank"] * (names.ATTENTION in about)  # That was looked for, then.
    hosts = sorted({process.host for process in run.processes if process.host})
    found = {
        "host": ", ".join(hosts[:2]) + (f" and {len(hosts) - 2} more" if len(hosts) > 2 else "") or None,
        "device": launch.device_name or launch.device_type,
        "ranks": launch.world_size,
        "dtype": ", ".join(sorted(facts.dtypes)) or None,
        "model": about.get(names.MODEL_NAME),
        "parameters": about.get(names.PARAMETERS),
        "trained parameters": about.get(names.TRAINED_PARAMETERS),
        **launch.libraries,
        **dict.fromkeys(unset, "none"),
        **{key.removeprefix(names.CONFIG_PREFIX): value for key, value in settings.items()},
    }
    return {name: value for name, value in found.items() if value is not None}
