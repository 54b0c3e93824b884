"""A job's whole story: its start, its cycles, its roles, and how it ended."""

import pytest

from tests.support import spans
from tests.support.processes import cli, faults, kinds, of_kind, report


def test_a_trainer_that_is_killed_and_resumes(recorded):
    result = report(recorded("whole_jobs/resumed"))
    job = result["job"]
    assert (job["launches"], job["steps_redone"], len(job["runs"])) == (2, 4, 2)
    assert job["seconds"]["redone"] == pytest.approx(job["seconds"]["useful"] / 3, rel=0.5)
    assert job["seconds"]["resuming"] >= 4
    assert "saving every" in of_kind(result, "lost_work")[0]["advice"]
    assert any("Skipping the batches" in finding["summary"] for finding in result["findings"])


@pytest.mark.parametrize(
    ("kind", "function", "left"), [("startup", "build_vocabulary", "tally"), ("hotspot", "tally", "vocabulary")]
)
def test_a_fix_saves_what_was_promised(recorded, kind, function, left):
    before, after = report(recorded("whole_jobs/vocabulary-tally")), report(recorded(f"whole_jobs/{left}"))
    finding, whole = of_kind(before, kind)[0], before["job"]["wall_seconds"]
    assert finding["code"]["function"] == function
    assert whole * (1 - 1 / finding["speedup"]) == pytest.approx(whole - after["job"]["wall_seconds"], rel=0.3)
    assert kind not in kinds(after)
    assert "times as fast" in " ".join(cli("report", recorded(f"whole_jobs/{left}")).split())


def test_a_kill_that_follows_a_leak_is_put_down_to_it(recorded):
    result = report(recorded("whole_jobs/leak"))
    assert "a leak is the cause" in of_kind(result, "crash")[0]["summary"]
    assert "28.6 MiB a step" in of_kind(result, "leak")[0]["summary"]


def test_a_rewards_cost_does_not_depend_on_where_a_run_stops(recorded):
    runs = [recorded(f"trainers/cycles-{steps}") for steps in (24, 49)]
    for run in runs:
        assert [p["seconds"] for p in report(run)["phases"] if p["phase"] == "reward"] == [pytest.approx(0.1, rel=0.05)]
    cli("compare", *runs, "--fail-above", "10%")


def test_on_ray_the_slow_role_and_the_idle_ones_are_named(recorded):
    result = report(recorded("roles/ray"))
    assert (result["steps"], faults(result)) == (5, [])
    assert sum(row["share"] for row in result["phases"] if row["phase"] == "unexplained") < 0.15
    found = {(f["kind"], f["role"], f["code"] and f["code"]["function"]) for f in result["findings"]}
    assert {("hotspot", "reward", "judge"), ("idle", "trainer", None), ("idle", "rollout", None)} <= found
    assert "startup" not in kinds(result)


def test_delays_in_a_verl_reward_a_tool_and_a_trainer_rank_are_each_named(recorded):
    result = report(recorded("roles/verl"))
    assert faults(result) == [("straggler", 1, "forward", None)]
    named = {(f["phase"], f["target"], f["code"]["function"]) for f in result["findings"] if f["code"]}
    assert {("reward", "grade", "grade"), ("tool", "look_up", "look_up")} <= named
    assert "trainer" in {finding["role"] for finding in of_kind(result, "idle")}


def test_verls_slowest_sample_is_among_those_that_keep_their_spans(recorded):
    samples = spans.read(recorded("roles/verl")).named("step")[2].find("sample")
    slowest = max(samples, key=lambda sample: sample.seconds)
    assert slowest.outline == ["generate turn", "tool look_up", "generate turn", "reward grade"]


@pytest.mark.parametrize("name", ["killed", "resumed"])
def test_the_ledger_has_all_the_steps_that_were_redone_whichever_run_is_opened(recorded, name):
    result = report(recorded(f"whole_jobs/{name}"))
    redone = sum(line["seconds"] for line in result["ledger"] if line["phase"] == "redone")
    assert redone == pytest.approx(result["job"]["seconds"]["redone"])
