"""One rank holds the others up, or does work for them all."""

import re

import pytest

from tests.recorded import scenarios
from tests.support import spans
from tests.support.processes import cli, faults, kinds, of_kind, report

PLANTED = {f"two_ranks/{plan['name']}": plan for plan in scenarios.ON_TWO_RANKS}
PLANTED |= {f"three_ranks/{plan['name']}": plan for plan in scenarios.ON_EACH_OF_THREE}


@pytest.mark.parametrize("name", PLANTED)
def test_a_delay_planted_in_a_phase_names_that_rank_and_phase_alone(recorded, name):
    plan, result = PLANTED[name], report(recorded(name))
    assert faults(result) == [scenarios.straggler_of(plan)]
    every = 0.5 if plan["phase"] == "logprobs" else 1
    margin = 0.6 if plan["phase"] == "checkpoint" else 0.25  # Rank 0 spends part of that delay in saving.
    assert result["findings"][0]["seconds"] == pytest.approx(scenarios.DELAY * every, rel=margin)


@pytest.mark.parametrize("name", [*(f"two_ranks/{p['name']}" for p in scenarios.HEALTHY), "three_ranks/healthy-0"])
def test_a_healthy_trainer_has_no_finding(recorded, name):
    assert report(recorded(name))["findings"] == []


def test_a_delay_now_and_then(recorded):
    result = report(recorded("two_ranks/sometimes"))
    assert faults(result) == [("straggler", 1, "reward", "judge")]
    assert result["findings"][0]["seconds"] == pytest.approx(3 * 0.4 / 10, rel=0.2)
    assert "3 of 10 steps" in result["findings"][0]["summary"]


def test_a_trainer_that_saves_on_rank_0_has_no_fault(recorded):
    result = report(recorded("two_ranks/saving"))
    assert faults(result) == []
    assert [result["findings"][0][key] for key in ("kind", "rank", "phase")] == ["serial", 0, "checkpoint"]


def test_nor_has_a_plain_loop_that_does(recorded):
    result = report(recorded("ddp/saving"))
    assert faults(result) == []
    (found,) = of_kind(result, "serial")
    assert (found["rank"], found["phase"]) == (0, "checkpoint")
    # The other rank waits in the next step, so the share is of rank 0's time: 0.3 s in every 0.7 s.
    assert int(re.search(r"(\d+)%", found["summary"])[1]) == pytest.approx(43, abs=12)


@pytest.mark.parametrize(("name", "seconds"), [("reentrant", 0.15), ("no_sync", 0.3)])
def test_ddps_wait_inside_backward_is_not_work(recorded, name, seconds):
    healthy = spans.read(recorded(f"ddp/{name}")).steps(rank=0)[3]
    assert sum(wait.seconds for wait in healthy.find("wait gradients")) == pytest.approx(seconds, abs=0.07)
    assert faults(report(recorded(f"ddp/{name}"))) == [("straggler", 1, "backward", None)]


def test_clocks_five_seconds_apart_change_no_finding(recorded):
    root = spans.read(recorded("ddp/skewed")).named("step")[2]
    assert (root.one("rank 1").start - root.one("rank 0").start) / 1e9 == pytest.approx(5, abs=0.5)
    result = report(recorded("ddp/skewed"))
    assert faults(result) == [("straggler", 1, "optimizer", "SGD")]
    assert result["findings"][0]["seconds"] == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("name", ["ddp/srun", "other_stacks/zero-2", "other_stacks/zero-3"])
def test_a_slow_forward_pass_under_other_launchers(recorded, name):
    assert faults(report(recorded(name))) == [("straggler", 1, "forward", None)]


@pytest.mark.parametrize("version", ["0.17", "0.24"])
def test_older_trl_has_no_false_straggler(recorded, version):
    assert faults(report(recorded(f"other_stacks/local-{version}"))) == [("straggler", 1, "reward", "judge")]
    assert faults(report(recorded(f"other_stacks/served-{version}"))) == []


def test_the_readmes_demo_names_its_rank_and_function(recorded):
    text = cli("report", recorded("trainers/demo"))
    assert "Rank 1 holds up every step" in text
    assert "`fetch_verdict`" in text
    assert faults(report(recorded("trainers/demo"))) == [("straggler", 1, "reward", "judge")]


def test_a_job_that_moves_on_after_a_hang_had_a_slow_step(recorded):
    result = report(recorded("ddp/moves_on"))
    assert faults(result) == []
    assert [result["findings"][0][key] for key in ("kind", "step", "rank", "phase")] == ["slow_step", 3, 1, "forward"]


def test_a_slow_step_with_no_detail_has_its_rank_and_function(recorded):
    result = report(recorded("ddp/budgeted"))
    assert (result["steps"], result["detailed_steps"] < 200, faults(result)) == (700, True, [])
    slow = of_kind(result, "slow_step")[0]
    assert (slow["step"], slow["rank"], slow["code"]["function"]) == (377, 1, "stumble")


@pytest.mark.parametrize("name", ["even", "zero-bubble"])
def test_a_healthy_pipeline_has_no_finding_and_its_passes_in_proportion(recorded, name):
    result = report(recorded(f"pipelines/{name}"))
    assert result["findings"] == []
    shares = {row["phase"]: row["share"] for row in result["phases"]}
    assert shares["backward"] == pytest.approx(2 * shares["forward"], rel=0.3)


def test_a_heavy_stage_is_named_and_balancing_it_is_worth_what_was_said(recorded):
    uneven, even = report(recorded("pipelines/uneven")), report(recorded("pipelines/even"))
    assert kinds(uneven) == ["stage_imbalance"]
    assert (uneven["findings"][0]["rank"], "stage 1" in uneven["findings"][0]["summary"]) == (None, True)
    gain = uneven["step_median_seconds"] / even["step_median_seconds"]
    assert uneven["what_if"]["balanced_speedup"] == pytest.approx(gain, rel=0.15)
