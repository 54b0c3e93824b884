"""Each backend's quirks, against a simulated device. None of this has run on that hardware."""

import sys
from types import SimpleNamespace

import pytest
import torch

from otel_train import span, step
from otel_train.devices.peaks import Peaks
from otel_train.privacy import public_path
from otel_train.settings import Settings
from tests.support.devices import Simulated
from tests.support.processes import cli, python, report


def forbidden(*_, **__):
    pytest.fail("This call is not safe on this backend.")


@pytest.fixture
def on(traced, monkeypatch):
    """Return a function that runs one step of 0.2 s on a backend, and returns its rank span."""

    def run(kind, module, device=None, value=None, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(torch, kind, module, raising=False)
            traced.start(device=settings.pop("spec", kind), **settings)
            with step(), span("forward") as current:
                (device or module).launch(0.2)
                current.set_attribute("value", value)
            return traced().steps()[-1]

    return run


@pytest.mark.parametrize("kind", ["cuda", "xpu", "npu", "mlu"])
def test_a_backend_with_events_is_timed_by_them_and_elapsed_time_never_blocks(on, kind):
    device = Simulated()
    forward = on(kind, device).one("forward")
    assert (forward["train.timing"], forward["train.device.type"], device.host_waits) == ("events", kind, 0)
    assert forward.seconds == pytest.approx(0.2, abs=0.001)


def test_events_are_recorded_on_the_models_device_and_not_the_current_one(on):
    device, asked = Simulated(), []
    device.current_stream = lambda index: asked.append(index) or device.stream
    on("cuda", device, spec="cuda:3")
    assert set(asked) == {3}


def test_mps_has_unsafe_events_and_a_synchronize_with_no_argument(on, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M4")
    device = Simulated()
    mps = SimpleNamespace(
        synchronize=lambda: device.synchronize(),
        Event=type("Event", (), {"elapsed_time": forbidden, "__init__": forbidden}),
        current_allocated_memory=lambda: 5,
    )
    rank = on("mps", mps, device, value=device.scalar(2.0, "mps"))
    assert (rank.one("forward")["train.timing"], rank.one("forward")["value"]) == ("sync", 2)
    assert rank.one("forward").seconds == pytest.approx(0.2, abs=0.001)
    assert (rank["train.memory.allocated_bytes"], "train.memory.peak_bytes" in rank) == (5, False)


@pytest.mark.parametrize("timing", ["events", "sync"])
@pytest.mark.parametrize("kind", ["hpu", "xla"])
def test_a_lazy_backends_graph_is_never_cut(on, monkeypatch, kind, timing):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    device = Simulated()
    device.synchronize = device.Event = device.stream.synchronize = forbidden
    (value := device.scalar(2.0, kind)).to = forbidden
    forward = on(kind, device, value=value, timing=timing).one("forward")
    assert (forward["train.timing"], forward["train.device.type"], "value" in forward) == ("host", kind, False)


def test_gaudi_in_eager_mode_has_events(on, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    device = Simulated("GAUDI3")
    device.memory_allocated, device.max_memory_allocated, device.memory_reserved = lambda: 1, lambda: 2, forbidden
    rank = on("hpu", device)
    assert (rank["train.timing"], rank["train.memory.peak_bytes"]) == ("events", 2)


def test_a_backend_without_events_falls_back_to_sync(on):
    device = Simulated()
    del device.Event
    assert on("mlu", device)["train.timing"] == "sync"


def test_a_backend_that_the_user_has_not_initialised_is_left_alone(on):
    device = Simulated()
    device.is_initialized = lambda: False
    device.get_device_name = device.current_stream = device.Event = device.is_available = forbidden
    assert on("cuda", device)["train.timing"] == "host"


def test_memory_is_read_without_flattening_or_resetting_the_statistics(on):
    device = Simulated()
    device.memory_stats_as_nested_dict = lambda index: {"allocated_bytes": {"all": {"current": 3, "peak": 9}}}
    device.memory_allocated = device.reset_peak_memory_stats = forbidden
    rank = on("cuda", device)
    assert (rank["train.memory.allocated_bytes"], rank["train.memory.peak_bytes"]) == (3, 9)


@pytest.mark.parametrize("may_sleep", [False, True])
def test_what_a_sleeping_engine_has_freed_is_not_counted_as_allocated(on, monkeypatch, traced, may_sleep):
    device = Simulated()
    statistics = {"allocated_bytes": {"all": {"current": 70, "peak": 95}}, "reserved_bytes": {"all": {"current": 98}}}
    device.memory_stats_as_nested_dict = lambda index: statistics | {"num_alloc_retries": 2}
    device.mem_get_info = (lambda index: (50, 80)) if may_sleep else forbidden
    allocator = SimpleNamespace(CuMemAllocator=SimpleNamespace(instance=object() if may_sleep else None))
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", allocator)
    rank = on("cuda", device)
    found = [rank[f"train.memory.{name}"] for name in ("allocated_bytes", "reserved_bytes", "allocation_retries")]
    assert found == ([30, 30, 2] if may_sleep else [70, 98, 2])
    assert report(traced.folder)["peak_memory_bytes"] == (None if may_sleep else 95)


def test_a_device_that_torch_lacks_is_one_warning(traced, warnings):
    traced.start(device="quantum")
    with step():
        pass
    assert traced().one("rank 0")["train.device.type"] == "cpu"
    assert "OTEL_TRAIN_DEVICE" in warnings()[0]


def test_no_backend_is_imported_for_the_user(tmp_path):
    for name in ("torch_npu", "torch_xla", "habana_frameworks"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    python("import torch, otel_train\nwith otel_train.step(): pass", tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_DEVICE="xla")
    assert "on xla" in cli("report", tmp_path / "otel-train-runs")


def test_ascend_is_profiled_by_its_own_profiler(on, monkeypatch):
    made = []
    profile = SimpleNamespace(start=int, stop=int, export_chrome_trace=made.append)
    api = SimpleNamespace(
        ProfilerActivity=SimpleNamespace(CPU="cpu", NPU="npu"),
        profile=lambda **options: made.append(options) or profile,
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=api))
    rank = on("npu", Simulated(), profile_steps=1)
    assert (sorted(made[0]["activities"]), public_path(made[1])) == (["cpu", "npu"], rank["train.profile.path"])


@pytest.mark.parametrize(
    ("name", "units", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "bfloat16", 989.4),
        ("NVIDIA H100 PCIe", 114, "tf32", 378),
        ("NVIDIA H20", 78, "bfloat16", 148),
        ("NVIDIA H200", 132, "bfloat16", 989),
        ("NVIDIA H200 NVL", 132, "bfloat16", 835),
        ("NVIDIA GB200", 152, "bfloat16", 2500),
        ("NVIDIA L40", 142, "float16", 181),
        ("NVIDIA L40S", 142, "float16", 362),
        ("NVIDIA A100-SXM4-40GB", 108, "float32", 19.5),
        ("NVIDIA GeForce RTX 4090", 128, "bfloat16", 165.2),
        ("Tesla V100-SXM2-16GB", 80, "float16", 125),
        ("AMD Instinct MI250X/MI250", 110, "bfloat16", 191.5),
        ("AMD Instinct MI300X", 304, "bfloat16", 1307.4),
        ("Intel(R) Data Center GPU Max 1550", 448, "bfloat16", 298.2),
        ("GAUDI3", None, "float16", 459),
        ("Ascend910B4", None, "bfloat16", 245.8),
        ("Tesla V100-SXM2-16GB", 80, "bfloat16", None),
        ("NVIDIA H100 80GB HBM3", 132, "float8", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, "bfloat16", None),
        ("NVIDIA GH200 480GB MIG 3g.48gb", 60, "bfloat16", None),
        ("AMD Instinct MI300X", 38, "bfloat16", None),
        ("AMD Instinct MI250X/MI250", 104, "bfloat16", None),
        ("AMD Instinct MI250X/MI250", None, "bfloat16", None),
        ("AMD Radeon Graphics", 304, "bfloat16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 76, "bfloat16", None),
        ("NVIDIA RTX A1000", 18, "bfloat16", None),
        ("NVIDIA T400", 6, "float16", None),
        ("Ascend910B2C", None, "bfloat16", None),
    ],
)
def test_peaks_are_dense_and_absent_for_unknown_or_partitioned_devices(name, units, dtype, teraflops):
    assert Peaks(name, units, Settings()).flops_per_second(dtype) == (teraflops and teraflops * 1e12)


def test_an_unknown_device_gets_no_mfu_and_the_report_says_how_to_give_a_peak(traced, monkeypatch):
    monkeypatch.setattr(torch, "npu", Simulated("Mystery 9000"), raising=False)
    traced.start(device="npu")
    with step(), span("forward", attributes={"train.flops": 1e9}):
        pass
    assert not any("train.mfu" in found for found in traced())
    assert "OTEL_TRAIN_PEAK_TFLOPS" in cli("report", traced.folder)
