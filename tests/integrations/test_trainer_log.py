"""OTEL_TRAIN_LOG, read back from real TensorBoard files."""

import json

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import tiny
from tests.support.processes import ROOT, missing, run


def scalars(folder):
    (path,) = folder.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(path)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def named_run(folder):
    (path,) = folder.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(path)).Reload()
    texts = [events.Tensors(tag)[0] for tag in events.Tags()["tensors"] if tag.startswith("otel_train/run_id")]
    return [text.tensor_proto.string_val[0].decode() for text in texts]


def train_with_trainer(folder):
    def judge(completions, **_):
        return [float(len(text)) for text in completions]

    judge.__name__ = "<judge>"
    trainer = tiny.grpo(folder, [judge], max_steps=6, logging_steps=2, report_to="tensorboard")
    trainer.train()
    return len(trainer.state.log_history)


def test_the_trainers_own_log_calls_carry_the_figures(traced, tmp_path):
    calls = train_with_trainer(tmp_path / "off")
    traced.start(log=True, peak_tflops=1, run_id="on")
    assert train_with_trainer(tmp_path / "on") == calls
    off, on = scalars(tmp_path / "off"), scalars(tmp_path / "on")
    ours = {tag.removeprefix("train/otel_train/"): on[tag] for tag in on.keys() - off.keys()}
    assert not any("otel_train" in tag for tag in off)
    assert (named_run(tmp_path / "off"), named_run(tmp_path / "on")) == ([], ["on"])
    assert {"step_seconds", "tokens_per_second", "mfu", "share/reward_judge_", "share/forward"} <= ours.keys()
    assert ours["step_seconds"].keys() == on["train/loss"].keys() == {2, 4, 6}

    steps = [step for step in traced().steps() if step.resource["train.run.id"] == "on"][3:5]
    seconds = sum(step.seconds for step in steps)
    assert ours["step_seconds"][6] == pytest.approx(seconds / 2)
    assert ours["tokens_per_second"][6] == pytest.approx(sum(step["train.tokens.real"] for step in steps) / seconds)
    assert sum(values.get(6, 0) for name, values in ours.items() if name.startswith("share/")) == pytest.approx(1)


def test_lightning_likewise(traced, tmp_path):
    tiny.fit_with_lightning(tmp_path / "off")
    traced.start(log=True, run_id="on")
    tiny.fit_with_lightning(tmp_path / "on")
    off, on = scalars(tmp_path / "off"), scalars(tmp_path / "on")
    assert {tag for tag in on if not tag.startswith("otel_train/")} == off.keys()
    assert on["otel_train/step_seconds"].keys() == on["otel_train/share/forward"].keys() == off["loss"].keys()
    assert (named_run(tmp_path / "off"), named_run(tmp_path / "on")) == ([], ["on"])


def test_evaluation_does_not_make_the_step_time_jump(traced, tmp_path, clock):
    class Slow(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.sleep(0.14)

        def on_prediction_step(self, *_, **__):
            clock.sleep(0.3)

    traced.start(log=True)
    given = {"eval_dataset": tiny.texts(4), "callbacks": [Slow()]}
    options = {"max_steps": 12, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    tiny.sft(tmp_path, trainer=given, report_to="tensorboard", **options).train()
    logged = list(scalars(tmp_path)["train/otel_train/step_seconds"].values())
    assert logged == pytest.approx([0.14] * 6, rel=0.02)


@pytest.mark.slow
def test_wandb_and_mlflow_lead_back_to_the_run(tmp_path):
    if not (python := ROOT / ".venv-trackers/bin/python").exists():
        missing("W&B and MLflow are not installed: run `make test-all`")
    run([python, "-m", "tests.stacks.tracked"], tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_LOG=1, OTEL_TRAIN_RUN_ID="ours")
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == {"wandb": "ours", "mlflow": "ours", "mlflow under lightning": "ours"}
