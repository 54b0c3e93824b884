"""Signals always reach the program."""

import json
import sys

import pytest

from tests.support import spans
from tests.support.processes import python, run

pytestmark = pytest.mark.real_clock  # A manual clock is Python code, which would run in the collector's callback.


@pytest.mark.slow
def test_alarms_at_random_moments_all_get_through_and_tracing_goes_on(tmp_path):
    results = json.loads(run([sys.executable, "-m", "tests.jobs.signalled"], tmp_path).stdout)
    assert len(results) == 10
    for name, (sent, through) in results.items():
        assert (name, through) == (name, 0 if "flush" in name else sent)
        outline = ["reward"] if "marked" in name else ["forward", "backward", "optimizer SGD"]
        steps = spans.read(tmp_path / "otel-train-runs" / name).steps()
        assert [step.outline for step in steps[-20:]] == [outline] * 20, name


def test_a_signal_during_a_collection_is_not_discarded(tmp_path):
    code = """
import ctypes, functools, gc, signal, otel_train
otel_train.instrument()
signal.signal(signal.SIGALRM, signal.default_int_handler)
class Garbage:
    __del__ = functools.partial(ctypes.PyDLL(None)["raise"], signal.SIGALRM)  # It runs no Python.
with otel_train.step():
    gc.disable()
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    try:
        gc.collect()
    except KeyboardInterrupt:
        print("through")
"""
    assert python(code, tmp_path).stdout == "through\n"


def test_a_handler_that_has_uninstalled_itself_still_gets_through(tmp_path):
    code = """
import signal, otel_train
def limit(*details):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise TimeoutError
class Slow:
    def items(self):
        signal.raise_signal(signal.SIGALRM)
otel_train.instrument()
signal.signal(signal.SIGALRM, limit)
try:
    with otel_train.span("reward", attributes=Slow()):
        pass
except TimeoutError:
    print("through")
"""
    assert python(code, tmp_path).stdout == "through\n"
    assert spans.read(tmp_path).one("reward")["error.type"] == "TimeoutError"


def test_a_step_with_an_interrupted_call_is_not_taken_for_a_whole_one(tmp_path):
    code = """
import signal, torch, otel_train
from otel_train.integrations.torch_work import work
otel_train.instrument()
signal.signal(signal.SIGALRM, signal.default_int_handler)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for number in range(1, 9):
    if number == 6:  # The signal comes once the call's shapes are noted, and before the call itself is.
        work._consider_capture = lambda *_: signal.raise_signal(signal.SIGALRM)
    try:
        model(torch.ones(4, 8))
    except KeyboardInterrupt:
        del work._consider_capture
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
"""
    python(code, tmp_path)
    whole = 3 * 2 * 4 * 8 * 8  # Two passes forward, and the weight's gradient.
    flops = [step.attributes.get("train.flops") for step in spans.read(tmp_path).steps()]
    assert flops[4:] == [whole, None, whole, whole]
