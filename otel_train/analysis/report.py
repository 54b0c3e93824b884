"""Everything that a report says, as plain data. Its fields are the keys of `report --json`: add, never rename."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from otel_train import names
from otel_train.analysis import profile
from otel_train.analysis.device import (
    CollectiveEntry,
    DeviceFigures,
    ModuleEntry,
    collective_entries,
    device_figures,
    module_entries,
)
from otel_train.analysis.diagnosis.catalogue import findings
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.functions import Function, top_functions
from otel_train.analysis.memory import MemoryFigures, memory_figures
from otel_train.analysis.model.job_ledger import Line, whole_job
from otel_train.analysis.model.ledger import ledgers_of
from otel_train.analysis.model.run import RecordedRun, known_only_from
from otel_train.analysis.notes import notes
from otel_train.analysis.overview import (
    JobTime,
    PipelineStage,
    RoleEntry,
    StartupEntry,
    TrainingEntry,
    WhatIf,
    job_time,
    pipeline_stages,
    role_entries,
    startup_entries,
    training_entries,
    what_if,
)
from otel_train.analysis.profile import ProfileReport
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.rewards import Completions, ModelEntry, RewardEntry, completions, model_entry, reward_entries
from otel_train.phases import GENERATION, SCORING, STEP_PHASES, TRAINING, phase_named
from otel_train.record.breakdown import Part
from otel_train.record.history import SECONDS
from otel_train.record.process import Process
from otel_train.record.summary import Work

_PROFILES_READ = 2


@dataclass
class Rates:
    """One device's rates, each a total over a total. One that is not known is None."""

    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    mfu: float | None = None
    bytes_per_second: float | None = None
    bandwidth_use: float | None = None
    seconds_per_token: float | None = None
    samples_per_second: float | None = None

    @classmethod
    def of(cls, work: Work) -> "Rates":
        return cls(
            work.tokens / work.seconds if work.tokens and work.seconds else None,
            work.flops / work.flop_seconds if work.has_flops else None,
            work.seconds_at_peak / work.flop_seconds if work.has_flops and not work.without_peak else None,
            work.bytes / work.byte_seconds if work.byte_seconds else None,
            work.bytes / work.bytes_at_peak if work.bytes_at_peak else None,
            work.decode_seconds / work.longest if work.longest else None,
            work.samples / work.seconds if work.samples and work.seconds else None,
        )


@dataclass
class PhaseRow:
    """One row of the table of phases.

    `seconds` is the mean over all steps. The median and p95 are of the steps in which the phase occurs.
    """

    phase: str
    target: str | None
    inside: str | None  # The phase whose time includes this one's.
    share: float
    seconds: float
    median_seconds: float
    p95_seconds: float
    tokens: float | None  # For a step, on one rank.
    rates: Rates
    role: str | None = None  # In a job with several, each has rows of its own, which add up to the step.


@dataclass
class Stage:
    """One row of the RLHF summary. Its samples and tokens are the whole job's, and its FLOP/s one device's."""

    name: str
    seconds: float
    flops_per_second: float | None
    samples_per_second: float | None
    tokens_per_second: float | None


@dataclass
class Outside:
    """The spans of one name that were part of no step."""

    phase: str
    target: str | None
    calls: int
    seconds: float
    tokens: float | None
    rates: Rates


@dataclass
class Operator:
    """One row of a device profile."""

    name: str
    calls: int
    seconds: float


@dataclass
class ProfileEntry:
    """A device profile's file, and its top operators."""

    step: int
    rank: int
    path: str
    operators: list[Operator]
    report: ProfileReport | None = None  # Only the latest few profiles are read.


@dataclass
class Figures:
    """All that the report says of one run, apart from its count of steps."""

    run_id: str
    ranks: int
    launches: int
    findings: list[Finding]
    ledger: list[Line]  # It adds up to the job's wall clock.
    stragglers_checked: bool  # False with one rank, and where waiting cannot be told from work.
    live: bool
    device_type: str | None
    device_name: str | None
    timing: list[str]
    warm_up_steps: list[int]
    measured_steps: int
    step_median_seconds: float | None
    step_p95_seconds: float | None
    rates: Rates
    peak_memory_bytes: float | None
    overhead: float | None  # Tracing's seconds, on all threads, for each second of a step.
    phases: list[PhaseRow]
    functions: list[Function]
    stages: list[Stage]
    parameters: dict[str, int]
    outside_steps: list[Outside]
    profiles: list[ProfileEntry]
    notes: list[str]
    job: JobTime
    trainings: list[TrainingEntry]
    cycle_steps: int  # After how many steps the work repeats.
    roles: list[RoleEntry]
    pipeline_stages: list[PipelineStage]
    what_if: WhatIf
    run_name: str | None  # The trainer's.
    flops_method: str | None  # "structure", or "operators", which counts padding as work.
    detailed_steps: int  # Those that OTEL_TRAIN_BUDGET has left their spans.
    device: DeviceFigures
    modules: list[ModuleEntry]
    collectives: list[CollectiveEntry]
    startup: list[StartupEntry]
    memory: MemoryFigures | None
    model: ModelEntry | None
    rewards: list[RewardEntry]
    completions: Completions | None


