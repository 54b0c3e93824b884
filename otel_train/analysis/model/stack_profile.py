"""Turns the sampled stacks of some steps into seconds."""

from collections import defaultdict
from collections.abc import Iterable

from otel_train import names
from otel_train.analysis.model.causes import Seconds
from otel_train.analysis.model.trails import with_trails
from otel_train.phases import phases_where
from otel_train.record import stacks
from otel_train.record.breakdown import Part
from otel_train.record.host_bound import Calibration, HostBound
from otel_train.record.judging import Trail
from otel_train.record.stacks import Stack
from otel_train.record.summary import RankStep

PROGRAMS_OWN = (stacks.OWN, stacks.LINE)
_BESIDE = (stacks.WORKER, stacks.THREAD)
_ON_DEVICE = phases_where(lambda phase: phase.runs_model or phase.is_update)
_LONG = 0.1  # Seconds of a part in one step, which is two samples at the default rate.


def judged(rank: RankStep) -> Iterable[tuple[Stack, float]]:
    """Return one step's judged stacks, each with its sampled seconds. Equal stacks may occur more than once."""
    return stacks.unfold(rank.stacks, rank.parts) if rank.stacks else ()


def weight_as_evidence(rank: RankStep) -> float:
    """Return how many samples a second of this step's stacks has had, as a share of those at the full rate."""
    return stacks.SAMPLE_SECONDS / max(rank.sample_interval or 0.0, stacks.SAMPLE_SECONDS)


class _Pool:
    """Sums up samples, and the time that they fell in."""

    def __init__(self, *, knows_queue: bool) -> None:
        self.sampled: defaultdict[Stack, float] = defaultdict(float)
        self.spent: defaultdict[Part, float] = defaultdict(float)
        self.on_host: defaultdict[Part, float] = defaultdict(float)
        # With no marks to say when the device was behind, the time at reads is the best sign of that.
        self._left_out = (*_BESIDE, stacks.HIDDEN, *(() if knows_queue else (stacks.SYNC, stacks.READ)))

    def add(self, stack: Stack, seconds: float) -> None:
        self.sampled[stack] += seconds
        if stack.kind not in self._left_out:
            self.on_host[stack.part] += seconds

    def charge(self, stack: Stack, *, is_blind: bool, may_scale_up: bool) -> float:
        """Return the stack's share of its part's time, by its share of that part's samples.

        The profile `is_blind` if the host ran ahead of a device, and the record does not say when.
        """
        sampled, on_host, spent = self.sampled.get(stack, 0.0), self.on_host[stack.part], self.spent[stack.part]
        if stack.kind in _BESIDE or not sampled or not on_host:
            return sampled
        if is_blind and stack.part.phase in _ON_DEVICE and on_host < 0.8 * spent:
            return 0.0  # The device had more to do there than the host.
        share = spent * sampled / on_host
        return share if may_scale_up and not is_blind else min(share, sampled)


def _host_seconds(rank: RankStep) -> dict[Part, float]:
    """Return the seconds of each part that the host's code can be charged for."""
    if rank.caught_up is None:
        return rank.parts
    found = {part: seconds for part, seconds in rank.parts.items() if part.phase == names.WAIT}
    for row in rank.caught_up:
        found[row.part] = found.get(row.part, 0.0) + row.seconds
    return found


def _claim_on_idle_time(stack: Stack) -> int:
    """Return the order in which stacks are given the device's idle time: first the code that was seen to hold it up."""
    if stack.kind not in PROGRAMS_OWN:
        return 2
    return int(stack.call == names.SHORT_PYTHON)


