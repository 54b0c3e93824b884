"""Real trainings: cycles, several in one process, callbacks, and steps that teach nothing."""

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.processes import cli, kinds, report


def result_of(traced, *options):
    traced()
    return report(traced.folder, *options)


def test_collecting_experience_is_neither_evaluation_nor_a_slow_step(traced, clock):
    traced.start(stacks_hz=0)
    actor = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(actor.parameters())
    for _ in range(4):
        actor.eval()
        with torch.no_grad():
            for _ in range(30):
                actor(torch.randn(3))
                clock.sleep(0.02)
        actor.train()
        for _ in range(5):
            actor(torch.randn(30, 3)).sum().backward()
            optimizer.step()
    result = result_of(traced)
    assert {phase["phase"] for phase in result["phases"]} & {"eval", "generate"} == {"generate"}
    assert (result["cycle_steps"], result["findings"]) == (5, [])


def test_each_training_of_a_sweep_has_its_own_figures(traced, clock):
    for seconds in (0.02, 0.15):
        model = torch.nn.Linear(2, 1)
        model.register_forward_hook(lambda *_, seconds=seconds: clock.sleep(seconds))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.ones(2)).backward()
            optimizer.step()
    last = result_of(traced)
    assert [(entry["steps"], entry["shown"]) for entry in last["trainings"]] == [(5, False), (5, True)]
    assert report(traced.folder, "--training", 1)["step_median_seconds"] < 0.1 < last["step_median_seconds"]
    assert "2 trainings" in cli("report", traced.folder)


def test_two_trainers_are_two_trainings(traced, tmp_path):
    tiny.sft(tmp_path, max_steps=3).train()
    tiny.grpo(tmp_path, max_steps=3).train()
    phases = [{p["phase"] for p in result_of(traced, "--training", number)["phases"]} for number in (1, 2)]
    assert ["generate" in found for found in phases] == [False, True]


def test_a_callback_that_takes_time_appears_under_its_name(traced, tmp_path, clock):
    class Uploader(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.sleep(0.1)

    tiny.sft(tmp_path, max_steps=5, trainer={"callbacks": [Uploader()]}).train()
    seconds = {(phase["phase"], phase["target"]): phase["seconds"] for phase in result_of(traced)["phases"]}
    assert seconds["callback", "Uploader"] >= 0.1 > seconds["unexplained", None]


def test_a_lightning_logger_has_a_span_by_its_name(traced, clock):
    import lightning

    from tests.jobs.slow_trainers import QUIET, Diary, Regression, batches

    class Slow(Diary):
        def log_metrics(self, metrics, step=None):
            clock.sleep(0.1)  # A quick one leaves no span.

    trainer = lightning.Trainer(max_epochs=1, logger=Slow(0), log_every_n_steps=1, enable_progress_bar=False, **QUIET)
    trainer.fit(Regression(), batches(3))
    assert [step.one("callback Slow").parent.name for step in traced().steps()] == ["log"] * 3


@pytest.mark.parametrize("healthy", [False, True])
def test_completions_that_never_end_and_rewards_that_never_differ(traced, tmp_path, healthy):
    def grade(completions, **_):
        return [float(index * healthy) for index in range(len(completions))]

    policy = tiny.model()
    policy.lm_head.bias = torch.nn.Parameter(torch.tensor([-50, 3.0 if healthy else -50] + [0.0] * 14))
    tiny.grpo(
        tmp_path,
        [grade],
        policy,
        trainer={"train_dataset": tiny.prompts(length=12)},
        max_steps=4,
        max_completion_length=12,
    ).train()
    assert kinds(result_of(traced)) == ([] if healthy else ["truncation", "no_signal"])


@pytest.mark.parametrize("bad_step", [4, None])
def test_the_first_step_whose_loss_is_not_finite(traced, bad_step):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(1, 8):
        (model(torch.ones(2)) / (number != bad_step)).backward()
        optimizer.step()
    assert [(f["kind"], f["step"]) for f in result_of(traced)["findings"]] == [("nan", 4)] * bool(bad_step)