@dataclass
class Report(Figures):
    """A run's figures, with the number of steps that it finished."""

    steps: int


def build(run: RecordedRun) -> Report:
    main = max(run.views, key=_learning)
    total = _total(main)
    seconds = _step_times(run)
    rates, ledgers = Rates.of(total), ledgers_of(run)
    (profiles, unread), device = _profiles(run), device_figures(main)
    if latest := next((entry.report.device for entry in reversed(profiles) if entry.report), None):
        device.idle_share, device.exposed_communication_share = latest.idle_share, latest.exposed_communication_share
    return Report(
        run_id=run.id,
        steps=(steps := _finished_steps(run)),
        detailed_steps=steps - sum(training.count_without_detail for training in run.trainings),
        ranks=len(main.processes) or 1,
        launches=len(run.launches) or 1,
        findings=findings(run, ledgers),
        ledger=whole_job(run.job, ledgers),
        stragglers_checked=any(ledger.compares_ranks for ledger in ledgers),
        live=any(state.alive for state in run.states),
        device_type=run.launch.device_type,
        device_name=run.launch.device_name,
        timing=sorted(run.launch.timings),
        warm_up_steps=[step.number for step in run.steps if step.warm_up],
        measured_steps=len(run.steady),
        step_median_seconds=float(np.median(seconds)) if seconds else None,
        step_p95_seconds=float(np.quantile(seconds, 0.95)) if seconds else None,
        rates=rates,
        peak_memory_bytes=max(filter(None, (r.memory.peak for s in run.steps for r in s.everyone)), default=None),
        overhead=(overhead := _overhead(main)),
        phases=[row for view in run.views for row in _phases(view)],
        functions=[
            row
            for view in run.views
            for part in sorted(view.stack_profile.spent, key=step_order)
            for row in top_functions(view, part)
        ],
        stages=_stages(run, main, total),
        parameters=_parameters(run),
        outside_steps=[
            Outside(*part, work.calls, work.seconds, work.tokens or None, Rates.of(work))
            for part, work in sorted(run.outside.items(), key=lambda item: -item[1].seconds)
        ],
        profiles=profiles,
        notes=[*notes(run, main, total, overhead), *unread],
        job=job_time(run),
        trainings=training_entries(run),
        cycle_steps=max(map(len, run.measured.cycles[:1]), default=1),
        roles=role_entries(run),
        pipeline_stages=pipeline_stages(main),
        what_if=what_if(main),
        run_name=str(run.measured.facts.about.get(names.RUN_NAME, "")) or None,
        flops_method=(names.BY_OPERATORS if main.by_operators else "structure") if total.has_flops else None,
        device=device,
        modules=module_entries(main),
        collectives=collective_entries(main),
        startup=startup_entries(run),
        memory=memory_figures(run),
        model=model_entry(run),
        rewards=reward_entries(run),
        completions=completions(run),
    )


def _step_times(run: RecordedRun) -> list[float]:
    undetailed = [
        seconds for attempt in run.measured.attempts for seconds in attempt[SECONDS][attempt.lacks_detail].tolist()
    ]
    return [step.seconds for step in run.steady] + undetailed


def _learning(view: RecordedRun) -> tuple[bool, float]:
    """Return a key that is largest for the role that trains, whose rates stand for the whole step's."""
    return bool(view.parts_of(names.BACKWARD)), view.work(names.FORWARD).tokens


def _total(run: RecordedRun) -> Work:
    works = [rank.total.without_flops() if run.skips_flops_of(rank) else rank.total for rank in run.rank_steps]
    total = Work.sum(works)
    counted = {rank.process for rank in run.rank_steps if rank.total.flop_seconds}
    skipped = sum(rank.total.seconds for rank in run.rank_steps if run.skips_flops_of(rank))
    if total.flop_seconds:
        total.flop_seconds = total.seconds - skipped  # A step with no FLOPs took its time too.
        total.uncounted += any(rank.process not in counted for rank in run.rank_steps)
    total.longest = 0
    return total


def _overhead(run: RecordedRun) -> float | None:
    """Return tracing's seconds for each second of the steps, or None if the record does not say.

    A step is also charged for an actor's idle time before it, and for steps without detail, so their time counts too.
    """
    some_lack_detail = run.measured.count_without_detail > 0
    spent = elapsed = 0.0
    ends: dict[Process, float] = {}
    for rank in run.rank_steps:
        if rank.overhead is not None:
            end = rank.start / 1e9 + rank.seconds
            since = end - ends.get(rank.process, end) if rank.process.group or some_lack_detail else 0.0
            spent, elapsed, ends[rank.process] = spent + rank.overhead, elapsed + max(rank.seconds, since), end
    return spent / elapsed if elapsed else None


def _finished_steps(run: RecordedRun) -> int:
    with_spans = sum(not all(rank.crash for rank in step.ranks.values()) for step in run.steps)
    return with_spans + sum(int(attempt.counts @ known_only_from(attempt, run.steps)) for attempt in run.attempts)


