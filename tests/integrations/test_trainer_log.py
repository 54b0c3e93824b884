"""OTEL_TRAIN_LOG, read back from real TensorBoard files."""

import lightning
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import tiny


def scalars(folder):
    (path,) = folder.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(path)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def train_with_trainer(folder):
    def judge(completions, **_):
        return [float(len(text)) for text in completions]

    judge.__name__ = "<judge>"
    trainer = tiny.grpo(folder, [judge], max_steps=6, logging_steps=2, report_to="tensorboard")
    trainer.train()
    return len(trainer.state.log_history)


def train_with_lightning(folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=6, log_every_n_steps=2, default_root_dir=folder, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 2)))


def test_the_trainers_own_log_calls_carry_the_figures(traced, tmp_path):
    calls = train_with_trainer(tmp_path / "off")
    traced.start(log=True, peak_tflops=1, run_id="on")
    assert train_with_trainer(tmp_path / "on") == calls
    off, on = scalars(tmp_path / "off"), scalars(tmp_path / "on")
    ours = {tag.removeprefix("train/otel_train/"): on[tag] for tag in on.keys() - off.keys()}
    assert not any("otel_train" in tag for tag in off)
    assert {"step_seconds", "tokens_per_second", "mfu", "share/reward_judge_", "share/forward"} <= ours.keys()
    assert ours["step_seconds"].keys() == on["train/loss"].keys() == {2, 4, 6}

    steps = [step for step in traced().steps() if step.resource["train.run.id"] == "on"][3:5]
    seconds = sum(step.seconds for step in steps)
    assert ours["step_seconds"][6] == pytest.approx(seconds / 2)
    assert ours["tokens_per_second"][6] == pytest.approx(sum(step["train.tokens.real"] for step in steps) / seconds)
    assert sum(values.get(6, 0) for name, values in ours.items() if name.startswith("share/")) == pytest.approx(1)


def test_lightning_likewise(traced, tmp_path):
    train_with_lightning(tmp_path / "off")
    traced.start(log=True)
    train_with_lightning(tmp_path / "on")
    off, on = scalars(tmp_path / "off"), scalars(tmp_path / "on")
    assert {tag for tag in on if not tag.startswith("otel_train/")} == off.keys()
    assert on["otel_train/step_seconds"].keys() == on["otel_train/share/forward"].keys() == off["loss"].keys()