class StackProfile:
    """Sums up the stacks of some ranks' steps.

    The sampler needs the GIL, so a short part gets more or fewer samples than its due, by where the GIL is let go.
    One that is long in a step gets its due. The two are pooled apart, so that a stall keeps its own length.

    On an accelerator, a part's stacks together are charged no more than the device was idle in it.
    """

    def __init__(self, ranks: Iterable[RankStep], calibration: Calibration, *, on_cpu: bool) -> None:
        ranks = list(ranks)
        self.host_bound = HostBound(ranks, calibration)
        self.steps = len(ranks)
        self.spent: defaultdict[Part, float] = defaultdict(float)
        # Equal stacks differ in their library frames. Hashing those is dear, and each line is judged into one object.
        deep: dict[int, Stack] = {}
        deep_seconds: defaultdict[int, float] = defaultdict(float)
        self._knows_queue = knows_queue = 2 * self.host_bound.steps > self.steps
        self._is_blind = not on_cpu and not knows_queue
        self._evidence: defaultdict[Stack, float] = defaultdict(float)
        self._pools = short, long = _Pool(knows_queue=knows_queue), _Pool(knows_queue=knows_queue)
        for rank in ranks:
            for part, seconds in rank.parts.items():
                self.spent[part] += seconds
            for part, seconds in (on_host := _host_seconds(rank)).items():
                (long if seconds >= _LONG else short).spent[part] += seconds
            weight = weight_as_evidence(rank)
            for stack, seconds in judged(rank):
                self._evidence[stack] += weight * seconds
                (long if on_host.get(stack.part, 0.0) >= _LONG else short).add(stack, seconds)
                if stack.below:
                    deep[id(stack)] = stack
                    deep_seconds[id(stack)] += seconds
        trails: defaultdict[Stack, defaultdict[Trail, float]] = defaultdict(lambda: defaultdict(float))
        for key, stack in deep.items():
            trails[stack][stack.below] += deep_seconds[key]
        self.sampled: defaultdict[Stack, float] = defaultdict(float)
        for stack, seconds in (*short.sampled.items(), *long.sampled.items()):
            self.sampled[with_trails(stack, trails.get(stack, {}))] += seconds

    def seconds(self, part: Part | None = None, kinds: tuple[str, ...] = PROGRAMS_OWN) -> Seconds:
        """Return each stack's mean for one rank's step. It is never more than was sampled, or than its part took."""
        return self._charges(part, kinds, may_scale_up=False)

    def split(self, part: Part | None = None, kinds: tuple[str, ...] = PROGRAMS_OWN) -> Seconds:
        """Return the same, with all of a part's time shared out. It is for choosing a function, and is no figure."""
        return self._charges(part, kinds, may_scale_up=True)

    def shown(self, part: Part) -> Seconds:
        """Return the seconds that the table and the flame graph both show. Data's are its workers', if it has any."""
        in_workers = {stack: seconds for stack, seconds in self.seconds(part, (stacks.WORKER,)).items() if seconds}
        if not in_workers:
            return self.seconds(part, (*PROGRAMS_OWN, stacks.MODEL))
        scale = min(self.spent.get(part, 0.0) / self.steps / sum(in_workers.values()), 1.0)
        return {stack: seconds * scale for stack, seconds in in_workers.items()}

    def coverage(self, part: Part) -> float:
        """Return the share of a part's time that its samples stand for."""
        covered = sum(min(pool.on_host.get(part, 0.0), pool.spent.get(part, 0.0)) for pool in self._pools)
        spent = sum(pool.spent.get(part, 0.0) for pool in self._pools)
        return covered / spent if spent else 1.0

    def _charges(self, part: Part | None, kinds: tuple[str, ...], *, may_scale_up: bool) -> Seconds:
        def charge(stack: Stack) -> float:
            return sum(pool.charge(stack, is_blind=self._is_blind, may_scale_up=may_scale_up) for pool in self._pools)

        charges = {stack: charge(stack) for stack in self.sampled if stack.frames and part in (None, stack.part)}
        if self._knows_queue:
            self._cut_to_idle_time(charges)
        return {stack: seconds / self.steps for stack, seconds in charges.items() if stack.kind in kinds}

    def _cut_to_idle_time(self, charges: Seconds) -> None:
        """Scale the charges down to the time for which the device was idle in each part."""
        queues: defaultdict[tuple[Part, bool], list[list[Stack]]] = defaultdict(lambda: [[], [], []])
        for stack in charges:
            if stack.kind in (*PROGRAMS_OWN, stacks.MODEL, stacks.THREAD):
                # What is lost to another thread is part of the training thread's own samples, and not beside them.
                queues[stack.part, stack.kind == stacks.THREAD][_claim_on_idle_time(stack)].append(stack)
        for (part, _), claims in queues.items():
            left = self.host_bound.parts[part].likely
            for claim in claims:
                if (wanted := sum(charges[stack] for stack in claim)) > left:
                    charges.update({stack: charges[stack] * left / wanted for stack in claim})
                left = max(left - wanted, 0.0)

    def evidence(self, found: Iterable[Stack]) -> float:
        """Return the samples behind these stacks over all the steps, as the seconds that they take at the full rate."""
        return sum(self._evidence.get(stack, 0.0) for stack in found)
