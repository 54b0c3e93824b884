"""`otel-train demo`: launches an ordinary GRPO script with the variable set, as a user would."""

import importlib.util
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from otel_train import settings
from otel_train.analysis import report
from otel_train.analysis.reading.opening import files_of
from otel_train.cli import runs
from otel_train.clock import timestamp
from otel_train.views import text


def run_demo(model: str | None, steps: int, ranks: int, fault: str | None) -> None:
    if missing := [name for name in ("torch", "trl") if importlib.util.find_spec(name) is None]:
        raise click.ClickException(f"The demo trains with {' and '.join(missing)}: `pip install {' '.join(missing)}`.")
    chosen = settings.load()
    run_id = chosen.run_id or f"demo-{timestamp()}-{secrets.token_hex(2)}"
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        command.append(f"--master-port={_free_port()}")
    command += ["-m", "otel_train.cli.demo_job", f"--steps={steps}"]
    if model:
        command.append(f"--model={model}")
    if fault:
        command.append("--slow-reward")

    with tempfile.TemporaryDirectory() as scratch:
        root = chosen.dir or Path(scratch)
        environment = {"OMP_NUM_THREADS": "1"} if ranks > 1 or not model else {}
        if not model:
            environment["USE_HUB_KERNELS"] = "NO"  # On a GPU, Transformers would download some.
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, settings.SWITCH: "1"}
        environment |= {settings.VARIABLES["dir"]: str(root), settings.VARIABLES["run_id"]: run_id}
        click.echo(f"Training {model or 'a tiny model'} with GRPO for {steps} steps, under OTEL_TRAIN=1.", err=True)
        if status := subprocess.run([*command, f"--output={scratch}"], env=environment, check=False).returncode:
            raise click.ClickException(f"Training failed with status {status}. Its error is above.")
        if not (root / run_id).exists():
            raise click.ClickException("Training left no record. `otel-train doctor` checks the installation.")
        click.echo()
        text.print_report(report.build(runs.read(files_of([root / run_id]))), text.console())
    if chosen.dir:
        click.echo("\n`otel-train report --html` shows this run as a page, with a timeline.")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
