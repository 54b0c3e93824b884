"""Work after the last step does not stretch it."""

import gc
import io

import pytest
import torch

from otel_train import span
from otel_train.clock import clock
from tests.support.processes import report


class SlowToFree:
    def __del__(self):
        clock.sleep(0.1)


def collect_garbage_later():
    clock.sleep(0.6)
    garbage = SlowToFree()
    garbage.cycle = garbage
    del garbage
    gc.collect()


def save_later():
    clock.sleep(0.6)
    torch.save({}, io.BytesIO())


@span("export")
def work_in_a_new_span():
    clock.sleep(0.6)


def leave_a_span_open():
    span("log").__enter__()
    clock.sleep(0.6)


@pytest.mark.parametrize(
    ("afterwards", "outside"),
    [
        (collect_garbage_later, []),
        (save_later, ["checkpoint"]),
        (work_in_a_new_span, ["export"]),
        (leave_a_span_open, []),
    ],
)
def test_the_last_step_is_like_the_others(traced, afterwards, outside):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        with span("metrics"):
            clock.sleep(0.02)
    afterwards()
    last = traced().steps()[-1]
    assert (last["train.step"], last.outline[:4]) == (6, ["forward", "backward", "optimizer SGD", "metrics"])
    assert last.seconds == pytest.approx(0.02, abs=0.001)
    assert [row["phase"] for row in report(traced.folder)["outside_steps"]] == outside
