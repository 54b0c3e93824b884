"""The part of a report that is about the whole job: its wall clock, its trainings, its roles and its stages."""

from dataclasses import dataclass
from statistics import fmean, median

from otel_train.analysis.diagnosis.checks import stops
from otel_train.analysis.model.balance import saved_by_balance
from otel_train.analysis.model.job import STARTUP, USEFUL
from otel_train.analysis.model.remote_calls import IDLE
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.startup import of_ranks
from otel_train.record.history import STEP
from otel_train.record.samples import Code
from otel_train.record.summary import RankStep


@dataclass
class JobTime:
    """The job's wall clock, split into accounts that add up to it.

    There is no `startup` account where the record does not say when the job started.
    """

    wall_seconds: float
    goodput: float | None  # The share that went to steps which were kept.
    launches: int
    steps_redone: int
    seconds: dict[str, float]
    runs: list[str]  # The ids of the runs that it is made of.
    endings: list[stops.LaunchEnding]  # Oldest first.


@dataclass
class TrainingEntry:
    """One training. The report's figures are of the one that is `shown`."""

    number: int
    launch: str
    first_step: int
    last_step: int
    steps: int
    step_median_seconds: float | None
    shown: bool


@dataclass
class RoleEntry:
    """One of several roles."""

    name: str
    processes: int
    idle_share: float  # Of the step, between calls.


@dataclass
class PipelineStage:
    """One stage of a pipeline, with its mean seconds a step on one of its ranks."""

    stage: int
    ranks: int
    own_seconds: float
    wait_seconds: float


@dataclass
class WhatIf:
    """How many times as fast steps would be."""

    balanced_speedup: float | None  # If all ranks took the same time over their work.


def role_entries(run: RecordedRun) -> list[RoleEntry]:
    def idle_share(view: RecordedRun) -> float:
        return (
            fmean(step.parts.get(IDLE, 0.0) for step in view.steady) / view.step_seconds if view.step_seconds else 0.0
        )

    return [RoleEntry(view.role, len(view.processes), idle_share(view)) for view in run.views if view.role is not None]


def pipeline_stages(run: RecordedRun) -> list[PipelineStage]:
    stages: dict[int, list[RankStep]] = {}
    for rank in run.rank_steps:
        stages.setdefault(rank.process.stage, []).append(rank)
    return [
        PipelineStage(
            stage,
            len({r.process for r in ranks}),
            fmean(r.self_seconds for r in ranks),
            fmean(r.waiting for r in ranks),
        )
        for stage, ranks in sorted(stages.items())
        if len(stages) > 1
    ]


def what_if(run: RecordedRun) -> WhatIf:
    saved = saved_by_balance(run)
    return WhatIf(None if saved is None or saved >= run.step_seconds else run.step_seconds / (run.step_seconds - saved))


def job_time(run: RecordedRun) -> JobTime:
    job = run.job
    seconds = {key: value for key, value in job.seconds.items() if value or job.has_start or key != STARTUP}
    goodput = seconds[USEFUL] / job.wall_seconds if job.wall_seconds else None
    runs = list(dict.fromkeys(attempt.process.run for attempt in job.attempts))
    endings, _ = stops.of_job(run)
    return JobTime(job.wall_seconds, goodput, job.launches or 1, job.steps_redone, seconds, runs, endings)


def training_entries(run: RecordedRun) -> list[TrainingEntry]:
    entries = []
    for number, training in enumerate(run.trainings, 1):
        first, last = training.attempts[0][STEP][0], training.attempts[-1][STEP][-1]
        pace = median(step.seconds for step in training.steady) if training.steady else None
        shown = training is run.measured
        entries.append(
            TrainingEntry(number, training.launch.id, int(first), int(last), training.step_count, pace, shown)
        )
    return entries


@dataclass
class StartupEntry:
    """One stage of the start-up, on the rank that the others waited for. They add up to that rank's start-up."""

    stage: str
    seconds: float
    rank: int
    code: Code | None  # The function that holds most of it.


def startup_entries(run: RecordedRun) -> list[StartupEntry]:
    """Return the stages of the measured launch's last start, largest first."""
    ranks = [rank for attempt in run.launch.attempts[-1:] for rank in of_ranks(run.launch.histories, attempt)]
    return [
        StartupEntry(one.stage, one.seconds, history.process.rank, one.cause.code if one.cause else None)
        for history, stages in ranks[:1]
        for one in stages
    ]
