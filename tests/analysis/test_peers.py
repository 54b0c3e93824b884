"""Ranks are compared only with those that do the same work. The records have phases, waits, ranks and stages alone."""

import pytest

from tests.support.processes import faults, kinds, report
from tests.support.records import plus, write


def in_two_stages(rank):
    return {"train.pipeline.stage": rank // 4}


def test_a_heavy_last_stage_is_no_straggler(tmp_path):
    phases = plus(lambda step, rank: rank >= 4 and {"forward": 0.1, "loss": 0.05})
    result = report(write(tmp_path / "run.jsonl", phases, ranks=8, resource=in_two_stages))
    assert kinds(result) == ["stage_imbalance"]
    assert [stage["ranks"] for stage in result["pipeline_stages"]] == [4, 4]


def test_one_slow_rank_in_a_stage_is_one_finding(tmp_path):
    phases = plus(lambda step, rank: rank == 2 and {"forward": 0.1, "backward": 0.2})
    result = report(write(tmp_path / "run.jsonl", phases, ranks=8, resource=in_two_stages))
    assert (kinds(result), faults(result)) == (["straggler"], [("straggler", 2, "backward", None)])


def test_even_stages_have_no_finding_and_nothing_to_gain(tmp_path):
    result = report(write(tmp_path / "run.jsonl", ranks=8, resource=in_two_stages))
    assert (kinds(result), result["what_if"]["balanced_speedup"]) == ([], pytest.approx(1, abs=0.05))


def test_a_phase_that_some_ranks_never_run_is_not_one_that_they_run_in_no_time(tmp_path):
    def phases(step, rank):
        return {"forward": 0.2, "backward": 0.2} if rank > 2 else {"generate": 0.2, "reward judge": 0.2}

    assert kinds(report(write(tmp_path / "run.jsonl", phases, ranks=8))) == []


def test_a_slowest_rank_that_changes_is_imbalance_and_balancing_is_worth_what_was_said(tmp_path):
    phases = plus(lambda step, rank: rank == step % 4 and {"forward": 0.4})
    uneven = report(write(tmp_path / "uneven.jsonl", phases, ranks=4))
    even = report(write(tmp_path / "even.jsonl", plus(lambda step, rank: {"forward": 0.1}), ranks=4))
    assert [(finding["kind"], finding["rank"]) for finding in uneven["findings"]] == [("imbalance", None)]
    gain = uneven["step_median_seconds"] / even["step_median_seconds"]
    assert uneven["what_if"]["balanced_speedup"] == pytest.approx(gain, rel=0.05)


@pytest.mark.parametrize("missing", [False, True])
def test_no_rank_is_blamed_for_time_that_a_missing_span_might_have_covered(tmp_path, missing):
    given = {"rank": {"train.missing": ["torch.distributed.all_reduce"]}} if missing else None
    phases = plus(lambda step, rank: rank == 1 and {"forward": 0.2})
    old = {"train.library.torch": "2.6.0" if missing else "2.13.0"}
    result = report(write(tmp_path / "run.jsonl", phases, attributes=lambda *_: given, resource=lambda _: old))
    assert bool(faults(result)) != missing
    assert all((words in " ".join(result["notes"])) == missing for words in ("has no torch.dist", "older than 2.7"))


def test_a_rank_that_tracing_holds_up_is_no_straggler(tmp_path):
    stall = {"rank": {"train.overhead.stall_seconds": 0.0}, "forward": {"train.overhead.stall_seconds": 0.3}}
    phases = plus(lambda step, rank: rank == 1 and {"forward": 0.3})
    result = report(write(tmp_path / "run.jsonl", phases, attributes=lambda step, rank: rank == 1 and stall))
    assert result["findings"] == []
    assert "tracing" in [row["phase"] for row in result["phases"]]
