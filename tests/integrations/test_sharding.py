"""What a rank learns of its place, and the waits of sharded training, on the simulated device."""

import json
import sys
from types import ModuleType

import pytest
import torch

import otel_train
from otel_train import span, step


@pytest.fixture
def npu(npu, monkeypatch):
    """Simulate an accelerator with two ranks, whose all-gather takes 0.4 s on whichever stream is current."""
    monkeypatch.setattr(torch.distributed, "all_gather_into_tensor", lambda *_: npu.launch(0.4))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    return npu


@pytest.mark.parametrize(("overlap", "exposed"), [(0.1, 0.3), (0.5, 0)])
def test_only_the_communication_that_compute_waits_for_is_a_wait(npu, traced, overlap, exposed):
    traced.start(device="npu")
    with step(), span("forward"):
        npu.side.wait_stream(npu.main)
        npu.stream = npu.side
        torch.distributed.all_gather_into_tensor(None, None)
        npu.stream = npu.main
        npu.launch(overlap)
        npu.main.wait_stream(npu.side)
    rank = traced().one("rank 0")
    assert rank.one("forward").outline == ["wait stream"]
    assert (rank["train.wait.seconds"], rank["train.own.seconds"]) == pytest.approx((exposed, overlap), abs=0.001)
    assert not npu.host_waits


def test_a_sync_of_the_whole_device_after_a_collective_on_a_side_stream_is_a_wait(npu, traced):
    """ZeRO-2 with `overlap_comm` ends backward so."""
    traced.start(device="npu")
    with step(), span("backward"):
        npu.stream = npu.side
        torch.distributed.all_gather_into_tensor(torch.empty(8), None)
        npu.stream = npu.main
        npu.launch(0.1)
        torch.npu.synchronize()
    rank = traced().one("rank 0")
    assert (rank["train.wait.seconds"], rank["train.own.seconds"]) == pytest.approx((0.3, 0.1), abs=0.001)
    assert json.loads(rank["train.collectives.totals"])[0] == {
        "name": "all_gather_into_tensor",
        "calls": 1,
        "bytes": 32,
        "bus_bytes": None,
    }


def test_a_stage_is_learnt_from_a_stand_in_for_megatron(traced, monkeypatch):
    state = ModuleType("megatron.core.parallel_state")
    state.initialize_model_parallel = state.model_parallel_is_initialized = lambda: True
    state.get_pipeline_model_parallel_rank = lambda: 3
    otel_train.uninstrument()
    monkeypatch.setitem(sys.modules, state.__name__, state)
    traced.start()
    state.initialize_model_parallel()
    with step():
        pass
    assert traced().one("rank 0").resource["train.pipeline.stage"] == 3


def test_autograd_grad_is_backward_work(traced):
    weight = torch.ones(2, requires_grad=True)
    with step():
        torch.autograd.grad(weight.square().sum(), weight)
    assert traced().one("rank 0").outline == ["backward"]
