"""Findings and comparisons, on generated runs whose truth is known exactly."""

import json
import random

import pytest

from tests.support.processes import cli, faults, report
from tests.support.records import plus, usual, write


@pytest.fixture
def findings(tmp_path):
    def of(*arguments, **options):
        return report(write(tmp_path / "run.jsonl", *arguments, **options))["findings"]

    return of


def brief(found):
    return [(f["kind"], f["rank"], f["phase"]) for f in found]


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_alone_is_no_fault(findings, ranks, noise):
    for seed in range(3):
        assert findings(ranks=ranks, noise=noise, steps=30, seed=seed) == []


@pytest.mark.parametrize(("delay", "scale", "named"), [(0.03, 1, True), (0.015, 0.1, False), (0.1, 10, False)])
def test_a_straggler_costs_at_least_a_fifth_of_a_second_in_all_and_5_percent(findings, delay, scale, named):
    def phases(step, rank):
        return {name: s * scale + delay * (name == "data" and rank == 2) for name, s in usual(step, rank).items()}

    assert brief(findings(phases, ranks=4, noise=0.001)) == [("straggler", 2, "data")] * named


def test_two_stragglers_are_both_named_the_worse_first(findings):
    found = findings(plus(lambda step, rank: {3: {"forward": 0.1}, 5: {"forward": 0.3}}.get(rank)), ranks=8)
    assert brief(found) == [("straggler", 5, "forward"), ("straggler", 3, "forward")]
    assert [f["seconds"] for f in found] == pytest.approx([0.3, 0.1], rel=0.1)


def test_now_and_then(findings):
    (found,) = findings(plus(lambda step, rank: rank == 1 and step % 5 == 0 and {"reward judge": 0.5}), steps=21)
    assert (found["kind"], found["target"], found["seconds"]) == ("straggler", "judge", pytest.approx(0.1, rel=0.1))
    assert "4 of 20 steps" in found["summary"]


@pytest.mark.parametrize(("heavy", "rank"), [(lambda step: 1, 1), (lambda step: step % 2, None)])
def test_a_rank_that_simply_had_more_tokens_is_imbalance(findings, heavy, rank):
    found = findings(
        plus(lambda step, at: at == heavy(step) and {"forward": 0.1, "backward": 0.2}),
        attributes=lambda step, at: {"forward": {"train.tokens.real": 2000 if at == heavy(step) else 1000}},
    )
    assert brief(found) == [("imbalance", rank, "backward")]


def test_a_few_more_tokens_do_not_excuse_a_straggler(findings):
    tokens = lambda step, rank: {"forward": {"train.tokens.real": 1000 + 200 * rank}}  # noqa: E731
    assert brief(findings(plus(lambda step, rank: rank and {"forward": 0.3}), attributes=tokens)) == [
        ("straggler", 1, "forward")
    ]


def test_calling_a_server_for_all_is_serial(findings):
    phases = plus(lambda step, rank: {"generate vllm": 0.001 if rank else 0.5})
    remote = lambda step, rank: {"generate vllm": {"train.generate.remote": True}}  # noqa: E731
    assert brief(findings(phases, attributes=remote)) == [("serial", 0, "generate")]


def test_no_straggler_is_named_where_waiting_cannot_be_seen(tmp_path):
    phases = plus(lambda step, rank: rank and {"forward": 0.3})
    for given, words in (
        ({"forward": {"train.wait.hidden": True}}, "includes waiting"),
        ({"rank": {"train.timing": "host"}}, "host's"),
    ):
        result = report(write(tmp_path / "run.jsonl", phases, attributes=lambda *_, given=given: given))
        assert faults(result) == []
        assert any(words in note for note in result["notes"])


def test_warm_up_is_set_apart_and_a_slow_step_names_the_phase_that_grew(tmp_path):
    extra = {1: {"forward": 20}, 2: {"compile forward": 9}, 7: {"data": 1.0}, 9: {"checkpoint": 2}}
    result = report(write(tmp_path / "run.jsonl", plus(lambda step, rank: extra.get(step)), steps=42))
    assert result["warm_up_steps"] == [1, 2]
    assert [(f["kind"], f["step"], f["rank"], f["phase"]) for f in result["findings"]] == [
        ("slow_step", 7, None, "data")
    ]
    assert result["step_median_seconds"] == pytest.approx(0.37, rel=0.05)


