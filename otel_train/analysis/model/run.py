"""A run, reduced to what the report needs of each rank's each step."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from otel_train import names
from otel_train.analysis.model import remote_calls
from otel_train.analysis.model.job import Job, chain
from otel_train.analysis.model.modules import typical_rows
from otel_train.analysis.model.stack_profile import StackProfile
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.analysis.model.unwinding import Unwinding
from otel_train.record.breakdown import Part
from otel_train.record.history import STEP, TRAINING
from otel_train.record.host_bound import Calibration
from otel_train.record.memory import Account
from otel_train.record.process import Process
from otel_train.record.spans import Attributes, SpanData
from otel_train.record.state import Losses, RankState
from otel_train.record.summary import RankStep, Work
from otel_train.record.tables import ModuleRow


class Recompile(NamedTuple):
    """A function that torch.compile compiled again, with the guard that failed."""

    step: int
    process: Process
    function: str | None
    reason: str
    seconds: float


@dataclass(slots=True)
class Facts:
    """What spans say of the models, besides their time and their work."""

    parameters: dict[Part, int] = field(default_factory=dict)
    remote: set[Part] = field(default_factory=set)
    uncountable: set[str] = field(default_factory=set)
    recompiles: list[Recompile] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)  # Of the forward passes.
    # The models' sizes, the trainer's name and settings, and any missing hook points.
    about: Attributes = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        """Return the hook points that the libraries did not have, and those that the trainer did not call."""
        return self.listed(names.MISSING) + self.listed(names.UNUSED)

    def listed(self, attribute: str) -> list[str]:
        return list(map(str, found)) if isinstance(found := self.about.get(attribute), list) else []

    def add(self, other: "Facts") -> None:
        self.parameters |= other.parameters
        self.remote |= other.remote
        self.uncountable |= other.uncountable
        self.recompiles += other.recompiles
        self.dtypes |= other.dtypes
        self.about |= other.about


@dataclass
class JobStep:
    """One step of the whole job: what each of its ranks did."""

    number: int
    trace_id: int
    ranks: dict[Process, RankStep] = field(default_factory=dict)
    served: dict[Process, RankStep] = field(default_factory=dict)  # What the tasks and actors that they called did.
    facts: Facts | None = None
    is_cold: bool = False  # It is a first step, or still compiles.
    warm_up: bool = False  # It is in a cycle with a cold step.
    leads_cycle: bool = False
    holds_set_up: bool = False  # That of the next training.

    @cached_property
    def seconds(self) -> float:
        return fmean(rank.seconds for rank in self.ranks.values())

    @cached_property
    def parts(self) -> dict[Part, float]:
        """Return each part's self time, as a mean over the ranks."""
        sums: defaultdict[Part, float] = defaultdict(float)
        for rank in self.ranks.values():
            for part, seconds in rank.parts.items():
                sums[part] += seconds
        return {part: seconds / len(self.ranks) for part, seconds in sums.items()}

    def seconds_in(self, phase: str) -> float:
        return sum(seconds for part, seconds in self.parts.items() if part.phase == phase)

    @property
    def tokens(self) -> float:
        return sum(rank.total.tokens for rank in self.ranks.values())

    @property
    def everyone(self) -> list[RankStep]:
        return [*self.ranks.values(), *self.served.values()]

    @cached_property
    def failed(self) -> bool:
        return any(rank.crash for rank in self.ranks.values())

    @cached_property
    def profiled(self) -> bool:
        return any(rank.profiled for rank in self.ranks.values())

    @cached_property
    def lacks_detail(self) -> bool:
        return any(rank.lacks_detail for rank in self.ranks.values())

    @property
    def is_ordinary(self) -> bool:
        return not (self.failed or self.profiled or self.holds_set_up or self.lacks_detail)


class Profile(NamedTuple):
    """A device profile that a step left."""

    step: int
    process: Process
    path: str
    operators: list[str]
    is_here: bool = False  # Whether the file is in the run's own folder. A record could name any path.


