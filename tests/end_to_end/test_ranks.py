"""Real jobs of two and three ranks. A delay passes on its own rank's clock, so only that rank's span shows it."""

import json
import sys
from pathlib import Path

import pytest

from tests.recorded import scenarios
from tests.support import oracle, spans, tiny
from tests.support.launchers import by_srun, launcher
from tests.support.processes import faults, free_port, report, run

pytestmark = pytest.mark.slow

DDP = ["-m", "tests.jobs.ddp"]


@pytest.mark.parametrize(("ranks", "plans"), [(2, scenarios.ON_TWO_RANKS), (3, scenarios.ON_EACH_OF_THREE)], ids=[2, 3])
def test_a_delay_planted_in_each_phase_names_that_rank_and_phase_alone(tmp_path, ranks, plans):
    """One launch makes all the runs, since starting it takes longer than most of them."""
    healthy = scenarios.HEALTHY[:2]
    run([*launcher(ranks), "-m", "tests.jobs.planted", json.dumps([*healthy, *plans])], tmp_path)
    for plan in healthy:
        assert report(tmp_path / "otel-train-runs" / plan["name"])["findings"] == []
    for plan in plans:
        assert faults(report(tmp_path / "otel-train-runs" / plan["name"])) == [scenarios.straggler_of(plan)]


def test_a_plain_loop_that_saves_on_rank_0_has_no_fault(tmp_path):
    run([*launcher(2), *DDP, "saving=0.3"], tmp_path, OTEL_TRAIN=1)
    found = report(tmp_path / "otel-train-runs")["findings"]
    assert [(finding["kind"], finding["rank"], finding["phase"]) for finding in found] == [("serial", 0, "checkpoint")]


def shared_traces(folder, ranks=2):
    (only,) = (folder / "otel-train-runs").iterdir()
    roots = spans.read(only).named("step")
    assert all(sorted(root.outline) == [f"rank {rank}" for rank in range(ranks)] for root in roots)
    assert len({root.trace_id for root in roots}) == len(roots)
    return roots


@pytest.mark.parametrize("options", [["checkpoint=reentrant"], ["checkpoint=plain", "no_sync=1"]], ids=" ".join)
def test_ddps_wait_inside_backward_is_not_work(tmp_path, options):
    result = run([*launcher(2), *DDP, "backward=0.15", "burst=300", "beside=1", *options], tmp_path, OTEL_TRAIN=1)
    assert result.stderr.count("otel-train: tracing run") == 1
    healthy = shared_traces(tmp_path)[3].one("rank 0")
    assert {wait.parent.name for wait in healthy.find("wait gradients")} == {"backward"}
    assert healthy.find("backward")[-1].outline == []  # That pass is not the model's.
    assert healthy.find("forward")[0].outline == ["wait buffers"]
    assert len(healthy.find("wait all_reduce")) <= 7
    assert sum(wait.attributes.get("train.wait.count", 1) for wait in healthy.find("wait all_reduce")) == 300
    assert faults(report(tmp_path / "otel-train-runs")) == [("straggler", 1, "backward", None)]


def test_clocks_five_seconds_apart_change_no_finding(tmp_path):
    run([*launcher(2), *DDP, "optimizer=0.2", "skew=5", "later=1"], tmp_path)
    root = shared_traces(tmp_path)[2]
    assert root.one("rank 1").start > root.one("rank 0").end + 4e9
    assert {"wait async", "wait future"} < set(root.one("rank 0").outline)
    assert faults(report(tmp_path / "otel-train-runs")) == [("straggler", 1, "optimizer", "SGD")]


def test_sruns_variables_and_a_folder_on_each_node(tmp_path):
    by_srun(tmp_path, [*DDP, "forward=0.1"], [{"OTEL_TRAIN": 1, "OTEL_TRAIN_DIR": node} for node in ("a", "b")])
    assert all(sorted(root.outline) == ["rank 0", "rank 1"] for root in spans.read(tmp_path).named("step"))
    assert faults(report(tmp_path / "a", tmp_path / "b")) == [("straggler", 1, "forward", None)]


def test_if_only_some_ranks_are_traced_nothing_blocks(tmp_path):
    by_srun(tmp_path, DDP, [{}, {"OTEL_TRAIN": 1}])
    result = report(tmp_path / "otel-train-runs")
    assert (result["steps"], result["ranks"], result["findings"]) == (6, 1, [])
    assert any("no record of rank 0" in note for note in result["notes"])


def test_accelerate_launch(tmp_path):
    command = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
    ]
    run([*command, f"--main_process_port={free_port()}", *DDP], tmp_path, OTEL_TRAIN=1)
    assert len(shared_traces(tmp_path)) == 6


def test_a_restart_keeps_the_run_and_reuses_no_trace_id(tmp_path):
    run([*launcher(2, "--max-restarts=1"), *DDP, "forward=raise", "at=3", "steps=4"], tmp_path, OTEL_TRAIN=1)
    (only,) = (tmp_path / "otel-train-runs").iterdir()
    steps = spans.read(only).steps(rank=1)
    assert [step["train.step"] for step in steps] == [1, 2, 3, 1, 2, 3, 4]
    assert len({step.trace_id for step in steps}) == 7
    assert faults(report(only)) == [("crash", 1, "forward", None)]


def test_sharded_weights_count_in_full_and_a_shared_batch_once(tmp_path):
    run([*launcher(2), "-m", "tests.jobs.sharded", "cpu"], tmp_path)
    expected = sum(oracle.training(tiny.model(), [list(range(2, 10))]))
    fsdp, tensor = (spans.read(tmp_path / "otel-train-runs" / name).steps()[1] for name in ("fsdp", "tensor"))
    assert fsdp.outline == ["forward", "backward", "optimizer SGD"]
    assert all(any(name.startswith("wait ") for name in fsdp.one(phase).outline) for phase in ("forward", "backward"))
    assert (fsdp["train.flops"], tensor["train.flops"]) == pytest.approx((expected, expected / 2), rel=0.002)
    for name, tokens in (("fsdp", 8), ("tensor", 4)):
        (forward,) = (row for row in report(tmp_path / "otel-train-runs" / name)["phases"] if row["phase"] == "forward")
        assert forward["tokens"] == tokens
