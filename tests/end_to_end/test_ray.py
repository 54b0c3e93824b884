"""The real Ray and verl, each started with no way out of this machine."""

import json
import re
from collections import Counter

import pytest

from tests.support import clocks, spans
from tests.support.launchers import offline
from tests.support.processes import cli, faults, kinds, report

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Return a function that gives a scenario's only run."""
    folder = tmp_path_factory.mktemp("cluster")
    with clocks.manual():
        offline(folder, "cluster", "marked", "unmarked", "misnamed", "dies", "terminated", "stuck", "ray_train")

    def run_of(scenario):
        log = (folder / scenario / "log.txt").read_text()
        assert "otel-train: warning" not in log
        assert ("possible hang" in log) == (scenario == "stuck"), log
        if scenario != "ray_train":  # On a busy machine, its controller logs timeouts of its own.
            assert ("Traceback" in log) == (scenario in ("dies", "terminated", "stuck")), log
        (only,) = (folder / scenario / "otel-train-runs").iterdir()
        return only

    return run_of


def test_a_marked_step_is_one_trace_over_all_the_processes(cluster):
    found = spans.read(cluster("marked"))
    assert len(found.named("step")) == 5
    last = found.named("step")[-1]  # The actors were killed right after it.
    roles = {
        name: [call.resource["train.role"] for call in last.find(f"call {name}")]
        for name in ("Generator.sample", "judge", "Learner.learn")
    }
    assert roles == {"Generator.sample": ["rollout"], "judge": ["reward"] * 2, "Learner.learn": ["trainer"] * 2}
    assert last.find("call Learner.learn")[0].outline.count("optimizer SGD") == 2


def test_a_role_comes_from_what_the_process_does_before_its_name(cluster):
    result = report(cluster("misnamed"))
    assert ([role["name"] for role in result["roles"]], faults(result)) == (["driver", "rollout"], [])
    assert (result["steps"], result["job"]["endings"][0]["how"]) == (5, "finished")


def test_the_report_has_each_role(cluster):
    result = report(cluster("marked"))
    assert (result["steps"], faults(result)) == (5, [])
    assert {role["name"] for role in result["roles"]} == {"driver", "rollout", "reward", "trainer"}
    assert "in role reward" in cli("report", cluster("marked"))


def test_headers_stay_out_of_what_the_dashboard_shows(cluster):
    variables = json.loads((cluster("marked").parents[1] / "variables.json").read_text())
    assert variables["OTEL_TRAIN"] == "1"
    assert "swordfish" not in str(variables)


def test_an_unmarked_job_is_one_run_with_no_false_alarm(cluster):
    result = report(cluster("unmarked"))
    assert (result["steps"], result["ranks"], result["findings"]) == (10, 2, [])


@pytest.mark.parametrize(
    ("scenario", "kind", "method"),
    [("dies", "crash", "die"), ("terminated", "crash", "die"), ("stuck", "hang", "stick")],
)
def test_an_actor_that_stops_in_a_call_is_named_with_its_role(cluster, scenario, kind, method):
    result = report(cluster(scenario))
    assert faults(result) == [(kind, 0, "call", f"Generator.{method}")]
    assert (result["findings"][0]["role"], result["findings"][0]["step"]) == ("rollout", 3)


def test_ray_trains_workers_end_cleanly(cluster):
    result = report(cluster("ray_train"))
    assert (result["steps"], result["ranks"], result["findings"]) == (4, 2, [])


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    with clocks.real():  # Its workers are never asked to finish, and write what they have as time passes.
        (folder / "log.txt").write_text(offline(folder, "verl_grpo").stdout)
    return folder


def test_verl_has_a_trace_for_each_of_its_steps(verl):
    (only,) = (verl / "otel-train-runs").iterdir()
    roots = spans.read(only).named("step")
    assert [root["train.step"] for root in roots] == [1, 2, 3, 4]
    phases = {"logprobs old", "logprobs reference", "advantages", "update actor", "weight_sync", "checkpoint", "eval"}
    assert phases | {"data", "generate", "log"} <= set(roots[3].one("rank 0").outline)
    assert len(roots[2].find("sample")) == 4  # Of 8.
    validated = [sample.children[0] for sample in roots[3].find("sample") if sample.outline == ["eval"]]  # Both.
    assert ["generate turn", "tool look_up", "generate turn", "reward grade"] in [s.outline for s in validated]


def test_tokens_are_verls_own_counts_and_leave_out_tool_output(verl):
    generated = Counter()
    for line in (verl / "answers.txt").read_text().splitlines():
        generated[int(line.split()[0])] += int(line.split()[1])
    trained = re.findall(r"perf/total_num_tokens:(\d+)", (verl / "log.txt").read_text())
    result = json.loads(cli("report", verl / "otel-train-runs", "--json", "--from", 3, "--to", 3))
    tokens = {(row["role"], row["phase"]): row["tokens"] for row in result["phases"] if row["tokens"]}
    assert (2 * tokens["trainer", "forward"], tokens["agent", "generate"]) == (int(trained[2]), generated[3])


def test_all_of_verls_processes_end_cleanly(verl):
    assert not {"crash", "hang"} & set(kinds(report(verl / "otel-train-runs")))
