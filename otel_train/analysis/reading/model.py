"""A run, reduced to what the report needs of each rank's each step."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from otel_train import names
from otel_train.analysis.reading import visits
from otel_train.analysis.reading.course import Array, Course
from otel_train.analysis.reading.job import Job, chain
from otel_train.analysis.reading.samples import Tally
from otel_train.analysis.reading.unwinding import Unwinding
from otel_train.record.breakdown import Part
from otel_train.record.history import STEP, TRAINING
from otel_train.record.process import Process
from otel_train.record.spans import Attributes, SpanData
from otel_train.record.state import Losses, RankState
from otel_train.record.summary import RankStep, Work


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
    about: Attributes = field(
        default_factory=dict
    )  # The models' sizes, the trainer's name and settings, missing seams.

    @property
    def missing(self) -> list[str]:
        """The seams that could not be hooked."""
        seams = self.about.get(names.MISSING)
        return list(map(str, seams)) if isinstance(seams, list) else []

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
        """Means over the ranks."""
        sums: defaultdict[Part, float] = defaultdict(float)
        for rank in self.ranks.values():
            for part, seconds in rank.parts.items():
                sums[part] += seconds
        return {part: seconds / len(self.ranks) for part, seconds in sums.items()}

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
    def is_brief(self) -> bool:
        return any(rank.is_brief for rank in self.ranks.values())

    @property
    def is_ordinary(self) -> bool:
        return not (self.failed or self.profiled or self.holds_set_up or self.is_brief)


class Profile(NamedTuple):
    """A device profile that a step left."""

    step: int
    process: Process
    path: str
    operators: list[str]


class Call(NamedTuple):
    """A span that has attributes of the user's own."""

    seconds: float
    attributes: Attributes
    trace_id: int


class Devices(NamedTuple):
    """Those that a process works on."""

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
    courses: list[Course] = field(default_factory=list)  # Oldest first.
    memory_limits: dict[str, float] = field(default_factory=dict)  # By host.
    devices: dict[Process, Devices] = field(default_factory=dict)  # Of the processes that have a role.
    libraries: dict[str, str] = field(default_factory=dict)  # Their versions.
    has_budget: bool = False
    stacks_off: str | None = None  # Why no stacks could be sampled.
    # The latest calls, by the part that they are booked to and then by their span's name.
    calls: dict[Part, dict[str, deque[Call]]] = field(default_factory=dict)

    @property
    def lives(self) -> list[Course]:
        return first_ranks(self.courses)


def first_ranks(courses: list[Course]) -> list[Course]:
    """Those of the lowest rank that took steps: one, unless it was restarted."""
    stepping = [course for course in courses if len(course)]
    leading = [course for course in stepping if not course.serves]
    drivers = [course for course in courses if course.process.role == names.DRIVER]
    first = min((course.process for course in leading or stepping or drivers or courses), default=None)
    return [course for course in courses if course.process == first]


def known_only_from(life: Course, steps: list[JobStep]) -> Array:
    """Return, for each step of this process, whether no rank has spans of it among `steps`.

    A step with no detail still gets spans on a rank for which it stands out, and must not count twice.
    """
    elsewhere = defaultdict(list)
    for step in steps:
        rank = next(iter(step.ranks.values()), None)
        if rank is not None and life.process not in step.ranks and rank.process.attempt == life.process.attempt:
            elsewhere[rank.training].append(step.number)
    found = life.is_without_spans
    for training, numbers in elsewhere.items():
        found &= ~((life[TRAINING] == training) & np.isin(life[STEP], numbers))
    return found


