"""Device times against real time: on the simulated device and, where there is one, on a CUDA device."""

import json
import time

import pytest
import torch

from otel_train import span, step
from tests.devices.test_cuda import Net, loop, ready_for_capture
from tests.devices.test_host_bound import (  # noqa: F401
    test_a_read_that_waits_for_the_device_is_no_idle_time,
    test_host_work_counts_only_once_the_device_has_run_out,
)
from tests.devices.test_timing import (  # noqa: F401
    test_a_tensors_value_arrives_late_with_no_stall,
    test_device_times_land_on_the_wall_clock,
    test_events_never_make_the_host_wait,
    test_host_timing_sees_only_the_launch,
    test_waiting_for_the_device_is_not_booked_as_tracings_cost,
    test_work_queued_in_one_span_is_never_charged_to_the_next,
)
from tests.integrations.test_modules import test_each_class_has_its_forward_its_backward_and_its_recomputation  # noqa: F401
from tests.support import spans
from tests.support.devices import Cuda, Simulated
from tests.support.launchers import over_nccl
from tests.support.processes import faults, report


@pytest.fixture(params=["npu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return Cuda()
    monkeypatch.setattr(torch, "npu", Simulated(), raising=False)
    return torch.npu


@pytest.fixture
def error():
    return 0.06


@pytest.mark.gpu
def test_the_host_runs_ahead_of_a_traced_loop(traced):
    device, model = Cuda(), Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    loop(model, optimizer, 2)  # Loading a kernel waits for the device.
    device.launch(1.5)
    loop(model, optimizer, 8)
    assert not torch.cuda.current_stream().query()
    device.synchronize()


@pytest.mark.gpu
def test_a_rate_agrees_with_a_stopwatch(traced):
    matrix, products = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), 200
    flops = products * 2.0 * 8192**3
    matrix @ matrix
    with step():
        torch.cuda.synchronize()
        began = time.perf_counter()
        with span("forward", attributes={"train.flops": flops}):
            for _ in range(products):
                matrix @ matrix
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    forward = traced().one("forward")
    assert forward["train.flops_per_second"] == pytest.approx(flops / seconds, rel=0.05)
    assert forward["train.host.seconds"] < seconds / 2
    assert 0.4 < forward.attributes.get("train.mfu", 0.5) < 1  # Where the card is in the table of peaks.


@pytest.mark.gpu
def test_the_replays_of_a_captured_step_are_timed(traced):
    device, graph = Cuda(), torch.cuda.CUDAGraph()
    model, optimizer = ready_for_capture()
    with torch.cuda.graph(graph):
        loop(model, optimizer, 1)
        device.launch(0.1)
    for _ in range(3):
        with step():
            graph.replay()
    assert [rank.seconds for rank in traced().steps()[-3:]] == pytest.approx([0.1] * 3, abs=0.04)


@pytest.mark.gpu
def test_over_nccl_a_delay_planted_in_grpo_names_that_rank_and_phase_alone(tmp_path):
    phases = {"data": None, "generate": "transformers", "reward": "judge", "forward": None, "backward": None}
    phases |= {"optimizer": "Optimizer"}
    options = {"use_cpu": False, "ddp_backend": "nccl"}
    plan = [{"name": p, "phase": p, "rank": i % 2, "fault": 0.3, "options": options} for i, p in enumerate(phases)]
    runs = over_nccl(tmp_path, ["tests.jobs.planted", json.dumps([*plan, {"name": "healthy", "options": options}])])
    for scenario, (phase, target) in zip(plan, phases.items(), strict=True):
        result = report(runs / phase)
        assert faults(result) == [("straggler", scenario["rank"], phase, target)]
        assert result["findings"][0]["seconds"] == pytest.approx(0.3, rel=0.2)
    assert report(runs / "healthy")["findings"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("timing", ["events", "sync"])
def test_over_nccl_a_slow_kernel_is_one_ranks_work_and_the_others_wait(tmp_path, timing):
    job = ["tests.jobs.ddp", "device=cuda", "backward=slow_kernel", "checkpoint=reentrant"]
    runs = over_nccl(tmp_path, job, OTEL_TRAIN=1, OTEL_TRAIN_TIMING=timing)
    assert faults(report(runs)) == [("straggler", 1, "backward", None)]
    healthy, slow = (spans.read(runs).steps(rank)[3] for rank in range(2))
    assert sum(wait.seconds for wait in healthy.find("wait gradients")) == pytest.approx(slow.seconds, rel=0.3)


@pytest.mark.gpu
def test_over_nccl_a_straggler_under_fsdp2_is_named(tmp_path):
    runs = over_nccl(tmp_path, ["tests.jobs.sharded", "cuda"])
    assert faults(report(runs / "fsdp-slow")) == [("straggler", 1, "forward", None)]
