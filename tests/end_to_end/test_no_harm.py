"""With default settings, a traced job does just what it does untraced."""

import json
import sys

import pytest

from tests.support import spans
from tests.support.processes import python, run

LOOP = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train(steps, work=lambda number: None):
    for number in range(1, steps + 1):
        loss = model(torch.ones(4, 8)).sum()
        work(number)
        loss.backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_no_function_of_the_jobs_is_called_more_often_and_it_gets_its_own_objects_back(tmp_path):
    job = [sys.executable, "-m", "tests.jobs.watchful"]
    results = [run(job, tmp_path, OTEL_TRAIN=switch) for switch in (0, 1)]
    untraced, traced = (json.loads(result.stdout.splitlines()[-1]) for result in results)
    assert traced == untraced
    assert len(traced["calls"]) > 25
    assert traced["swapped"] == [False] * 6
    for warning in ("this is shown once", "Implicit dimension choice"):
        before, after = (result.stderr.count(f"Warning: {warning}") for result in results)
        assert after == before > 0
    steps = spans.read(tmp_path).steps()
    assert (len(steps), sum("train.flops" in step for step in steps) > 10) == (22, True)


@pytest.mark.slow
def test_a_census_calls_nothing_allocates_nothing_keeps_nothing_and_resets_no_peak(tmp_path, capped_library):
    job = [sys.executable, "-m", "tests.jobs.watchful", capped_library]
    results = [run(job, tmp_path, OTEL_TRAIN=switch, OTEL_TRAIN_DEVICE="npu") for switch in (0, 1)]
    untraced, traced = (json.loads(result.stdout.splitlines()[-1]) for result in results)
    assert traced == untraced
    assert "ran out of memory" in results[1].stderr
    assert sum("train.memory.account" in step for step in spans.read(tmp_path).steps()) >= 2


def test_no_profiler_starts_and_the_programs_own_tools_work(tmp_path):
    code = """
from torch.utils.checkpoint import checkpoint
def work(number):
    assert not torch.autograd._profiler_enabled()
    checkpoint(lambda x, _: x.tanh(), model.bias, {(0, 1): 2**63 + 5}, use_reentrant=True)
    with torch.autograd.profiler.emit_itt():
        model(torch.ones(4, 8)).sum().backward()
train(5, work)
@torch.jit.script
def learn(loss: torch.Tensor):
    torch.autograd.backward(loss)
"""
    (tmp_path / "job.py").write_text(LOOP + code)
    run([sys.executable, "job.py"], tmp_path, OTEL_TRAIN=1)
    assert spans.read(tmp_path).steps()[-1]["train.flops"] == 4 * 2 * 4 * 8 * 8


def test_a_thread_that_ends_in_a_counted_step_leaves_the_exit_alone(tmp_path):
    code = """
import concurrent.futures
def fail(number):
    if number == 2:
        raise torch.OutOfMemoryError
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    print(type(pool.submit(train, 4, fail).exception()).__name__)
"""
    assert python(LOOP + code, tmp_path, OTEL_TRAIN=1).stdout == "OutOfMemoryError\n"


def test_a_job_that_blocks_sigterm_while_it_saves_is_not_killed_through_our_threads(tmp_path):
    code = """
import os, signal
train(3)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.kill(os.getpid(), signal.SIGTERM)
print(signal.sigwait({signal.SIGTERM}).name)
"""
    assert python(LOOP + code, tmp_path, OTEL_TRAIN=1, OPENBLAS_NUM_THREADS=1).stdout == "SIGTERM\n"


def test_a_span_in_a_forked_child_starts_no_run(tmp_path):
    code = """
import os, sys, otel_train
otel_train.instrument()
with otel_train.step():
    for _ in range(3):
        if not (child := os.fork()):
            with otel_train.span("reward", "sandbox"):
                sys.exit()
        os.waitpid(child, 0)
"""
    python(code, tmp_path)
    assert len(list((tmp_path / "otel-train-runs").glob("*/run.json"))) == 1
    assert [span.name for span in spans.read(tmp_path)] == ["rank 0", "step"]


def test_a_profile_does_not_make_the_programs_warning_repeat(tmp_path):
    code = "import warnings; train(6, lambda number: warnings.warn('mine'))"
    assert python(LOOP + code, tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_PROFILE_STEPS=3).stderr.count("Warning: mine") <= 2
    assert python(LOOP + code, tmp_path, OTEL_TRAIN=1).stderr.count("Warning: mine") == 1


ENDS_DURING_A_COLLECTION = """
import atexit, gc, threading

class Garbage:
    def __init__(self, tensors):
        self.cycle, self.tensors = self, tensors

    def __del__(self):
        if threading.current_thread().name != "otel-train-monitor":
            Garbage(self.tensors)
            return
        collecting.set()
        exiting.wait()
        self.tensors.clear()
        print("collected", flush=True)

train(3)
collecting, exiting = threading.Event(), threading.Event()
atexit.register(exiting.set)
tensors = [torch.ones(1) for _ in range(100_000)]
gc.freeze()
gc.collect()
gc.set_threshold(1, 1, 1)
Garbage(tensors)
collecting.wait()
"""


def test_a_job_that_ends_while_our_thread_collects_its_tensors_is_not_aborted(tmp_path):
    assert python(LOOP + ENDS_DURING_A_COLLECTION, tmp_path, OTEL_TRAIN=1).stdout == "collected\n"
