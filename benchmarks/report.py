"""`otel-train report` on a generated run of 1,024 ranks, with a straggler planted in it."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import show
from tests.support import records
from tests.support.processes import faults

EXTRA = dict.fromkeys(("generate vllm", "clip", "log"), 0.05)  # With these, a rank's step is 10 spans.
PHASES = records.plus(lambda step, rank: EXTRA | {"reward judge": 0.2 * (rank == 700)})
WORK = {"train.tokens.real": 4096, "train.flops": 1e14}


def seconds_for(steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = records.write(
            Path(folder, "run.jsonl"),
            PHASES,
            ranks=1024,
            steps=steps,
            attributes=lambda *_: dict.fromkeys(("rank", "forward"), WORK),
        )
        began = time.perf_counter()
        output = subprocess.check_output([Path(sys.executable).with_name("otel-train"), "report", path, "--json"])
        assert faults(json.loads(output)) == [("straggler", 700, "reward", "judge")]
        return time.perf_counter() - began


tenth, whole = seconds_for(10), seconds_for(100)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
show("Report, 1,024 ranks and a million spans", f"{whole:.1f} s, {peak / 1e6:.0f} MB", "30 s, 1 GB")
show("  against a tenth of the steps", f"{whole / tenth:.1f} times", "10")
