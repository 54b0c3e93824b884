"""What it costs to have the package installed, with the variable unset."""

import re
import subprocess
import sys
import timeit
from statistics import median

import torch  # noqa: F401  With it loaded, span() also asks whether it is being compiled.
from opentelemetry.trace import NoOpTracer

import otel_train
from benchmarks.measure import alternate, ratio, show

tracer = NoOpTracer()


def ours() -> None:
    with otel_train.span("forward"):
        pass


def theirs() -> None:
    with tracer.start_as_current_span("forward"):
        pass


def hook_microseconds() -> int:
    """Python's own account: a difference of two start-ups would drown in their noise."""
    log = subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
    return int(re.search(r"(\d+) \|\s+_otel_train_startup", log)[1])


show("Off: start-up hook", f"{median(hook_microseconds() for _ in range(21)) / 1000:.2f} ms", "1 ms")
times = alternate(*(lambda f=f: timeit.timeit(f, number=10_000) for f in (ours, theirs)), rounds=20)
show("Off: span() / OpenTelemetry's no-op span", ratio(*times), "1")
