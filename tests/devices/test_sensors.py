"""What NVML says of a device. The binding is NVIDIA's own, and the driver behind it is made up."""

import sys
import threading

import pynvml
import pytest
import torch

from otel_train import span, step
from otel_train.clock import clock
from tests.support import nvml, records
from tests.support.devices import Cuda
from tests.support.processes import cli, report, until

HOT = pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonSwPowerCap


def train(traced):
    traced.start(device="npu")
    for _ in range(4):
        with step(), span("forward"):
            for _ in range(3):
                clock.sleep(0.7)
    return traced().steps()[-1]


def test_readings_are_taken_off_the_training_thread_and_reported(traced, npu, monkeypatch):
    threads = nvml.install(monkeypatch, npu, reasons=HOT | pynvml.nvmlClocksEventReasonGpuIdle)
    rank = train(traced)
    found = [rank[f"train.device.{name}"] for name in ("utilization", "power_watts", "clock_megahertz", "throttled")]
    assert found == [0.87, 412.5, 1410, ["heat", "power_cap"]]
    assert threads == {"otel-train-sensors"}
    assert report(traced.folder)["device"]["throttled"] == {"heat": 1, "power_cap": 1}
    assert "NVML shows 87% utilisation, 412 W, throttling by heat and its power cap." in cli("report", traced.folder)


def test_a_figure_that_the_device_does_not_give_is_absent(traced, npu, monkeypatch):
    nvml.install(monkeypatch, npu, lacks=("nvmlDeviceGetPowerUsage",))
    rank = train(traced)
    assert ("train.device.power_watts" in rank, "train.device.throttled" in rank) == (False, False)
    assert rank["train.device.utilization"] == 0.87


@pytest.mark.parametrize("what", ["no binding", "no driver", "another device"])
def test_without_nvml_there_is_no_reading_no_warning_and_no_thread(traced, npu, monkeypatch, what):
    real_init = pynvml.nvmlInit
    nvml.install(monkeypatch, npu)
    if what == "no binding":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif what == "no driver":
        monkeypatch.setattr(pynvml, "nvmlInit", real_init)
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "CDLL", lambda name: open("/no/such/library"))  # noqa: SIM115
    else:
        monkeypatch.setattr(nvml, "UUID", "another")
        npu.get_device_properties = lambda index: type("Properties", (), {"uuid": "unknown"})
    assert "train.device.utilization" not in train(traced)
    until(lambda: not any(thread.name == "otel-train-sensors" for thread in threading.enumerate()))


def sensors(megahertz, *reasons):
    return {
        "rank": {"train.device.clock_megahertz": megahertz}
        | ({"train.device.throttled": [*reasons]} if reasons else {})
    }


@pytest.mark.parametrize(
    ("phase", "slow", "others", "words"),
    [
        ("backward", sensors(900, "heat"), sensors(1700), "throttled by heat, to 900 MHz against the others' 1,700."),
        ("backward", sensors(1200, "power_cap"), sensors(1700, "power_cap"), "throttled by its power cap, to 1,200"),
        ("backward", sensors(1690, "power_cap"), sensors(1700, "power_cap"), None),
        ("backward", sensors(1700), sensors(1700), None),
        ("data", sensors(900, "heat"), sensors(1700), None),
    ],
)
def test_a_straggler_is_said_to_be_throttled_only_where_that_sets_it_apart(tmp_path, phase, slow, others, words):
    phases = records.plus(lambda step, rank: rank == 1 and {phase: 0.15})
    path = records.write(tmp_path / "run.jsonl", phases, attributes=lambda step, rank: slow if rank == 1 else others)
    (finding,) = report(path)["findings"]
    assert (finding["kind"], "throttled" in finding["summary"]) == ("straggler", words is not None)
    assert (words or "") in finding["summary"]
    assert ("nvidia-smi" in finding["advice"]) == (words is not None)


@pytest.mark.gpu
def test_a_real_card_is_found_by_its_uuid_and_read(traced):
    device = Cuda()
    traced.start(device="cuda")
    for _ in range(3):
        with step(), span("forward"):
            device.launch(1.5)
            torch.cuda.synchronize()
    rank = traced().steps()[-1]
    assert rank["train.device.utilization"] > 0.5
    assert 10 < rank["train.device.power_watts"] < 2000
