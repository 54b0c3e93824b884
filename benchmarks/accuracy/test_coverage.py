"""How much of a real step the spans explain, and where the samples of a healthy or a busy job fall."""

import sys

import pytest

from tests.end_to_end.test_engines import job, server  # noqa: F401
from tests.front_ends import workplace
from tests.integrations.test_trainers import make
from tests.support.processes import kinds, report, run


def most_explained(steps):
    return max(sum(child.seconds for child in step.children) / step.seconds for step in steps)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "SFT", "DPO", "KTO", "Reward", "Distillation"])
def test_spans_explain_95_percent_of_a_step_of_over_200_ms(traced, tmp_path, name):
    make(name, tmp_path, hidden_size=256, intermediate_size=1024).train()
    assert most_explained(traced().steps()[1:]) >= 0.95


@pytest.mark.parametrize("command", workplace.COMMANDS)
def test_under_5_percent_of_a_front_ends_step_is_unexplained(tmp_path, command, capsys):
    workplace.prepare(tmp_path, width=768)
    workplace.command(tmp_path, *workplace.COMMANDS[command])
    result = report(tmp_path / "otel-train-runs")
    (share,) = (row["share"] for row in result["phases"] if row["phase"] == "unexplained")
    with capsys.disabled():
        print(f"\n{command}: {share:.1%} of {result['step_median_seconds']:.2f} s is unexplained.", kinds(result))
    assert share < 0.05


def test_so_they_do_under_async_grpo(tmp_path, server):  # noqa: F811
    assert most_explained(job(tmp_path, "asynchronous", SERVER=server[0]).steps()) >= 0.95


def test_the_hottest_function_is_found_among_collections_and_short_lived_threads(tmp_path):
    run([sys.executable, "-m", "tests.jobs.sampled", "12"], tmp_path)
    assert report(tmp_path / "otel-train-runs")["functions"][0]["code"]["function"] in ("descend", "Cycle.__del__")
