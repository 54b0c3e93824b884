"""Checks the report on profiles from real GPUs, and measures what a very large one takes to read.

`python -m benchmarks.profiles FOLDER` compares each `<name>.json.gz` in the folder with its row in the table of the
README.md beside it, and exits with 1 if a share is off by more than a point. With no folder, it reads a made-up trace
of 1 GB.
"""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import show
from tests.support import profiles

SHARES = {"Idle": "idle_share", "Idle over the steps": "idle_share_of_steps"}
SHARES |= {"Exposed communication": "exposed_communication_share"}
REPORT = [Path(sys.executable).with_name("otel-train"), "report", "--json"]


def device_of(path: Path) -> dict[str, float]:
    return json.loads(subprocess.run([*REPORT, path], check=True, capture_output=True).stdout)["device"]


def expected_in(folder: Path) -> list[dict[str, str]]:
    """Return the rows of the table that has a column `File`."""
    table = re.search(r"^\| File .*\n(\|.*\n)+", (folder / "README.md").read_text(), re.MULTILINE)
    if table is None:
        sys.exit(f"{folder / 'README.md'} has no table that begins with a column `File`.")
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def check(folder: Path) -> bool:
    all_hold = True
    for row in expected_in(folder):
        device = device_of(folder / f"{row['File']}.json.gz")
        worst = max(abs(100 * device[key] - float(row[name].rstrip("%"))) for name, key in SHARES.items() if row[name])
        is_same_window = abs(device["window_seconds"] * 1e3 - float(row["Window, ms"])) < 0.1
        is_whole = is_same_window and device["kernels"] == int(row["Kernels"].replace(",", ""))
        show(
            row["File"],
            f"off by {worst:.2f} points, with {'the same' if is_whole else 'ANOTHER'} window and kernels",
            "1",
        )
        all_hold &= worst <= 1 and is_whole
    return all_hold


def read_a_gigabyte() -> None:
    """The events are as short as a profile's ever are, so that there are as many as can be."""
    step = [("kernel", f"kernel {at % 50}", at / 10, at / 10 + 0.05) for at in range(1000)]
    step += [("cpu_op", f"aten::operator_{at % 50}", at / 10, at / 10 + 0.08) for at in range(1000)]
    step += [("python_function", f"model.py({at}): forward", at / 10, at / 10 + 0.09) for at in range(1000)]
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "trace.json"), "w") as file:
            file.write('{"traceEvents": [{}')
            events = profiles.steps(step, count=1)
            while file.tell() < 1e9:
                file.write(f",{json.dumps(events)[1:-1]}")
                for event in events:
                    event["ts"] += 100_000
            file.write("]}")
        began = time.perf_counter()
        kernels = device_of(path)["kernels"]
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6 * 1.024
    show(f"A trace of 1 GB, with {3 * kernels / 1e6:.1f} million events", f"{seconds:.0f} s, {peak:.2f} GB", "2 GB")


if __name__ == "__main__":
    sys.exit(not check(Path(sys.argv[1]))) if sys.argv[1:] else read_a_gigabyte()
