"""What real loops leave in the record, from which the report names a cause. tests/recorded judges the findings."""

import pytest
import torch
from torch import nn

import otel_train
from tests.jobs import slow
from tests.support import tiny
from tests.support.sampling import until_sampled


def anomaly_detection(fixed):
    with torch.autograd.set_detect_anomaly(not fixed):
        slow.train(nn.Linear(4, 4), torch.ones(3, 4))


def dense_embedding(fixed):
    model = nn.Sequential(nn.Embedding(200_000, 64, sparse=fixed), nn.Linear(64, 64))
    slow.train(model, torch.ones(3, 4, dtype=torch.long))


def workers_start(fixed):
    loader = torch.utils.data.DataLoader(torch.ones(2, 4), num_workers=1, persistent_workers=fixed)
    slow.train(nn.Linear(4, 4), (batch for _ in range(3) for batch in loader))


def no_kv_cache(fixed):
    model = tiny.model()
    for _ in range(3):
        with otel_train.step():
            model.generate(torch.full((1, 2), 3), max_new_tokens=2, use_cache=fixed)


@pytest.mark.parametrize("fixed", [False, True], ids=["slow", "fixed"])
@pytest.mark.parametrize(
    ("job", "setting"),
    [
        (anomaly_detection, "detect_anomaly"),
        (dense_embedding, "dense_embedding"),
        (slow.sliced_in_a_loop, "sliced_in_a_loop"),
        (workers_start, "workers_start"),
        (no_kv_cache, "no_kv_cache"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_slow_setting_is_noted_on_the_spans_that_ran_under_it(traced, job, setting, fixed):
    job(fixed)
    later = [span for span in traced() if span["train.step"] > 1 and "train.setting" in span]
    assert {span["train.setting"] for span in later} == (set() if fixed else {setting})


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, values):
        self.function()
        return super().forward(values)


@pytest.mark.real_clock
@pytest.mark.parametrize(
    ("function", "stack"),
    [
        (slow.position_table, r"forward;own;.*position_table \("),
        (lambda: slow.causal_mask(100), r"forward;own;\(tensor loop\);.*causal_mask \("),
        (lambda: nn.functional.linear(torch.ones(700, 700), torch.ones(700, 700)), "forward;model;"),
    ],
    ids=["Python", "a tensor loop", "a layer"],
)
def test_a_sample_inside_the_model_says_whether_it_is_the_models_work(traced, function, stack):
    model = Calling(function)
    assert until_sampled(traced, lambda: model(torch.ones(4)), stack)


@pytest.mark.real_clock
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_workers_stack_reaches_the_trainers_record_and_the_worker_leaves_no_file(traced, method):
    loader = torch.utils.data.DataLoader(slow.Rows(0.1, 10**6), None, num_workers=1, multiprocessing_context=method)
    batches = (batch for _ in range(1) for batch in loader)  # The worker starts in the first step.
    assert until_sampled(traced, lambda: next(batches), r"data;worker;time.sleep;.*read_row \(")
    assert len(list(traced.folder.glob("*/*.state"))) == 1
