"""Hooks for Lightning, under both of its package names."""

import math

from otel_train import names
from otel_train.integrations.hooks import Around, Call, once, phase
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch import training
from otel_train.integrations.torch.saving import load_checkpoint
from otel_train.integrations.trainers import about, callbacks
from otel_train.passive import fields
from otel_train.tracing.recorder import Recorder


def fit(recorder: Recorder, call: Call) -> Around:
    trainer = call.instance.trainer
    recorder.use_device(trainer.strategy.root_device)
    callbacks.trace([*trainer.callbacks, *trainer.loggers])
    with training.led_by_trainer(recorder, trainer.default_root_dir, about.describe(vars(trainer))):
        yield


def restore(recorder: Recorder, call: Call) -> Around:
    if call.get(1, "checkpoint_path") and call.instance.trainer.state.fn == "fit":
        yield from load_checkpoint(recorder, call)


def epoch(recorder: Recorder, call: Call) -> Around:
    """Tell the recorder where the training will end. Lightning's own estimate may run the user's code."""
    trainer = call.instance.trainer
    ends = [trainer.max_steps] if trainer.max_steps > 0 else []
    epochs, batches = trainer.max_epochs or -1, trainer.num_training_batches
    # With manual optimisation a batch may be any number of steps, and a resumed epoch has fewer left than it says.
    is_regular = fields(trainer.lightning_module).get("_automatic_optimization") is True
    is_whole = not call.instance.epoch_loop.batch_progress.current.completed
    if epochs > 0 and math.isfinite(batches) and is_regular and is_whole:
        each = math.ceil(batches / trainer.accumulate_grad_batches)
        ends.append(trainer.global_step + (epochs - trainer.current_epoch) * each)
    recorder.steps.plan(min(ends, default=None))
    yield


def batch(recorder: Recorder, call: Call) -> Around:
    recorder.steps.begin(call.instance.trainer.global_step + 1)
    yield


def log(recorder: Recorder, call: Call) -> Around:
    """Record the logging, and add our figures to its metrics. If it has none, they would cause an extra logger call."""
    metrics = call.get(1, "metrics")
    if metrics and call.instance.trainer.training and (figures := training.current.log.figures(recorder)):
        call.set(1, "metrics", {**metrics, **figures})
    if recorder.in_training():
        with once(recorder, names.LOG):
            yield
            training.current.log.name_run(recorder, call.instance.trainer.loggers)


HOOKS = [
    Hook(f"{package}.{module}", path, function)
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module, path, function in (
        ("loops.fit_loop", "_FitLoop.run", fit),
        ("loops.fit_loop", "_FitLoop.advance", epoch),
        ("loops.training_epoch_loop", "_TrainingEpochLoop.advance", batch),
        ("loops.evaluation_loop", "_EvaluationLoop.run", phase(names.EVAL, alone=True)),
        ("strategies.strategy", "Strategy.training_step", phase(names.FORWARD)),
        ("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector.log_metrics", log),
        ("trainer.connectors.checkpoint_connector", "_CheckpointConnector._restore_modules_and_callbacks", restore),
        ("trainer.trainer", "Trainer.save_checkpoint", phase(names.CHECKPOINT)),
    )
]
