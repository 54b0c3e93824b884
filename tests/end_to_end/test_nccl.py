"""Two ranks over NCCL, whose collectives return before they are done. One CUDA device serves both."""

import pytest

from tests.support import clocks, hangs, oracle, spans, tiny
from tests.support.launchers import over_nccl, two_nccl_nodes
from tests.support.processes import faults, report

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DDP = ["tests.jobs.ddp", "device=cuda"]


def test_each_rank_is_timed_by_its_device_and_waits_for_gradients_inside_backward(tmp_path):
    found = spans.read(over_nccl(tmp_path, [*DDP, "checkpoint=reentrant"], OTEL_TRAIN=1))
    for rank in range(2):
        step = found.steps(rank)[3]
        assert (step["train.timing"], "wait gradients" in step.one("backward").outline) == ("events", True)


def test_a_hang_is_blamed_on_the_rank_that_is_behind(tmp_path):
    with clocks.manual() as clock, two_nccl_nodes(tmp_path, [*DDP, "forward=hang", "at=3"], OTEL_TRAIN=1):
        ranks = hangs.until_planted(tmp_path, sees_waits=False)  # Rank 0's collectives return at once.
        clock.advance(310, [ranks[1].process.pid])
        assert faults(report(tmp_path / "otel-train-runs"))[:1] == [("hang", 1, "forward", None)]


@pytest.mark.parametrize(("fault", "words"), [("cuda_oom", "out of memory"), ("cuda_assert", "device-side assert")])
def test_an_error_on_the_device_is_that_ranks_crash(tmp_path, fault, words):
    with two_nccl_nodes(tmp_path, [*DDP, f"forward={fault}", "at=3"], OTEL_TRAIN=1) as (_, failing):
        assert failing.wait() != 0
    result = report(tmp_path / "otel-train-runs")
    assert faults(result) == [("crash", 1, "forward", None)]
    crash = result["findings"][0]
    assert (crash["step"], words in crash["stack"].splitlines()[-1]) == (3, True)
    assert "Please report" not in failing.log.read_text()


def test_fsdp2_waits_where_compute_joins_a_side_stream(tmp_path):
    runs = over_nccl(tmp_path, ["tests.jobs.sharded", "cuda"])
    expected = sum(oracle.training(tiny.model(), [list(range(2, 10))]))
    fsdp, tensor = (spans.read(runs / name).steps()[1] for name in ("fsdp", "tensor"))
    assert (fsdp["train.flops"], tensor["train.flops"]) == pytest.approx((expected, expected / 2), rel=0.002)
    assert all("wait stream" in fsdp.one(phase).outline for phase in ("forward", "backward"))
    assert not any("includes waiting" in note for note in report(runs / "fsdp")["notes"])
