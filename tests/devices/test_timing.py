"""Device timing, on the simulated NPU. `make accuracy` runs the tests that take a `device` in real time, CUDA's too."""

import threading

import pytest
import torch

import otel_train
from otel_train import span, step
from otel_train.clock import clock
from tests.support.devices import Cuda, Simulated
from tests.support.processes import faults, python, report


@pytest.fixture
def device(npu):
    return npu


@pytest.fixture
def error():
    """Return by how many seconds a time may be off."""
    return 0.001


def two_phases(device, steps=1):
    """Run two phases on the device, and return the seconds that they took the host."""
    began = clock.seconds()
    for _ in range(steps):
        with step():
            with span("forward"):
                device.launch(0.3)
            with span("backward"):
                device.launch(0.1)
            with span("log"):
                pass
    return clock.seconds() - began


@pytest.mark.parametrize("timing", ["events", "sync"])
def test_work_queued_in_one_span_is_never_charged_to_the_next(traced, device, error, timing):
    traced.start(device=device.kind, timing=timing)
    device.launch(0.2)
    two_phases(device, steps=2)
    for rank in traced().steps():
        forward, backward, log = rank.children
        assert [s.seconds for s in rank.children] == pytest.approx([0.3, 0.1, 0], abs=error)
        assert rank.start <= forward.start <= forward.end <= backward.start <= log.end <= rank.end
        assert (forward["train.timing"], forward["train.device.type"]) == (timing, device.kind)
        assert forward["train.host.seconds"] < error


def test_events_never_make_the_host_wait(traced, device, error):
    traced.start(device=device.kind)
    two_phases(device)
    assert two_phases(device, steps=3) < error  # Of the 1.2 s that it has queued.
    assert len(traced().steps()) == 4
    assert not device.host_waits
    assert device.threads in (None, {threading.get_ident()})


def test_waiting_for_the_device_is_not_booked_as_tracings_cost(traced, device, error):
    traced.start(device=device.kind, timing="sync")
    weight = torch.ones(1, requires_grad=True)
    for _ in range(3):
        with step():
            device.launch(0.3)
            weight.sum().backward()  # Its hook waits for the device.
        otel_train.flush()
    assert 0 < traced().steps()[-1]["train.overhead.seconds"] < error


def test_host_timing_sees_only_the_launch(traced, device, error):
    traced.start(device=device.kind, timing="host")
    two_phases(device)
    forward = traced().one("forward")
    assert forward.seconds < error
    assert (forward["train.timing"], "train.host.seconds" in forward) == ("host", False)
    assert any("host's clock" in note for note in report(traced.folder)["notes"])


def test_a_tensors_value_arrives_late_with_no_stall(traced, device, error):
    traced.start(device=device.kind)
    with step(), span("forward") as current:
        device.launch(0.6)
        began = clock.seconds()
        current.set_attribute("loss", device.scalar(2.5))
        assert clock.seconds() - began < error
    assert traced().one("forward")["loss"] == 2.5
    assert not device.host_waits


