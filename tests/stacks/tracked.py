"""A Trainer and a Lightning module that log to W&B and MLflow. It prints the run id that each tracker was given.

W&B is disabled, which keeps its client's config and starts no service. MLflow writes to a folder.
"""

import json
import os
from pathlib import Path

os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(MLFLOW_TRACKING_URI=Path("mlruns").absolute().as_uri(), MLFLOW_ALLOW_FILE_STORE="true")

import mlflow
import wandb
from lightning.pytorch.loggers import MLFlowLogger

from tests.support import tiny

KEY = "otel_train/run_id"

tiny.sft(Path(), max_steps=4, logging_steps=2, report_to=["wandb", "mlflow"]).train()
found = {"wandb": wandb.run.config.get(KEY), "mlflow": mlflow.last_active_run().data.tags.get(KEY)}
tiny.fit_with_lightning(Path(), logger=(logger := MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])))
found["mlflow under lightning"] = mlflow.get_run(logger.run_id).data.tags.get(KEY)
Path("found.json").write_text(json.dumps(found))
