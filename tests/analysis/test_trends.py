"""Cycles, trends and what a fix is worth, on generated runs whose truth is known exactly."""

import json
import random

import pytest

from tests.support.processes import cli, kinds, report
from tests.support.records import plus, usual, write

MB = 10**6


@pytest.fixture
def result(tmp_path):
    return lambda *arguments, **options: report(write(tmp_path / "run.jsonl", *arguments, **options))


def with_rollouts(step, rank):
    training = {"forward": 0.01, "backward": 0.02}
    return {"generate": 0.6, "reward judge": 0.3} | training if step % 6 == 1 else training


@pytest.mark.parametrize("steps", [24, 25, 29, 49])
def test_figures_are_taken_over_whole_cycles(result, steps):
    found = result(with_rollouts, steps=steps, noise=0.01)
    seconds = {phase["phase"]: phase["seconds"] for phase in found["phases"]}
    assert seconds["reward"] == pytest.approx(0.3 / 6, rel=0.02)
    assert (found["cycle_steps"], found["warm_up_steps"]) == (6, [1, 2, 3, 4, 5, 6])
    assert "slow_step" not in kinds(found)


def test_runs_of_different_lengths_compare_as_equal(tmp_path):
    paths = [write(tmp_path / f"{steps}.jsonl", with_rollouts, steps=steps, seed=steps) for steps in (24, 49)]
    change = json.loads(cli("compare", *paths, "--fail-above", "10%", "--json"))["step"]["per_step"]["change"]
    assert abs(change) < 0.03


def test_a_range_of_steps(tmp_path):
    path = write(tmp_path / "run.jsonl", plus(lambda step, rank: {"forward": 0.4 * (step > 10)}), steps=20)
    early, late = report(path, "--to", 10), report(path, "--from", 11)
    assert [early["step_median_seconds"], late["step_median_seconds"]] == pytest.approx([0.37, 0.77], rel=0.05)
    assert kinds(early) == kinds(late) == []
    assert "steps 1 to 20" in cli("report", path, "--from", 21, status=2)
    assert "no training 2" in cli("report", path, "--training", 2, status=2)


def test_drift_names_the_phase_that_grew(result):
    (finding,) = result(plus(lambda step, rank: {"log": 0.001 * step}), steps=300)["findings"]
    assert (finding["kind"], finding["phase"]) == ("drift", "log")
    assert finding["seconds"] == pytest.approx(0.15, rel=0.15)


def test_drift_is_put_down_to_longer_completions(result):
    def lengths(step, rank):
        return {"generate": {"gen_ai.usage.output_tokens": 8 * (100 + 2 * step), "train.sequences": 8}}

    found = result(plus(lambda step, rank: {"generate": 0.5 + 0.01 * step}), steps=60, attributes=lengths)
    assert "completions have grown" in found["findings"][0]["summary"]


def noisy(result, seed, noise):
    chance = random.Random(seed)

    def memory(step, rank):
        return {"rank": {"train.memory.host_bytes": int(900 * MB * chance.gauss(1, 0.08))}}

    return result(usual, ranks=1, steps=2000, noise=noise, seed=seed, attributes=memory)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_healthy_run_has_no_finding(result, seed):
    assert noisy(result, seed, noise=0.1)["findings"] == []


@pytest.mark.parametrize("seed", range(3))
def test_very_uneven_steps_have_no_trend(result, seed):
    assert kinds(noisy(result, seed, noise=0.3)) == []


@pytest.mark.parametrize(
    ("name", "words"), [("host", "host memory"), ("worker", "DataLoader workers"), ("allocated", "device memory")]
)
@pytest.mark.parametrize("levels_off", [False, True])
def test_a_leak_and_a_cache_that_fills(result, name, words, levels_off):
    def memory(step, rank):
        grown = 20 * MB * min(step, 40 if levels_off else step) * rank
        return {"rank": {f"train.memory.{name}_bytes": 1000 * MB + grown, "train.memory.limit_bytes": 10_000 * MB}}

    found = result(steps=100, attributes=memory)["findings"]
    assert [(f["kind"], f["rank"]) for f in found] == [("leak", 1)] * (not levels_off)
    for finding in found:
        assert words in finding["summary"]
        assert "19.1 MiB a step" in finding["summary"]
        assert ("reached in 350 steps" in finding["summary"]) == (name == "allocated")


@pytest.mark.parametrize(
    ("peak", "retries", "words"),
    [
        (9_500, lambda step: 0, "95% of"),
        (6_000, lambda step: step // 10, "expandable_segments"),
        (6_000, lambda step: 3 * (step > 20), None),  # As at a first evaluation.
        (8_500, lambda step: 5, None),  # Before the first step.
    ],
)
def test_memory_that_is_tight_and_an_allocator_that_retries(result, peak, retries, words):
    def memory(step, rank):
        sizes = {"allocated": 1000, "peak": peak if rank else 5000, "limit": 10_000}
        readings = {f"train.memory.{name}_bytes": size * MB for name, size in sizes.items()}
        return {"rank": readings | {"train.memory.allocation_retries": retries(step) * rank}}

    found = result(steps=50, attributes=memory)["findings"]
    assert [(f["kind"], f["rank"], words in f"{f['summary']} {f['advice']}") for f in found] == (
        [("memory", 1, True)] if words else []
    )


@pytest.mark.parametrize("equal_share", [1.0, 0.2])
def test_truncation_comes_first_where_no_group_has_a_signal(result, equal_share):
    def attributes(step, rank):
        lengths = {"gen_ai.usage.output_tokens": 64, "train.sequences": 4, "train.completion.max_tokens": 16}
        generated = lengths | {"train.completion.truncated_share": 0.75 if step == 3 else 1.0}
        return {"generate": generated, "rank": {"train.reward.total": 0.0, "train.reward.equal_share": equal_share}}

    found = result(plus(lambda *_: {"generate": 0.1, "reward judge": 2.0}), ranks=1, steps=6, attributes=attributes)
    assert kinds(found) == (["truncation", "slow_reward", "no_signal"] if equal_share == 1 else ["slow_reward"])


def test_a_fix_is_worth_only_what_is_on_the_critical_path(result):
    """With the slower straggler fixed, the other one still holds the step up."""
    delays = {3: {"forward": 0.1}, 5: {"data": 0.3}}
    before = result(plus(lambda step, rank: delays.get(rank)), ranks=8, steps=30, noise=0.001)
    speedups = {finding["rank"]: finding["speedup"] for finding in before["findings"]}
    assert speedups == pytest.approx({5: 0.67 / 0.47, 3: 1.0}, rel=0.02)
