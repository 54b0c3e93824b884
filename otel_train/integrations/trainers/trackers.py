"""Writes our run's id into the trainer's experiment trackers, so that a tracker's run leads back to ours."""

import sys
from collections.abc import Iterable

from otel_train.faults import contained
from otel_train.passive import fields, package_of

KEY = "otel_train/run_id"


def tag(run_id: str, loggers: Iterable[object]) -> None:
    """Tag the runs that W&B and MLflow have open, and those of the trainer's `loggers` or callbacks. It opens none."""
    with contained("Naming the run to W&B"):
        if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            run.config.update({KEY: run_id}, allow_val_change=True)
    with contained("Naming the run to MLflow"):
        if (mlflow := sys.modules.get("mlflow.tracking.fluent")) is not None and mlflow.active_run() is not None:
            mlflow.set_tag(KEY, run_id)
    for logger in loggers:
        with contained("Naming the run to a logger"):
            _tag_logger(run_id, logger)


def _tag_logger(run_id: str, logger: object) -> None:
    held = fields(logger)
    writer = held.get("tb_writer", held.get("_experiment"))
    if package_of(type(writer)) in ("torch", "tensorboardX"):
        writer.add_text(KEY, run_id)  # type: ignore[union-attr]
    if package_of(type(held.get("_mlflow_client"))) == "mlflow" and held.get("_run_id"):
        held["_mlflow_client"].set_tag(held["_run_id"], KEY, run_id)