class OutOfMemory(NamedTuple):
    """An out-of-memory error that has left an account. The program may have caught it."""

    process: Process
    step: int | None
    account: Account


class Call(NamedTuple):
    """A span that has attributes of the user's own."""

    seconds: float
    attributes: Attributes
    trace_id: int


class Devices(NamedTuple):
    """The devices that a process works on."""

    kind: str
    visible: frozenset[str]  # Empty if it sees all of its host's.


@dataclass
class Launch:
    """One start of the user's command. Two may differ in any way, so their figures are never pooled."""

    id: str
    began: float = float("inf")  # By the wall clock, in nanoseconds.
    world_size: int = 1
    device_type: str | None = None
    device_name: str | None = None
    steps: list[JobStep] = field(default_factory=list)
    timings: set[str] = field(default_factory=set)
    histories: list[StepHistory] = field(default_factory=list)  # Oldest first.
    memory_limits: dict[str, float] = field(default_factory=dict)  # By host.
    devices: dict[Process, Devices] = field(default_factory=dict)  # Of the processes that have a role.
    libraries: dict[str, str] = field(default_factory=dict)  # Their versions.
    has_budget: bool = False
    stacks_off: str | None = None  # Why no stacks could be sampled.
    # The latest calls, by the part that they are booked to and then by their span's name.
    calls: dict[Part, dict[str, deque[Call]]] = field(default_factory=dict)

    @property
    def attempts(self) -> list[StepHistory]:
        return lead_rank_histories(self.histories)


def lead_rank_histories(histories: list[StepHistory]) -> list[StepHistory]:
    """Return the step history of the lowest rank that took steps, one for each time that it was started."""
    stepping = [history for history in histories if len(history)]
    leading = [history for history in stepping if not history.serves]
    drivers = [history for history in histories if history.process.role == names.DRIVER]
    first = min((history.process for history in leading or stepping or drivers or histories), default=None)
    return [history for history in histories if history.process == first]


def known_only_from(attempt: StepHistory, steps: list[JobStep]) -> Array:
    """Return, for each step of this process, whether no rank has spans of it among `steps`.

    A step with no detail still gets spans on a rank for which it stands out, and must not count twice.
    """
    elsewhere = defaultdict(list)
    for step in steps:
        rank = next(iter(step.ranks.values()), None)
        if rank is not None and attempt.process not in step.ranks and rank.process.attempt == attempt.process.attempt:
            elsewhere[rank.training].append(step.number)
    found = attempt.is_without_spans
    for training, numbers in elsewhere.items():
        found &= ~((attempt[TRAINING] == training) & np.isin(attempt[STEP], numbers))
    return found


@dataclass(eq=False)
class Training:
    """One `train()`, `fit()` or newly made optimizer. Two may differ in any way, so their figures are never pooled."""

    launch: Launch
    steps: list[JobStep] = field(default_factory=list)  # Those that still have their spans.
    histories: list[StepHistory] = field(default_factory=list)  # With all of its steps.
    cycles: list[list[JobStep]] = field(default_factory=list)
    steady: list[JobStep] = field(default_factory=list)  # The steps of those cycles, which figures are taken over.

    @property
    def attempts(self) -> list[StepHistory]:
        return lead_rank_histories(self.histories)

    @property
    def step_count(self) -> int:
        return len(self.steps) + sum(
            int(attempt.counts @ known_only_from(attempt, self.steps)) for attempt in self.attempts
        )

    @property
    def count_without_detail(self) -> int:
        return sum(attempt.count_without_detail for attempt in self.attempts)

    @cached_property
    def facts(self) -> Facts:
        facts = Facts()
        for step in self.steps:
            if step.facts is not None:
                facts.add(step.facts)
        return facts

    def calls(self, part: Part) -> list[list[Call]]:
        """Return the calls that have attributes of the user's, in a list for each span that is booked to this part."""
        traces = {step.trace_id for step in self.steps}
        return [[c for c in calls if c.trace_id in traces] for calls in self.launch.calls.get(part, {}).values()]


