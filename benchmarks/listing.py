"""`otel-train list` on 1,000 runs, the first time that it sees them and later."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measure import alternate, ratio, show
from otel_train.analysis.listing import CACHE
from tests.recorded.archives import LABELLED

COMMAND = Path(sys.executable).with_name("otel-train")
RUNS = 1000


def seconds_of(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def first_time(runs: Path) -> float:
    (runs / CACHE).unlink(missing_ok=True)
    return seconds_of("list", runs)


with tempfile.TemporaryDirectory() as folder, tarfile.open(LABELLED / "finished.tar.xz") as archive:
    archive.extractall(folder, filter="data")
    runs = Path(folder, "runs")
    for number in range(RUNS):
        shutil.copytree(Path(folder, "finished"), run := runs / f"run-{number}")
        (run / f".pushed-{number:012x}").touch()  # No two real runs have the same files.
    contenders = partial(first_time, runs), partial(seconds_of, "list", runs), partial(seconds_of, "--version")
    first, later, start = alternate(*contenders, rounds=7)
    for when, seconds in (("the first time", first), ("later", later)):
        show(f"List, {RUNS:,} runs, {when}", f"{median(seconds):.2f} s", "1 s")
        show("  against --version", ratio(seconds, start, ".1f"))
    show("List --read, once", f"{seconds_of('list', '--read', runs):.0f} s")
