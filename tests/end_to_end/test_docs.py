"""The manual's examples run, and its tables are complete."""

import re
import sys
from pathlib import Path

import pytest

from otel_train import names, settings
from tests.support import spans
from tests.support.processes import ROOT, cli, python, run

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


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()


def test_every_setting_and_telemetry_name_is_documented():
    assert all(f"`{variable}`" in (ROOT / "docs/settings.md").read_text() for variable in settings.VARIABLES.values())
    page = (ROOT / "docs/telemetry.md").read_text()
    for name in (value for value in vars(names).values() if isinstance(value, str) and value.startswith("train.")):
        assert f"`{name}" in page or f"`.{name.rpartition('.')[2]}`" in page, name