@dataclass
class RecordedRun:
    """All that the files say of one run id."""

    id: str
    launches: list[Launch] = field(default_factory=list)  # Oldest first.
    trainings: list[Training] = field(default_factory=list)  # Likewise, over all the launches.
    chosen: Training | None = None
    relatives: list["RecordedRun"] = field(default_factory=list)  # Other runs that may be of the same job.
    beside: list[str] = field(default_factory=list)  # The ids of the other runs in the same files.
    outside: dict[Part, Work] = field(default_factory=dict)  # Work that was part of no step.
    states: list[RankState] = field(default_factory=list)
    losses: list[Losses] = field(default_factory=list)
    # Attempts in which a rank was dead already when the others got stuck.
    stuck_on_the_dead: set[str] = field(default_factory=set)
    hangs: list[tuple[Process, SpanData]] = field(default_factory=list)
    # What an error closed, by the process and its id: in its last failed step, and outside any step.
    unwound_steps: dict[tuple[Process, int], Unwinding] = field(default_factory=dict)
    unwound_outside: dict[tuple[Process, int], Unwinding] = field(default_factory=dict)
    out_of_memory: dict[tuple[Process, int, str], OutOfMemory] = field(default_factory=dict)  # With its id and message.
    errors: Counter[Part] = field(default_factory=Counter)
    profiles: list[Profile] = field(default_factory=list)
    dropped: int = 0
    notes: list[str] = field(default_factory=list)
    role: str | None = None  # Where this is one role's view of a run with several.

    @cached_property
    def measured(self) -> Training:
        """Return the training that the figures are of: the one chosen, the last to get past warm-up, or the last."""

        def progress(training: Training) -> bool:
            return any(not step.warm_up for step in training.steady)

        none = Training(self.launches[-1] if self.launches else Launch(""))
        return self.chosen or max(reversed(self.trainings), key=progress, default=none)

    @property
    def launch(self) -> Launch:
        return self.measured.launch

    @cached_property
    def attempts(self) -> list[StepHistory]:
        return [attempt for launch in self.launches for attempt in launch.attempts]

    @cached_property
    def job(self) -> Job:
        return Job(chain(self.attempts, [attempt for other in self.relatives for attempt in other.attempts]))

    @property
    def job_launches(self) -> list[tuple["RecordedRun", Launch]]:
        """Return the job's launches, oldest first, each with the run that it belongs to."""
        joined = {(attempt.process.run, attempt.process.launch) for attempt in self.job.attempts}
        others = [(run, one) for run in self.relatives for one in run.launches if (run.id, one.id) in joined]
        return sorted([*((self, one) for one in self.launches), *others], key=lambda pair: pair[1].began)

    def as_relative(self) -> "RecordedRun":
        """Return the run with only each process's last step, which is all that another run's report needs of it."""
        launches = []
        for launch in self.launches:
            last = {(rank.process, rank.process.pid): step.trace_id for step in launch.steps for rank in step.everyone}
            kept = set(last.values())
            launches.append(replace(launch, steps=[step for step in launch.steps if step.trace_id in kept], calls={}))
        return replace(self, launches=launches, trainings=[], relatives=[])

    @cached_property
    def steps(self) -> list[JobStep]:
        return [step for launch in self.launches for step in launch.steps]

    @property
    def steady(self) -> list[JobStep]:
        return self.measured.steady

    @cached_property
    def rank_steps(self) -> list[RankStep]:
        """Return each rank's record of each steady step."""
        return [rank for step in self.steady for rank in step.ranks.values()]

    @cached_property
    def processes(self) -> list[Process]:
        """Return the processes of the measured launch that left any record, in order of rank."""
        stepping = {process for step in self.measured.steps for process in step.ranks}
        process_groups = {process.process_group for process in stepping}
        others = (state.process for state in self.states if state.process.launch == self.launch.id)
        peers = {
            one for one in others if self.role is None and (one.process_group in process_groups or not process_groups)
        }
        return sorted(stepping | peers)

    @cached_property
    def views(self) -> list["RecordedRun"]:
        """Return the run as each role spent it, with the leader's first. With one role, that is the run itself."""
        processes = dict.fromkeys(rank.process for step in self.measured.steps for rank in step.everyone)
        # A worker goes by its name until its first call has shown what it does.
        latest = {(one.host, one.pid) if one.pid else one: one.role for one in processes}
        roles = list(dict.fromkeys(latest.values()))
        return [self._view(role) for role in roles] if len(roles) > 1 else [self]

    def view_of(self, role: str | None) -> "RecordedRun":
        """Return the run as this role spent it, or the whole run if it has no view for that role."""
        return next((view for view in self.views if view.role == role), self)

    def _view(self, role: str) -> "RecordedRun":
        whole, steps = self.measured, {}
        latest: list[RankStep] = []
        for step in whole.steps:
            own = [rank for rank in step.everyone if rank.process.role == role]
            if not own and latest and latest[0].remote_calls is not None:
                own = [remote_calls.absent(rank, next(iter(step.ranks.values()))) for rank in latest]
            if own:
                latest = own
                steps[step.trace_id] = replace(step, ranks={rank.process: rank for rank in own}, served={})

        def of_role(chosen: list[JobStep]) -> list[JobStep]:
            return [steps[step.trace_id] for step in chosen if step.trace_id in steps]

        histories = [history for history in whole.histories if history.process.role == role]
        cycles = list(filter(None, map(of_role, whole.cycles)))
        view = replace(
            self,
            role=role,
            chosen=Training(whole.launch, of_role(whole.steps), histories, cycles, of_role(whole.steady)),
        )
        view.job = self.job
        return view

    @property
    def is_pipelined(self) -> bool:
        """Return whether each rank holds only a part of the model."""
        return len({process.stage for view in self.views for process in view.processes}) > 1

    @cached_property
    def step_seconds(self) -> float:
        return fmean(step.seconds for step in self.steady) if self.steady else 0.0

    @cached_property
    def settings(self) -> set[str]:
        """Return the slow settings that any steady step ran under."""
        return {setting for rank in self.rank_steps if rank.settings for setting in rank.settings}

    def parts_of(self, phase: str) -> list[Part]:
        """Return the parts of this phase that occur in the steady steps."""
        return sorted((part for part in self.stack_profile.spent if part.phase == phase), key=lambda part: part.name)

    @cached_property
    def stack_profile(self) -> StackProfile:
        """Return the stacks of the steady steps."""
        return self.stack_profile_of_ranks(self.rank_steps)

    def stack_profile_of(self, steps: list[JobStep]) -> StackProfile:
        return (
            self.stack_profile
            if steps is self.steady
            else self.stack_profile_of_ranks(r for s in steps for r in s.ranks.values())
        )

    def stack_profile_of_ranks(self, ranks: Iterable[RankStep]) -> StackProfile:
        return StackProfile(ranks, self._calibration, on_cpu=self.launch.device_type in (None, "cpu"))

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration(self.rank_steps)

    @cached_property
    def modules(self) -> list[ModuleRow]:
        """Return each class of module's figures for a mean step of one rank, largest first."""
        return typical_rows(self.rank_steps)

    def work(self, *phases: str) -> Work:
        """Return the work of these phases, summed over the steady steps and all ranks."""
        return Work.sum(work for part, work in self.work_by_part.items() if part.phase in phases)

    @cached_property
    def work_by_part(self) -> dict[Part, Work]:
        found: defaultdict[Part, list[Work]] = defaultdict(list)
        for rank in self.rank_steps:
            for part, work in rank.work.items():
                found[part].append(work.without_flops() if self.skips_flops_of(rank) else work)
        return {part: Work.sum(works) for part, works in found.items()}

    @cached_property
    def by_operators(self) -> bool:
        """Return whether most steps' FLOPs are from a count of operators. The rates are then of those steps alone."""
        return 2 * sum(rank.by_operators for rank in self.rank_steps) > len(self.rank_steps)

    def skips_flops_of(self, rank: RankStep) -> bool:
        return self.by_operators and not rank.total.has_flops
