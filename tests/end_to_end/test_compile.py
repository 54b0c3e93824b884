import json
import sys

import pytest

from tests.support import spans
from tests.support.processes import report, run

pytestmark = pytest.mark.slow

JOB = [sys.executable, "-m", "tests.jobs.compiled"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(scope="module")
def traced(folder):
    return json.loads(run([*JOB, "traced"], folder, OTEL_TRAIN=1).stdout)


@pytest.fixture(scope="module")
def untraced(folder):
    return json.loads(run([*JOB, "plain"], folder).stdout)


def test_tracing_adds_no_graph_break_and_no_recompile(untraced, traced):
    assert traced == untraced
    assert traced["break_in_a_span"] == traced["break_in_no_span"]
    graphs = {"full_graph": 1, "padding_free": 1, "recompiles": 2, "collectives": 2}
    assert {name: len(untraced[name][0]) for name in graphs} == graphs


def test_nor_does_it_when_switched_on_after_dynamo_was_imported(untraced, tmp_path):
    assert json.loads(run([*JOB, "traced"], tmp_path).stdout) == untraced


@pytest.mark.parametrize("name", ["full_graph", "graph_breaks", "in_place_by_block", "padding_free"])
def test_a_compiled_model_has_its_steps_and_compiling_is_a_span(traced, folder, name):
    steps = spans.read(folder / "otel-train-runs" / name).steps()
    assert [step.outline for step in steps] == [["forward", "backward", "optimizer SGD"]] * 3
    assert any(name.startswith("compile ") for name in steps[0].one("forward").outline)
    assert steps[2].one("forward").outline == []
    if name == "padding_free":
        assert [step.one("forward")["train.sequences"] for step in steps] == [2, 2, 1]


def test_a_recompile_is_a_finding_with_its_reason(traced, folder):
    (finding,) = (f for f in report(folder / "otel-train-runs/recompiles")["findings"] if f["kind"] == "recompile")
    assert finding["step"] == 4
    assert "size mismatch" in finding["summary"]
