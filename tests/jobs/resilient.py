"""A seeded loop to which something bad happens. It prints a digest of its state, and the seconds that its exit took."""

import atexit
import hashlib
import os
import random
import resource
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import otel_train
from otel_train.clock import clock
from tests.jobs import sleep
from tests.support import clocks

ended = []
atexit.register(lambda: ended and print(clock.seconds() - ended[0]))  # It runs after tracing's own exit.

import torch  # noqa: E402

event = sys.argv[1]
if event == "restart":  # It loads the command line too, which the other jobs must do without.
    from tests.support.processes import until
warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12, at a fork.
random.seed(0)
torch.manual_seed(0)
if event == "no exporter":
    sys.modules["opentelemetry.exporter.otlp.proto.http.trace_exporter"] = None
weights = torch.randn(8)
for number in range(1, 9):
    with otel_train.step():
        with otel_train.span("forward"):
            weights += torch.randn(8) * random.random()
            sleep(0.03)
            if number == 4 and event == "fork" and (child := os.fork()):
                os.waitpid(child, 0)
                child = None
        if number == 4 and event == "fork" and child == 0:
            sys.exit()
        if number == 4 and event == "clock steps":
            clocks.current.wall_offset -= 3600 * 10**9
        if number == 4 and event == "flood":
            for _ in range(1_000_000):
                with otel_train.span("tiny"):
                    pass
            with otel_train.span("optimizer"):
                pass
        if number == 4 and event == "huge attribute":
            with otel_train.span("big", attributes={"text": "x" * 10**7}):
                pass
        if number >= 4 and event == "many targets":
            for index in range(2000 - 10):
                with otel_train.span("tool", f"call-{number}-{index}"):
                    pass
    if number == 8 and event == "collector stalls":
        otel_train.flush(0)
        time.sleep(0.3)  # Most often the sender meets the failure in this time. The outcome is the same if not.
        clocks.current.expect_stall("send")
        clocks.current.skip_waits()
    if number == 2 and event == "restart":
        otel_train.flush()
        Path("sent").touch()
        until(lambda: Path("down").exists())
    if number == 5 and event == "restart":
        clocks.current.expect_stall("send")
        until(lambda: sleep(1) or otel_train.faults.warnings)
        Path("warned").touch()
        until(lambda: sleep(1) or Path("back").exists())
    if number == 3 and event == "folder deleted":
        otel_train.flush()
        shutil.rmtree("otel-train-runs")
    if number in (3, 5) and event == "disk full":
        # A limit on file size fails a write halfway, as a full disk does.
        otel_train.flush()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        size = max(
            os.path.getsize(f"{at}/{name}") for at, _, names in os.walk(".") for name in names if "jsonl" in name
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100 if number == 3 else -1, -1))
state = weights.tolist(), random.getstate(), torch.get_rng_state().tolist()
print(hashlib.sha256(repr(state).encode()).hexdigest())
ended.append(clock.seconds())