@pytest.mark.parametrize(
    ("extra", "given", "kind", "seconds"),
    [
        ({"data": 0.19}, {}, "data_starvation", 0.2),
        ({"reward judge": 0.46}, {}, "slow_reward", 0.5),
        ({}, {"forward": {"train.tokens.real": 600, "train.tokens.padding": 400}}, "padding", 0.12),
        (
            {"generate vllm": 1.0},
            {
                "generate vllm": {
                    "gen_ai.usage.output_tokens": 200,
                    "train.sequences": 8,
                    "train.completion.max_tokens": 100,
                }
            },
            "long_tail",
            0.75,
        ),
    ],
)
def test_waste_on_every_rank(findings, extra, given, kind, seconds):
    (found,) = findings(plus(lambda *_: extra), attributes=lambda *_: given)
    assert (found["kind"], found["rank"], found["seconds"]) == (kind, None, pytest.approx(seconds, rel=0.05))
    assert found["summary"].count(". ") == 0
    assert found["advice"]


def test_rates_over_a_run_are_total_over_total(tmp_path):
    phases = lambda step, rank: {"forward": 1.0 if step % 2 else 3.0}  # noqa: E731
    given = lambda *_: {"forward": {"train.tokens.real": 600, "train.flops": 6e12}}  # noqa: E731
    result = report(write(tmp_path / "run.jsonl", phases, attributes=given, ranks=1, steps=11, noise=0))
    rates = result["phases"][0]["rates"]
    assert (rates["tokens_per_second"], rates["flops_per_second"], rates["mfu"]) == (300, 3e12, None)


def tokens(count):
    return lambda *_: {"rank": {"train.tokens.real": count}}


def test_compare_is_a_gate_that_noise_and_a_larger_batch_do_not_trip(tmp_path):
    base = write(tmp_path / "a.jsonl", attributes=tokens(1000), noise=0.1)
    for seed in range(1, 6):
        again = write(tmp_path / "again.jsonl", attributes=tokens(1000), noise=0.1, seed=seed)
        assert "time a token is within the noise" in cli("compare", base, again, "--fail-above", "0%")

    slower = write(
        tmp_path / "slower.jsonl", plus(lambda *_: {"reward judge": 0.12}), attributes=tokens(1000), noise=0.1
    )
    assert "the limit is 10%" in cli("compare", base, slower, "--fail-above", "10%", status=1)
    cli("compare", base, slower, "--fail-above", "50%")
    cli("compare", slower, base, "--fail-above", "10%")
    rows = json.loads(cli("compare", base, slower, "--json"))["phases"]
    assert [row["name"] for row in rows if row["per_step"]["significant"]] == ["reward judge"]

    doubled = write(tmp_path / "doubled.jsonl", plus(usual), attributes=tokens(2000), noise=0.1)
    step = json.loads(cli("compare", base, doubled, "--json", "--fail-above", "10%"))["step"]
    assert (step["per_step"]["change"], step["per_token"]["change"]) == pytest.approx((1, 0), abs=0.05)


def test_batches_of_uneven_length_neither_hide_a_change_in_pace_nor_pass_for_one(tmp_path):
    def run_with(pace, seed):
        lengths = random.Random(seed).choices(range(100, 2000), k=21)
        options = {"steps": 20, "seed": seed, "attributes": lambda step, _: tokens(lengths[step])()}
        return write(tmp_path / f"{seed}.jsonl", lambda step, _: {"forward": pace * lengths[step]}, **options)

    base = run_with(1e-3, seed=0)
    for seed in range(1, 6):
        cli("compare", base, run_with(1e-3, seed), "--fail-above", "0%")
        change = json.loads(cli("compare", base, run_with(1.2e-3, seed), "--json"))["step"]["per_token"]
        assert (change["significant"], change["change"]) == (True, pytest.approx(0.2, abs=0.03))


def test_compare_gives_a_large_growth_as_a_factor(tmp_path):
    before, after = (
        write(tmp_path / f"{seconds}.jsonl", plus(lambda *_, s=seconds: {"log": s}), noise=0) for seconds in (0.001, 2)
    )
    assert "2,000 times" in cli("compare", before, after)


def test_compare_refuses_what_it_cannot_judge(tmp_path):
    short = write(tmp_path / "short.jsonl", steps=2)
    assert "at least 3" in cli("compare", short, short, status=2)
    assert "no percentage" in cli("compare", short, short, "--fail-above", "much", status=2)
