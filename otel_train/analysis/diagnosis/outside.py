"""Findings about the time outside the steps: what starting and restarting cost the job."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis import startup
from otel_train.analysis.diagnosis.finding import Finding, count, duration, of_the_job
from otel_train.analysis.diagnosis.price import speedup
from otel_train.analysis.model.job import REDONE, Job
from otel_train.analysis.model.run import RecordedRun

_SKIPPING_ADVICE = (
    "Use a data set that can save its position, such as with torchdata's StatefulDataLoader. Or set the Trainer's "
    "ignore_data_skip, which starts the data again."
)


def find(run: RecordedRun) -> Iterator[Finding]:
    job = run.job
    redone = [(_lost_work(job), job.seconds[REDONE])] if job.steps_redone else []
    for finding, saved in (*_skipping(run, job), *startup.find(run), *redone):
        seconds = saved / max(run.measured.step_count, 1)
        yield replace(finding, seconds=seconds, speedup=speedup(job.wall_seconds, saved))


def _skipping(run: RecordedRun, job: Job) -> Iterator[tuple[Finding, float]]:
    skipping = [s for s in run.states if s.alive and not s.stalled and f"{names.RESUME} skip" in s.open]
    if skipping:
        summary = (
            f"The job is not hung: it is skipping the batches that it has had, to resume at step {skipping[0].step}."
        )
    elif job.skipping >= max(1.0, 0.05 * job.wall_seconds):
        took = of_the_job(job.skipping, job.wall_seconds)
        summary = f"Skipping the batches that it had had, in order to resume, took {took}."
    else:
        return
    yield Finding("startup", summary, _SKIPPING_ADVICE, phase=names.RESUME, target="skip"), job.skipping


def _lost_work(job: Job) -> Finding:
    restarts = len(job.attempts) - 1
    summary = (
        f"{count(job.steps_redone, 'step')} had to be done again after {count(restarts, 'restart')}, which cost "
        f"{of_the_job(job.seconds[REDONE], job.wall_seconds)}."
    )
    saves = np.concatenate([attempt.seconds_in(names.CHECKPOINT) for attempt in job.attempts])
    if not saves.any():
        return Finding(
            "lost_work", summary, "No checkpoint was seen. Save one every so many steps, and resume from it."
        )
    # Young's rule: the square root of twice the cost of a save times the mean time between failures.
    save, steps = float(np.median(saves[saves > 0])), sum(attempt.step_count for attempt in job.attempts)
    best = max(round(math.sqrt(2 * save * job.usual_step * steps / restarts) / job.usual_step), 1)
    every = "step" if best == 1 else f"{best:,} steps"
    remedy = f"A save takes {duration(save)}. At this rate of failures, saving every {every} would have cost least."
    return Finding("lost_work", summary, remedy)
