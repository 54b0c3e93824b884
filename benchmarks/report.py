"""`otel-train report` on generated runs: one of 1,024 ranks, and one that has lasted a week."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import week
from benchmarks.measure import alternate, ratio, show
from tests.support import records
from tests.support.processes import faults

EXTRA = dict.fromkeys(("generate vllm", "clip", "log"), 0.05)  # With these, a rank's step is 10 spans.
WORK = {"train.tokens.real": 4096, "train.flops": 1e14}


def write(path: Path, steps: int) -> Path:
    phases = records.plus(lambda step, rank: EXTRA | {"reward judge": 0.2 * (rank == 700)})
    return records.write(
        path, phases, ranks=1024, steps=steps, attributes=lambda *_: dict.fromkeys(("rank", "forward"), WORK)
    )


def report(path: Path, straggler: int = 700) -> tuple[float, float]:
    """Seconds of CPU, and megabytes."""
    command = [sys.executable, "-c", "from otel_train.cli.main import main; main()", "report", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert faults(json.load(process.stdout)) == [("straggler", straggler, "reward", "judge")]
        *_, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


with tempfile.TemporaryDirectory() as folder:
    whole, tenth = write(Path(folder, "whole.jsonl"), 100), write(Path(folder, "tenth.jsonl"), 10)
    contenders = partial(report, whole), partial(report, tenth)
    (seconds, memory), (short, _) = (zip(*found, strict=True) for found in alternate(*contenders, rounds=3))
    show("Report, 1,024 ranks and a million spans", f"{median(seconds):.1f} s, {median(memory):.0f} MB")
    show("  against a tenth of the steps", ratio(seconds, short, ".1f"), "10")
    for step_seconds in (10, 1):
        with multiprocessing.get_context("fork").Pool(1) as apart:  # A child's peak memory starts at its parent's.
            run = apart.apply(week.write, (Path(folder, f"week-{step_seconds}"), step_seconds))
        seconds, memory = zip(*alternate(partial(report, run, straggler=5), rounds=3)[0], strict=True)
        show(
            f"Report, a week of 8 ranks and {step_seconds} s steps",
            f"{median(seconds):.1f} s, {median(memory):.0f} MB",
            "5 s",
        )
