"""What is known of one model or one training does not outlive it."""

import os
import weakref

import peft
import pytest
import torch
import transformers

from otel_train import span
from tests.support import oracle, spans, tiny
from tests.support.processes import report

IDS = [2, 3, 4, 5]


def trainer_of(model, folder, kind=transformers.Trainer):
    arguments = transformers.TrainingArguments(folder, max_steps=1, per_device_train_batch_size=1, **tiny.QUIET)
    return kind(model, arguments, train_dataset=[{"input_ids": IDS, "labels": IDS}])


def plain_step(model, optimizer):
    model(torch.tensor([IDS])).logits.sum().backward()
    optimizer.step()


@pytest.mark.parametrize("loop", ["trainer", "same optimizer"])
def test_an_adapter_that_is_added_to_a_known_model_is_seen(traced, tmp_path, loop):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters())
    model.generate(torch.tensor([IDS]), max_new_tokens=1)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    if loop == "trainer":
        trainer_of(model, tmp_path).train()
    else:
        plain_step(model.train(), optimizer)
    step = traced().steps()[-1]
    forward, backward = oracle.training(model, [IDS])
    assert (step.one("forward").outline, step["train.tokens.real"]) == ([], 4)
    assert step.one("forward")["train.flops"] == pytest.approx(forward, rel=0.002)
    assert step.one("backward")["train.flops"] == pytest.approx(backward, rel=0.002)


def test_a_plain_loop_after_a_parallel_trainer_starts_clean(traced, tmp_path):
    class Parallel(transformers.Trainer):
        def get_tp_size(self):
            return 2

        def get_cp_size(self):
            return 2

    model = tiny.model()
    trainer_of(model, tmp_path, Parallel).train()
    plain_step(model, torch.optim.SGD(model.parameters()))
    first, second = traced().steps()
    assert (first["train.batch.ranks"], "train.flops" in first) == (2, False)
    assert ("train.batch.ranks" in second, "train.flops" in second) == (False, True)


def test_a_model_or_an_optimizer_that_dies_runs_no_python_of_ours(traced):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters())
    plain_step(model, optimizer)
    callbacks = [ref.__callback__ for held in (model, model.model, optimizer) for ref in weakref.getweakrefs(held)]
    assert any(callbacks)
    assert not any(
        "otel_train" in callback.__code__.co_filename for callback in callbacks if hasattr(callback, "__code__")
    )


def test_a_forked_worker_never_touches_the_device(traced, npu):
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            before = npu.events
            with span("decode"):
                return torch.tensor([npu.events - before, os.getpid()], dtype=torch.float64)

    traced.start(device="npu")
    model, seen = torch.nn.Linear(2, 2).double(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
            model(batch).sum().backward()
            optimizer.step()
            seen += batch.tolist()
    assert [(events, pid != os.getpid()) for events, pid in seen] == [(0, True)] * 4
    assert [step["train.timing"] for step in traced().steps()] == ["events"] * 4
    assert len(list(traced.folder.glob("*/*.state"))) == 1


def test_evaluation_before_the_first_step_is_evaluation(traced):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters())
    with torch.no_grad():
        for _ in range(5):
            model.eval()(torch.tensor([IDS]))
    plain_step(model.train(), optimizer)
    found = traced()
    assert found.one("rank 0")["train.tokens.real"] == 4
    assert ["train.evaluation" in forward for forward in found.named("forward")] == [True] * 5 + [False]


@pytest.mark.parametrize("passes", [3, 120])
def test_a_loop_that_makes_new_weights_is_told_once_how_to_mark_a_step(traced, warnings, passes):
    weight = torch.ones(1, requires_grad=True)
    for _ in range(passes):
        weight.square().backward()
        weight = (weight - 0.001 * weight.grad).detach().requires_grad_()
    traced()
    (warning,) = warnings()
    assert "otel_train.step()" in warning


def test_a_trainers_name_and_listed_settings_are_recorded_and_no_other_text(traced, tmp_path):
    tiny.sft(tmp_path, run_name="warm-up 7", gradient_accumulation_steps=2, hub_model_id="private/name").train()
    assert traced().steps()[0]["train.config.gradient_accumulation_steps"] == 2
    assert "private" not in "".join(spans.lines(traced.folder))
    assert report(traced.folder)["run_name"] == "warm-up 7"
