"""Runs the planted jobs in real time. Each function here leaves a group of runs in `folder/otel-train-runs`."""

import functools
import json
import signal
import sys
import time
from pathlib import Path

from tests.recorded import scenarios
from tests.support import spans
from tests.support.launchers import by_deepspeed, by_srun, launcher, offline, on_older_trl
from tests.support.processes import run, started, until

LAUNCHES = {}
HANGS = (
    *("uneven", "lone collective", "skipped backward", "skipped then logs", "skipped accumulated"),
    *("stuck saving", "worker stuck"),
)


def launch(function):
    LAUNCHES[function.__name__] = function
    return function


def job(module, *arguments, ranks=1):
    return [*(launcher(ranks) if ranks > 1 else [sys.executable]), "-m", f"tests.jobs.{module}", *arguments]


def traced_as(run_id):
    return {"OTEL_TRAIN": 1, "OTEL_TRAIN_RUN_ID": run_id}


@launch
def two_ranks(folder):
    plan = [*scenarios.HEALTHY, *scenarios.ON_TWO_RANKS, *scenarios.IRREGULAR]
    run(job("planted", json.dumps(plan), ranks=2), folder)


@launch
def three_ranks(folder):
    run(job("planted", json.dumps([scenarios.HEALTHY[0], *scenarios.ON_EACH_OF_THREE]), ranks=3), folder)


@launch
def ddp(folder):
    in_backward = ["backward=0.15", "burst=300", "beside=1"]
    for name, options in {
        "saving": ["saving=0.3", "pace=0.2"],
        "reentrant": [*in_backward, "checkpoint=reentrant"],
        "no_sync": [*in_backward, "checkpoint=plain", "no_sync=1"],
    }.items():
        run(job("ddp", *options, ranks=2), folder, **traced_as(name))
    run(job("ddp", "optimizer=0.2", "skew=5", "later=1", ranks=2), folder, OTEL_TRAIN_RUN_ID="skewed")
    run(job("ddp", "forward=3", "at=3", ranks=2), folder, OTEL_TRAIN_HANG_SECONDS=1, **traced_as("moves_on"))
    run(job("budgeted", "slow", ranks=2), folder, OTEL_TRAIN_BUDGET="2%", **traced_as("budgeted"))
    by_srun(folder, ["-m", "tests.jobs.ddp", "forward=0.1"], [traced_as("srun")] * 2)


@launch
def hangs(folder):
    for how in HANGS:
        name, ranks = how.replace(" ", "_"), 1 if "worker" in how else 2
        with started(job("stuck", how, ranks=ranks), folder, OTEL_TRAIN_HANG_SECONDS=5, **traced_as(name)) as one:
            until(functools.partial(_have_all_hung, one, folder / "otel-train-runs" / name, ranks))


def _have_all_hung(process, run_folder, ranks):
    assert process.poll() is None, f"{run_folder.name} has ended: {process.log.read_text()}"
    return sum(span["train.phase"] == "hang" for span in spans.read(run_folder)) == ranks


@launch
def endings(folder):
    """Each job is ended `seconds` after it got to step 9."""
    for name, (how, ranks, limit, number, seconds) in {
        "holds_the_gil-terminated": ("regex", 1, 2, signal.SIGTERM, 4.5),
        "holds_the_gil-killed_early": ("regex", 1, 300, signal.SIGKILL, 4.5),
        "holds_the_gil-ctrl_c": ("regex", 1, 2, signal.SIGINT, 4.5),
        "sleeps-killed": ("sleep", 1, 2, signal.SIGKILL, 4.5),
        "sleeps-ctrl_c": ("sleep", 1, 300, signal.SIGINT, 4.5),
        "trains-ctrl_c": ("never", 1, 300, signal.SIGINT, 0.1),
        "trains-terminated": ("never", 1, 300, signal.SIGTERM, 0.1),
        "one_of_two_holds_the_gil-terminated": ("regex", 2, 2, signal.SIGTERM, 4.5),
        "one_of_two_sleeps-terminated": ("sleep", 2, 300, signal.SIGTERM, 4.5),
        "one_of_two_sleeps-ctrl_c": ("sleep", 2, 300, signal.SIGINT, 4.5),
        "two_train-ctrl_c": ("never", 2, 300, signal.SIGINT, 0.1),
    }.items():
        (folder / "ready").unlink(missing_ok=True)
        with started(job("ended", how, ranks=ranks), folder, OTEL_TRAIN_HANG_SECONDS=limit, **traced_as(name)) as one:
            until((folder / "ready").exists)
            time.sleep(seconds)
            one.send_signal(number)
            one.wait()
    run([*launcher(1), "--max-restarts=1", "-m", "tests.jobs.ended", "killed once"], folder, **traced_as("restarted"))


@launch
def pipelines(folder):
    run(job("pipeline", ranks=2), folder)


@launch
def loops(folder):
    run(job("slow"), folder)


@launch
def trainers(folder):
    run(job("slow_trainers"), folder)
    demo = [Path(sys.executable).with_name("otel-train"), "demo", "--ranks=2", "--fault=slow-reward"]
    run(demo, folder, OTEL_TRAIN_RUN_ID="demo")


@launch
def functions(folder):
    run(job("hot_functions"), folder)


@launch
def lost_time(folder):
    run(job("lost_time"), folder)
    run(job("lost_time", ranks=2), folder, warnings=2)  # Each rank warns of the missing hook.


@launch
def on_device(folder, *options):
    run(job("on_device", *options), folder)


@launch
def in_the_model(folder):
    run(job("in_the_model"), folder)


@launch
def whole_jobs(folder):
    run(job("resumed"), folder, check=False, **traced_as("killed"))
    run(job("resumed", "resume"), folder, **traced_as("resumed"))
    for places in (["vocabulary", "tally"], ["vocabulary"], ["tally"]):
        run(job("whole_jobs", "slow_in", *places), folder, OTEL_TRAIN_RUN_ID="-".join(places))
    run(job("whole_jobs", "leak"), folder, check=False, OTEL_TRAIN_RUN_ID="leak")


@launch
def other_stacks(folder):
    for version in ("0.17", "0.24"):
        on_older_trl(folder, version)
    for stage in (2, 3):
        by_deepspeed(folder, stage, OTEL_TRAIN_RUN_ID=f"zero-{stage}")


@launch
def roles(folder):
    runs = folder / "otel-train-runs"
    offline(folder, "cluster", "marked", OTEL_TRAIN_DIR=runs, OTEL_TRAIN_RUN_ID="ray")
    offline(folder, "verl_grpo", DELAYS=1, OTEL_TRAIN_DIR=runs, OTEL_TRAIN_RUN_ID="verl")