def step_order(part: Part) -> tuple[float, str]:
    """Return a key that sorts parts as they occur in a step, with the user's before waiting and the rest last."""
    if part.phase in STEP_PHASES:
        return STEP_PHASES[part.phase], part.name
    return len(STEP_PHASES) - (0 if part.phase == names.UNEXPLAINED else 1.5), part.name


def _phases(run: RecordedRun) -> list[PhaseRow]:
    rank_steps, total_seconds = len(run.rank_steps), sum(rank.seconds for rank in run.rank_steps)
    own: defaultdict[Part, list[float]] = defaultdict(list)
    samples: defaultdict[tuple[Part, Part | None], list[float]] = defaultdict(list)
    for rank in run.rank_steps:
        for part, seconds in rank.parts.items():
            own[part].append(seconds)
        for key, seconds in rank.inside.items() if rank.inside else ():
            samples[key].append(seconds)
    samples.update({(part, None): values for part, values in own.items()})
    rows = []
    for outer, inner in sorted(samples, key=lambda k: (step_order(k[0]), step_order(k[1]) if k[1] else (-1, ""))):
        values = np.array(samples[outer, inner])
        work = run.work_by_part.get(outer, Work()) if inner is None else Work()
        rows.append(
            PhaseRow(
                *(inner or outer),
                inside=outer.name if inner else None,
                share=float(values.sum()) / total_seconds if total_seconds else 0.0,
                seconds=float(values.sum()) / rank_steps,
                median_seconds=float(np.median(values)),
                p95_seconds=float(np.quantile(values, 0.95)),
                tokens=work.tokens / rank_steps or None,
                rates=Rates.of(work),
                role=run.role,
            )
        )
    return rows


def _stages(whole: RecordedRun, run: RecordedRun, total: Work) -> list[Stage]:
    """Return the RLHF summary, which is empty if nothing is generated. `run` is the view of the role that trains."""
    generating = max(whole.views, key=lambda view: view.work(names.GENERATE).tokens)
    generated, trained = generating.work(names.GENERATE), run.work(names.FORWARD)
    if not generated.calls or not total.seconds:
        return []

    def stage(name: str, view: RecordedRun, seconds: float, work: Work, samples: float, tokens: float) -> Stage:
        rank_steps = len(view.rank_steps)
        wall = seconds * len(view.steady) / rank_steps
        flops = work.flops / seconds if work.has_flops else None
        return Stage(name, seconds / rank_steps, flops, samples / wall or None, tokens / wall or None)

    every_token = generated.tokens + generated.prompt_tokens
    if any(rank.tail for rank in generating.rank_steps):
        generated.sequences = trained.sequences  # What it generates is turns, of which a sample may have several.
    evaluating = fmean(step.seconds_in(names.EVAL) for step in whole.steady) * len(run.rank_steps)
    stages = [stage("end to end", run, total.seconds - evaluating, total, generated.sequences, every_token)]
    for name, view, samples, tokens in (
        (GENERATION, generating, generated.sequences, generated.tokens),
        (SCORING, run, generated.sequences, every_token),
        (TRAINING, run, trained.sequences, trained.tokens),
    ):
        phases = [phase for phase in STEP_PHASES if phase_named(phase).stage == name]
        if seconds := sum(s for rank in view.rank_steps for part, s in rank.parts.items() if part.phase in phases):
            stages.append(stage(name, view, seconds, view.work(*phases), samples, tokens))
    return stages


def _parameters(run: RecordedRun) -> dict[str, int]:
    models, parameters = {}, run.measured.facts.parameters
    if run.is_pipelined:
        return {}
    for part in sorted(parameters, key=step_order):
        is_policy = phase_named(part.phase).runs_policy or part.target in ("old", None)
        models["policy" if is_policy else part.name.removeprefix(f"{names.LOGPROBS} ")] = parameters[part]
    about = run.measured.facts.about
    whole = {"policy": about.get(names.PARAMETERS), "frozen": about.get(names.FROZEN_PARAMETERS)}
    return models | {name: size for name, size in whole.items() if type(size) is int}


def _profiles(run: RecordedRun) -> tuple[list[ProfileEntry], list[str]]:
    """Return the run's profiles, and a note for each that was to be read and could not be."""
    ordered, unread = sorted(run.profiles, key=lambda one: (one.step, one.process)), []
    entries = [ProfileEntry(one.step, one.process.rank, one.path, _operators(one.operators)) for one in ordered]
    for entry, found in list(zip(entries, ordered, strict=True))[-_PROFILES_READ:]:
        try:
            entry.report = profile.build(Path(entry.path)) if found.is_here else None
        except (RecordError, OSError) as error:
            unread.append(f"The profile of step {entry.step} could not be read: {error}")
    return entries, unread


def _operators(texts: object) -> list[Operator]:
    """Return a profile's top operators from their attribute, in which a user may have put anything."""
    rows = [re.fullmatch(r"(\d+\.\d+) (\d+) (.+)", str(text)) for text in texts] if isinstance(texts, list) else []
    return [Operator(row[3], int(row[2]), float(row[1])) for row in rows if row]
