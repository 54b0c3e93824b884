"""`otel-train list` on 1,000 runs, before and after their spans have been read."""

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
from tests.recorded.archives import LABELLED

COMMAND = Path(sys.executable).with_name("otel-train")
RUNS = 1000


def seconds_of(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as folder, tarfile.open(LABELLED / "finished.tar.xz") as archive:
    archive.extractall(folder, filter="data")
    runs = Path(folder, "runs")
    for number in range(RUNS):
        shutil.copytree(Path(folder, "finished"), run := runs / f"run-{number}")
        (run / f".pushed-{number:012x}").touch()  # No two real runs have the same files.
    for state in ("not read", "read"):
        listing, start = alternate(partial(seconds_of, "list", runs), partial(seconds_of, "--version"), rounds=7)
        show(f"List, {RUNS:,} runs whose spans are {state}", f"{median(listing):.2f} s", "1 s")
        show("  against --version", ratio(listing, start, ".1f"))
        if state == "not read":
            show("  reading them, once", f"{seconds_of('list', '--read', runs):.0f} s")