@pytest.mark.parametrize("kind", ["npu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_threads_use_the_hosts_clock_and_leave_the_device_alone(traced, npu, kind):
    def reward():
        with span("reward") as current:
            current.set_attribute("score", score)

    device = Cuda() if kind == "cuda" else npu
    traced.start(device=kind)
    score = device.scalar(1.5)
    with step():
        (thread := threading.Thread(target=reward)).start()
        thread.join()
    found = traced().one("reward")
    assert (found["train.timing"], found["score"]) == ("host", 1.5)
    assert device.threads in (None, {threading.get_ident()})


def test_device_times_land_on_the_wall_clock(traced, device, error):
    traced.start(device=device.kind)
    with step():
        began = clock.wall_nanoseconds() / 1e9
        device.launch(0.3)
        with span("forward"):
            device.launch(0.1)
    assert traced().one("forward").start / 1e9 - began == pytest.approx(0.3, abs=error)


def test_a_device_clock_that_drifts_is_kept_on_the_wall_clock(traced, monkeypatch):
    monkeypatch.setattr(torch, "npu", Simulated(speed=0.5), raising=False)
    traced.start(device="npu")
    for _ in range(40):
        with step():
            last = clock.wall_nanoseconds() / 1e9
            clock.sleep(0.02)
    assert traced().steps()[-1].start / 1e9 == pytest.approx(last, abs=0.02)  # Uncorrected, it is 0.4 s early.


def test_an_npus_events_are_read_at_one_point_in_a_step(traced, npu):
    traced.start(device="npu")
    for _ in range(4):
        with step():
            for _ in range(10):
                with span("forward"):
                    npu.launch(0.001)
                    clock.sleep(0.005)
    assert [rank["train.timing"] for rank in traced().steps()] == ["events"] * 4
    assert len(npu.drains) <= 4


def test_the_device_is_left_alone_during_graph_capture(traced, npu):
    traced.start(device="npu")
    with step():
        npu.capturing = True
        with span("captured"):
            pass
        npu.capturing = False
    assert traced().one("captured")["train.timing"] == "host"


@pytest.mark.gpu
def test_a_span_does_not_break_a_real_graph_capture(traced):
    traced.start(device="cuda")
    value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with step(), torch.cuda.graph(graph), span("captured"):
        value += 1
    graph.replay()
    assert (value.item(), traced().one("captured")["train.timing"]) == (1, "host")


@pytest.mark.parametrize("timing", ["events", "sync"])
def test_only_the_compute_stream_is_timed(traced, npu, timing):
    traced.start(device="npu", timing=timing)
    with step(), span("forward"):
        npu.stream = npu.side
        npu.launch(0.5)
        with span("on_the_side"):
            pass
        npu.stream = npu.main
    assert traced().one("forward").seconds < 0.001


def test_a_device_that_fails_costs_one_warning_and_leaves_host_times(traced, npu, warnings):
    traced.start(device="npu")
    npu.Event.query = lambda event: 1 / 0
    two_phases(npu, steps=2)
    assert otel_train.flush()
    assert [rank["train.timing"] for rank in traced().steps()] == ["host", "host"]
    assert len(warnings()) == 1


def test_an_error_of_the_programs_own_kernel_is_not_called_ours_and_its_crash_is_recorded(traced, npu, warnings):
    def fail(*_):
        """As with a driver's error, no `raise` statement is involved: a spent generator throws it from C."""
        list(spent := (_ for _ in ()))
        spent.throw(torch.AcceleratorError("CUDA error: device-side assert triggered\nSearch for it\nin the manual."))

    class Broken:
        __bool__ = fail

    def train():
        with step(), span("backward") as current:
            current.set_attribute("loss", npu.scalar(1.0))
            # From now on, every call to the driver fails.
            npu.Event.query = npu.Event.record = fail
            npu.capturing = Broken()
            fail()

    traced.start(device="npu")
    two_phases(npu)
    with pytest.raises(torch.AcceleratorError):
        train()
    assert len(traced().steps()) == 2
    result = report(traced.folder)
    assert faults(result) == [("crash", 0, "backward", None)]
    assert "queued earlier" in result["findings"][0]["advice"]
    assert result["findings"][0]["stack"].endswith(
        "in fail\nCUDA error: device-side assert triggered Search for it in the manual."
    )
    (warning,) = warnings()
    assert "The device" in warning


REGISTERED = """
import os, torch, otel_train
from tests.jobs import sleep
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend as register
from tests.support.devices import Simulated
register("npu", npu := Simulated())
for seconds in (0.2, 60):
    with otel_train.step(), otel_train.span("forward"):
        npu.launch(seconds)
    sleep(0.4)
for _ in range(4):
    sleep(0.5)
os.kill(os.getpid(), 9)
"""


def test_a_registered_backend_is_found_and_a_step_whose_device_times_never_come_keeps_the_hosts(tmp_path):
    python(REGISTERED, tmp_path, check=False, OTEL_TRAIN=1)
    result = report(tmp_path / "otel-train-runs")
    assert (result["steps"], result["timing"], result["device_name"]) == (2, ["events", "host"], "Ascend910B3")
