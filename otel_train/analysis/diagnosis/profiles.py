"""Findings from a device profile. They are of the kinds that a run has, and in the same words."""

import re
from collections.abc import Iterator

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis import advice, price
from otel_train.analysis.diagnosis.finding import Finding, cost
from otel_train.analysis.model.device_profile import IN_OPERATORS, IN_PYTHON, DeviceProfile, Events, Kind
from otel_train.analysis.model.intervals import Intervals
from otel_train.phases import phase_named
from otel_train.record.samples import Code

_SHARE = 0.15
_LAUNCH_SHARE = 0.2  # A profile has the idle time itself, where a run's marks give a ceiling.
_LONG_GAP = 0.002  # Seconds. A shorter one is the time between two launches.
_AFTER_A_READ = 0.005  # Seconds, for which the host is taken to be making up for one.
_MANY_READS = 4  # In a step.
_CANDIDATES = 200
_FUNCTION = re.compile(r"(.+)\((\d+)\): (.+)")
_NO_STACKS = "Profile with with_stack=True, or run the job with OTEL_TRAIN=1, to see the function."


def findings(profile: DeviceProfile) -> list[Finding]:
    """Return the findings, largest first. No idle second is in two of them."""
    return sorted(_found_in(profile) if len(profile.activity) else (), key=lambda finding: -(finding.seconds or 0))


def _found_in(profile: DeviceProfile) -> Iterator[Finding]:
    least, for_data = _SHARE * profile.whole.total, profile.idle & profile.in_phase(names.DATA)
    if for_data.total >= least > 0:
        summary = f"The device waits {_in_words(profile, for_data)} for data."
        remedy = phase_named(names.DATA).advice
        if len(profile.host.named(lambda name: "_SingleProcessDataLoaderIter" in name)):
            remedy += f" {advice.USE_WORKERS}"
        yield _finding(profile, for_data, "data_starvation", summary, remedy, phase=names.DATA)
    if (exposed := profile.exposed_communication & profile.whole).total >= least > 0:
        summary = (
            f"The device spends {_in_words(profile, exposed)} in collectives, with no other kernel beside them. "
            "Part of that may be waiting for a slower rank."
        )
        yield _finding(profile, exposed, "communication", summary, phase_named(names.WAIT).advice, phase=names.WAIT)
    idle = profile.idle - for_data
    long_gaps = idle & profile.idle.where(profile.idle.lengths >= _LONG_GAP)
    if long_gaps.total >= least > 0:
        yield _in_host_code(profile, long_gaps)
    idle -= long_gaps
    after_reads = idle & Intervals(profile.syncs.ends, profile.syncs.ends + _AFTER_A_READ)
    if after_reads.total >= least > 0 and _reads_hold_it_back(profile, after_reads):
        yield _stopped_by_reads(profile, after_reads)
        idle -= after_reads
    if idle.total >= _LAUNCH_SHARE * profile.whole.total > 0:
        summary = f"{_waits(profile, idle)} {advice.SMALL_KERNELS}"
        yield _finding(profile, idle, "host_bound", summary, advice.LAUNCH_LESS)


def _in_words(profile: DeviceProfile, time: Intervals) -> str:
    steps = len(profile.steps) or 1
    return f"{cost(time.total / steps, profile.whole.total / steps)} {'a step' if len(profile.steps) else 'in all'}"


def _waits(profile: DeviceProfile, time: Intervals) -> str:
    where, seconds = profile.host_during(time)[0]
    is_telling = seconds > time.total / 2 and where not in (IN_OPERATORS, IN_PYTHON)
    return f"The device waits for the host for {_in_words(profile, time)}{f', mostly in {where}' * is_telling}."


def _finding(
    profile: DeviceProfile,
    time: Intervals,
    kind: str,
    summary: str,
    remedy: str,
    *,
    phase: str | None = None,
    code: Code | None = None,
) -> Finding:
    """Return a finding whose gain is a ceiling, since the profiler has itself slowed the host."""
    seconds, most = time.total / (len(profile.steps) or 1), price.speedup(profile.whole.total, time.total)
    return Finding(kind, summary, remedy, seconds, phase=phase, code=code, max_step_speedup=most)


def _in_host_code(profile: DeviceProfile, gaps: Intervals) -> Finding:
    functions = profile.host.of(Kind.FUNCTION).named(_FUNCTION.fullmatch)
    holding = _holding_most(functions, gaps)
    # A function that is around the whole step holds the gaps too, but the device is at work for much of it.
    stalling = [name for name, time in holding if (time & profile.idle).total >= 0.9 * time.total]
    if not stalling:
        remedy = advice.CHEAPER if len(functions) else f"{advice.CHEAPER} {_NO_STACKS}"
        summary = f"{_waits(profile, gaps)} For long stretches the host launches nothing."
        return _finding(profile, gaps, "host_bound", summary, remedy)
    outer, inner = _code_of(stalling[0]), _code_of(stalling[-1])
    time = gaps & functions.named(stalling[0].__eq__).time
    under = f", and under it {inner}" if inner != outer else ""
    summary = f"The job spends {_in_words(profile, time)} in {outer}{under}, while the device has nothing to do."
    return _finding(profile, time, "hotspot", summary, advice.CHEAPER, code=outer)


def _holding_most(functions: Events, time: Intervals) -> list[tuple[str, Intervals]]:
    """Return the functions that each cover over half of this time, outermost first, each with its own time."""
    sums = functions.sums_by_name(time.within_each(functions.starts, functions.ends))[:_CANDIDATES]
    found = [(name, functions.named(name.__eq__).time) for name, seconds, _ in sums if seconds > time.total / 2]
    return sorted((pair for pair in found if (pair[1] & time).total > time.total / 2), key=lambda pair: -pair[1].total)


def _code_of(name: str) -> Code:
    file, line, function = _FUNCTION.findall(name)[0]
    return Code(function, file, int(line))


def _reads_hold_it_back(profile: DeviceProfile, idle: Intervals) -> bool:
    """Return whether the host often stops for the device, and waits long enough there for that to have mattered."""
    is_often = len(profile.syncs) >= _MANY_READS * (len(profile.steps) or 1)
    waits = profile.syncs.lengths
    return is_often and float(np.median(waits)) * len(waits) >= idle.total / 4


def _stopped_by_reads(profile: DeviceProfile, idle: Intervals) -> Finding:
    functions = profile.host.of(Kind.FUNCTION).named(_FUNCTION.fullmatch)
    code = next((_code_of(name) for name, _ in reversed(_holding_most(functions, profile.syncs.time))), None)
    operators = [name for name, _ in _holding_most(profile.host.of(Kind.OPERATOR), profile.syncs.time)]
    call = next((f"calling `{name}`" for name in operators if name.startswith("aten::")), "")
    place = "".join(f", {words}" for words in (code and f"in {code}", call) if words)
    summary = f"{_waits(profile, idle)} The host keeps stopping to read a value{place}, so it cannot launch ahead."
    remedy = advice.READ_ON_DEVICE if code else f"{advice.READ_ON_DEVICE} {_NO_STACKS}"
    return _finding(profile, idle, "host_bound", summary, remedy, code=code)
