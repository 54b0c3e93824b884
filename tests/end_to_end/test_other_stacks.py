"""Older TRL, models that are not causal, and a notebook."""

import json

import pytest

from tests.support import spans
from tests.support.launchers import on_older_trl, stacks_python
from tests.support.processes import faults, report, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", ["0.17", "0.24"])
def test_older_trl_has_its_spans_and_no_false_straggler(tmp_path, version):
    on_older_trl(tmp_path, version)
    local, served = (tmp_path / "otel-train-runs" / f"{name}-{version}" for name in ("local", "served"))
    step = spans.read(local).steps()[2]
    assert step.resource["train.library.trl"].startswith(version)
    wanted = {"generate transformers", "logprobs reference", "reward brevity", "reward judge", "forward", "backward"}
    assert wanted <= set(step.outline)
    assert step["train.flops"] > 0
    assert faults(report(local)) == [("straggler", 1, "reward", "judge")]
    assert {"weight_sync", "generate vllm"} <= set(spans.read(served).steps()[2].outline)
    assert faults(report(served)) == []


@pytest.mark.real_clock  # Operators are counted.
def test_diffusers_and_sentence_transformers_have_right_figures(tmp_path):
    run([stacks_python(), "-m", "tests.stacks.other_models"], tmp_path, HF_HUB_OFFLINE=1)
    for name in ("unet", "sentences"):
        truth = json.loads((tmp_path / f"{name}.json").read_text())
        step = spans.read(tmp_path / "otel-train-runs" / name).steps()[3]
        assert step["train.flops"] == pytest.approx(truth["flops"], rel=0.01)
        assert step.attributes.get("train.tokens.real") == truth.get("tokens")
        assert report(tmp_path / "otel-train-runs" / name)["parameters"] == {"policy": truth["parameters"]}


NOTEBOOK = """
import torch
%load_ext otel_train
import otel_train
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
otel_train.flush()
"""


def test_load_ext_switches_tracing_on_in_ipython(tmp_path):
    (tmp_path / "cells.ipy").write_text(NOTEBOOK)
    run([stacks_python(), "-m", "IPython", "cells.ipy"], tmp_path, IPYTHONDIR=tmp_path)
    assert len(spans.read(tmp_path / "otel-train-runs").steps()) == 3