@dataclass(eq=False)
class Training:
    """One `train()`, `fit()` or newly made optimizer. Two may differ in any way, so their figures are never pooled."""

    launch: Launch
    steps: list[JobStep] = field(default_factory=list)  # Those that still have their spans.
    courses: list[Course] = field(default_factory=list)  # With all of its steps.
    cycles: list[list[JobStep]] = field(default_factory=list)
    steady: list[JobStep] = field(default_factory=list)  # The steps of those cycles, which figures are taken over.

    @property
    def lives(self) -> list[Course]:
        return first_ranks(self.courses)

    @property
    def step_count(self) -> int:
        return len(self.steps) + sum(int(known_only_from(life, self.steps).sum()) for life in self.lives)

    @property
    def brief_count(self) -> int:
        return sum(int(life.is_brief.sum()) for life in self.lives)

    @cached_property
    def facts(self) -> Facts:
        facts = Facts()
        for step in self.steps:
            if step.facts is not None:
                facts.add(step.facts)
        return facts

    def calls(self, part: Part) -> list[list[Call]]:
        """For each span that is booked to this part."""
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
    outside: dict[Part, Work] = field(default_factory=dict)  # Work that was part of no step.
    states: list[RankState] = field(default_factory=list)
    losses: list[Losses] = field(default_factory=list)
    # Attempts in which a rank was dead already when the others got stuck.
    stuck_on_the_dead: set[str] = field(default_factory=set)
    hangs: list[tuple[Process, SpanData]] = field(default_factory=list)
    # What an error closed, by the process and its id: in its last failed step, and outside any step.
    unwound_steps: dict[tuple[Process, int], Unwinding] = field(default_factory=dict)
    unwound_outside: dict[tuple[Process, int], Unwinding] = field(default_factory=dict)
    errors: Counter[Part] = field(default_factory=Counter)
    profiles: list[Profile] = field(default_factory=list)
    dropped: int = 0
    notes: list[str] = field(default_factory=list)
    role: str | None = None  # Where this is one role's view of a run with several.

    @cached_property
    def measured(self) -> Training:
        """The one that the figures are of: that chosen, or the last that got past its warm-up, or else the last."""

        def progress(training: Training) -> bool:
            return any(not step.warm_up for step in training.steady)

        none = Training(self.launches[-1] if self.launches else Launch(""))
        return self.chosen or max(reversed(self.trainings), key=progress, default=none)

    @property
    def launch(self) -> Launch:
        return self.measured.launch

    @cached_property
    def lives(self) -> list[Course]:
        return [life for launch in self.launches for life in launch.lives]

    @cached_property
    def job(self) -> Job:
        return Job(chain(self.lives, [life for other in self.relatives for life in other.lives]))

    @property
    def job_launches(self) -> list[tuple["RecordedRun", Launch]]:
        """Return the job's launches, oldest first, each with the run that it belongs to."""
        joined = {(life.process.run, life.process.launch) for life in self.job.lives}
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
        """Of the steady steps."""
        return [rank for step in self.steady for rank in step.ranks.values()]

    @cached_property
    def processes(self) -> list[Process]:
        """Those of the measured launch that left any record, in order of rank."""
        stepping = {process for step in self.measured.steps for process in step.ranks}
        teams = {process.team for process in stepping}
        others = (state.process for state in self.states if state.process.launch == self.launch.id)
        peers = {one for one in others if self.role is None and (one.team in teams or not teams)}
        return sorted(stepping | peers)

    @cached_property
    def views(self) -> list["RecordedRun"]:
        """The run as each role spent it, with the leader's first. With one role, that is the run itself."""
        roles = list(dict.fromkeys(rank.process.role for step in self.measured.steps for rank in step.everyone))
        return [self._view(role) for role in roles] if len(roles) > 1 else [self]

    def _view(self, role: str) -> "RecordedRun":
        whole, steps = self.measured, {}
        latest: list[RankStep] = []
        for step in whole.steps:
            own = [rank for rank in step.everyone if rank.process.role == role]
            if not own and latest and latest[0].visit is not None:
                own = [visits.absent(rank, next(iter(step.ranks.values()))) for rank in latest]
            if own:
                latest = own
                steps[step.trace_id] = replace(step, ranks={rank.process: rank for rank in own}, served={})

        def of_role(chosen: list[JobStep]) -> list[JobStep]:
            return [steps[step.trace_id] for step in chosen if step.trace_id in steps]

        courses = [course for course in whole.courses if course.process.role == role]
        cycles = list(filter(None, map(of_role, whole.cycles)))
        view = replace(
            self, role=role, chosen=Training(whole.launch, of_role(whole.steps), courses, cycles, of_role(whole.steady))
        )
        view.job = self.job
        return view

    @cached_property
    def step_seconds(self) -> float:
        return fmean(step.seconds for step in self.steady) if self.steady else 0.0

    @cached_property
    def settings(self) -> set[str]:
        """The slow ones that any steady step ran under."""
        return {setting for rank in self.rank_steps if rank.settings for setting in rank.settings}

    def parts_of(self, phase: str) -> list[Part]:
        """Those that occur in the steady steps."""
        return sorted((part for part in self.tally.spent if part.phase == phase), key=lambda part: part.name)

    @cached_property
    def tally(self) -> Tally:
        """Of the steady steps."""
        return self.tally_of_ranks(self.rank_steps)

    def tally_of(self, steps: list[JobStep]) -> Tally:
        return self.tally if steps is self.steady else self.tally_of_ranks(r for s in steps for r in s.ranks.values())

    def tally_of_ranks(self, ranks: Iterable[RankStep]) -> Tally:
        return Tally(ranks, on_cpu=self.launch.device_type in (None, "cpu"))

    def work(self, *phases: str) -> Work:
        """Of the steady steps, over all ranks."""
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
        """Whether most steps have their FLOPs from a count of operators. The FLOP rates are then of those that do."""
        return 2 * sum(rank.by_operators for rank in self.rank_steps) > len(self.rank_steps)

    def skips_flops_of(self, rank: RankStep) -> bool:
        return self.by_operators and not rank.total.has_flops
