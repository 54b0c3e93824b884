"""The manual's examples run, and its tables are complete."""

import os
import re
import sys
from pathlib import Path

import pytest

from otel_train import names, settings
from tests.support import spans
from tests.support.processes import ROOT, cli, free_port, python, run

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
OTEL_TRAIN = Path(sys.executable).with_name("otel-train")


def test_the_readmes_python(tmp_path):
    python(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], tmp_path)
    assert [step.outline for step in spans.read(tmp_path).steps()] == [["generate", "reward length"]] * 3


@pytest.mark.slow
def test_the_readmes_grpo_script_trains_a_real_model_into_jaeger(tmp_path, endpoint, jaeger):
    script = re.search(r"OTEL_TRAIN=1 python (\S+)", README)[1]
    assert "otel_train" not in (ROOT / script).read_text()
    endpoint.forward = jaeger.take
    run([sys.executable, ROOT / script], tmp_path, OTEL_TRAIN=1, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    assert "policy 135M" in run([OTEL_TRAIN, "report"], tmp_path).stdout
    served = jaeger.whole_trace(spans.read(tmp_path / "otel-train-runs"), step=2)
    assert {"generate transformers", "reward correct", "optimizer AdamW"} < {span["operationName"] for span in served}


@pytest.mark.slow
def test_the_readmes_demo(tmp_path):
    result = run([OTEL_TRAIN, *re.search(r"`otel-train (demo [^`]+)`", README)[1].split()], tmp_path)
    assert all(words in result.stdout for words in ("12 steps, 2 ranks", "reward judge"))
    assert "12/12" in result.stderr


@pytest.mark.slow
def test_the_demo_takes_a_real_model_and_the_plain_example_runs(tmp_path):
    from tests.support import tiny

    assert "Parameters: policy" in run([OTEL_TRAIN, "demo", "--model", tiny.saved(tmp_path / "model")], tmp_path).stdout
    run([sys.executable, ROOT / "examples/plain_loop.py"], tmp_path, OTEL_TRAIN=1)
    assert "augment noise" in cli("report", tmp_path / "otel-train-runs")


@pytest.mark.slow
def test_the_worked_example_runs_and_its_fix_takes_padding_away(tmp_path):
    page = (ROOT / "docs/example.md").read_text()
    line, added = (text[1:] for text in re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1].splitlines())
    script = (ROOT / "examples/train_sft.py").read_text().replace(": docstrings}", ": docstrings[:32]}")
    padding = []
    for name, text in (("before", script), ("after", script.replace(line, f"{line}\n{added}"))):
        (tmp_path / "train.py").write_text(text.replace("max_length=256", "max_length=32"))
        run([sys.executable, "train.py", name], tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_RUN_ID=f"run-{name}")
        steps = spans.read(tmp_path / f"otel-train-runs/run-{name}").steps()
        padding.append(sum(step["train.tokens.padding"] for step in steps))
    assert padding[1] < padding[0]
    shown = {command: run([OTEL_TRAIN, *command.split()], tmp_path).stdout for command in commands_in(page)}
    assert "distilbert/distilgpt2" in shown["report before"]
    assert re.search("train_sampling_strategy +random +group_by_length", shown["compare before after"])


def commands_in(page):
    return re.findall("^otel-train (.*)", page, re.MULTILINE)


@pytest.mark.slow
def test_the_slurm_script_with_stand_ins_for_slurm(tmp_path):
    script = re.search(r"```sh\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    stand_ins = 'srun() { "$@"; }; scontrol() { echo 127.0.0.1; }\n'
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for _ in range(3): model(torch.ones(2)).sum().backward(); optimizer.step()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    slurm = {"SLURM_SUBMIT_DIR": tmp_path, "SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 1, "SLURM_GPUS_ON_NODE": 2}
    local = {"PET_LOCAL_ADDR": "127.0.0.1", "PATH": f"{OTEL_TRAIN.parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-c", stand_ins + script.replace("29500", str(free_port()))]
    assert "Run slurm-7: 3 steps, 2 ranks" in run(command, tmp_path, **slurm, **local).stdout


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (page, anchor)


def test_every_setting_and_telemetry_name_is_documented():
    assert all(f"`{variable}`" in (ROOT / "docs/settings.md").read_text() for variable in settings.VARIABLES.values())
    page = (ROOT / "docs/telemetry.md").read_text()
    for name in (value for value in vars(names).values() if isinstance(value, str) and value.startswith("train.")):
        assert f"`{name}" in page or f"`.{name.rpartition('.')[2]}`" in page, name
