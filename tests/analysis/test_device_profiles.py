"""Reports on Chrome traces. `python -m benchmarks.profiles` checks the same figures on profiles from real GPUs."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_train.analysis import profile
from otel_train.analysis.model.intervals import Intervals
from otel_train.analysis.reading import profiles as reading
from otel_train.devices import profiler
from tests.support import profiles, records, tiny
from tests.support.processes import cli, kinds, report

GEMM = "ampere_bf16_gemm"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
BUSY = [("kernel", GEMM, 0, 100), ("cpu_op", "aten::mm", 0, 1)]
STARVED = [("user_annotation", LOADER, 0, 45), ("kernel", GEMM, 40, 100)]
SMALL = [("kernel", "add", at / 2, at / 2 + 0.05) for at in range(200)] + [("cpu_op", "aten::add", 0, 100)]
IN_PYTHON = [
    ("python_function", "train.py(3): main", 0, 100),
    ("python_function", "train.py(20): augment", 0, 58),
    ("python_function", "PIL/Image.py(2200): resize", 5, 50),
    ("python_function", "<built-in method resize of ImagingCore object at 0x7f00>", 6, 49),
    ("kernel", GEMM, 60, 100),
]
READS = [
    one
    for at in range(0, 100, 5)
    for one in (
        *(("kernel", "add", at + lap / 2, at + lap / 2 + 0.01) for lap in range(4)),
        ("kernel", GEMM, at + 2, at + 5),
        ("python_function", "model.py(71): check_overflow", at + 2.1, at + 5),
        ("cpu_op", "aten::item", at + 2.2, at + 5),
        ("cuda_runtime", "cudaStreamSynchronize", at + 2.3, at + 5),
    )
]


def reported(tmp_path, events, name="trace.json.gz"):
    return report(profiles.write(tmp_path / name, events))


def test_a_busy_device_has_no_finding_whatever_the_host_does(tmp_path):
    result = reported(tmp_path, profiles.steps([*BUSY, *STARVED[:1], *IN_PYTHON[:-1]]))
    assert (result["findings"], result["device"]["idle_share"], result["steps"]) == ([], pytest.approx(0), 3)
    assert result["top_kernels"] == [{"name": GEMM, "seconds": pytest.approx(0.3), "share": 1, "calls": 3}]


def test_idle_time_is_of_the_window_and_of_the_steps_and_is_put_down_to_the_host(tmp_path):
    annotation = ("gpu_user_annotation", "forward", 0, 100)  # It is no activity.
    result = reported(tmp_path, profiles.steps([*STARVED, annotation]))
    device, (finding,) = result["device"], result["findings"]
    assert (device["idle_share"], device["idle_share_of_steps"]) == pytest.approx((80 / 260, 0.4))
    assert result["host_while_idle"] == [
        {"name": "data", "seconds": pytest.approx(0.12), "share": pytest.approx(0.4), "calls": None}
    ]
    assert (finding["kind"], finding["summary"]) == ("data_starvation", "The device waits 40 ms (40%) a step for data.")
    assert "num_workers" in finding["advice"]


@pytest.mark.parametrize("name", ["ncclDevKernel_AllReduce_Sum_f32_RING_LL", "rccl_main_kernel(ncclDevComm*)"])
@pytest.mark.parametrize(("start", "exposed"), [(10, 0.0), (40, 0.3)])
def test_communication_is_exposed_only_where_no_other_kernel_runs(tmp_path, name, start, exposed):
    events = [
        ("kernel", GEMM, 0, 70 if exposed else 100),
        ("kernel", name, start, start + 60),
        ("gpu_memcpy", "HtoD", 80, 90),
    ]
    result = reported(tmp_path, profiles.steps(events))
    assert result["device"]["exposed_communication_share"] == pytest.approx(exposed)
    assert kinds(result) == ["communication"] * bool(exposed)


def test_small_kernels_are_told_from_reads(tmp_path):
    (small,), (reads,) = (reported(tmp_path, profiles.steps(events))["findings"] for events in (SMALL, READS))
    assert (small["kind"], small["seconds"], small["code"]) == ("host_bound", pytest.approx(0.09), None)
    assert "torch.compile" in small["advice"]
    assert (reads["kind"], reads["code"]) == (
        "host_bound",
        {"function": "check_overflow", "file": "model.py", "line": 71},
    )
    assert "calling `aten::item`" in reads["summary"]


def test_a_function_that_keeps_the_device_idle_is_named_if_there_are_stacks(tmp_path):
    (finding,) = reported(tmp_path, profiles.steps(IN_PYTHON))["findings"]
    assert (finding["kind"], finding["code"]["function"], finding["seconds"]) == (
        "hotspot",
        "augment",
        pytest.approx(0.058),
    )
    assert "under it `resize` (Image.py:2200)" in finding["summary"]
    (finding,) = reported(tmp_path, profiles.steps(IN_PYTHON[-1:]))["findings"]
    assert (finding["kind"], "with_stack=True" in finding["advice"]) == ("host_bound", True)


def test_older_categories_and_no_steps_and_several_devices(tmp_path):
    events = [
        profiles.event(*one)
        for one in [("Kernel", GEMM, 0, 6), ("Memcpy", "HtoD", 8, 10), ("Operator", "aten::mm", 0, 1)]
    ]
    result = reported(tmp_path, [*events, profiles.event("Kernel", GEMM, 6, 8, place=1)])
    assert (result["device"]["idle_share"], result["device"]["idle_share_of_steps"]) == (pytest.approx(0.2), None)
    assert any("2 devices" in note for note in result["notes"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"aten::add", b"aten::\xff"),
        lambda text: json.dumps(json.loads(text)["traceEvents"]).encode(),
        gzip.compress,
    ],
    ids=["windows", "not utf-8", "a bare list", "gzipped under a plain name"],
)
def test_a_file_as_people_save_it_gives_the_same_figures(tmp_path, saved):
    clean = report(path := profiles.write(tmp_path / "trace.json", profiles.steps(SMALL)))
    path.write_bytes(saved(path.read_bytes()))
    assert report(path) == clean


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("trace.json", lambda data: data[: len(data) // 2], "is cut off"),
        ("trace.json.gz", lambda data: data[:-30], "is cut off"),
        ("trace.json", lambda data: data.replace(b'"dur": 50', b'"dur": ]', 1), "is damaged"),
        ("trace.json", lambda data: data.replace(b'"dur": 50', b'"dur": "long"', 1), "has no usable time"),
        ("trace.json", lambda data: data.replace(b'"cat"', b'"kind"'), "not one from torch.profiler"),
        ("trace.json", lambda data: b'{"traceEvents": 3}', "not one from torch.profiler"),
        ("trace.json", lambda data: b'{"loss": [1, 2]}', "trace.json"),
    ],
)
def test_a_file_that_cannot_be_read_whole_gets_a_clear_error(tmp_path, name, damage, words):
    path = profiles.write(tmp_path / name, profiles.steps(SMALL))
    path.write_bytes(damage(path.read_bytes()))
    assert words in " ".join(cli("report", path, status=2).split())


@pytest.mark.parametrize(("limit", "value"), [("MAX_EVENTS", 100), ("MAX_NAMES", 3), ("MAX_ENTRY", 1000)])
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(reading, limit, value)
    assert "the limit of" in cli("report", profiles.write(tmp_path / "trace.json", profiles.steps(SMALL)), status=2)


def test_a_trace_is_read_alone(tmp_path):
    trace = profiles.write(tmp_path / "trace.json", profiles.steps(BUSY))
    assert "read alone" in cli("report", trace, records.write(tmp_path / "run.jsonl"), status=2)
    assert "read alone" in cli("report", trace, "--from", 2, status=2)


def test_memory_is_a_small_part_of_the_files_size(tmp_path):
    path = profiles.write(tmp_path / "trace.json", profiles.steps(SMALL, count=200))
    profile.build(profiles.write(tmp_path / "first.json", profiles.steps(BUSY)))  # It imports the parser.
    tracemalloc.start()
    try:
        assert profile.build(path).device.kernels == 40_000
        assert tracemalloc.get_traced_memory()[1] < 1.5 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_names_stay_text_on_the_terminal_and_on_the_page(tmp_path):
    path = profiles.write(tmp_path / "trace.json", profiles.steps([("kernel", "<script>\x1b[2J", 0, 50)]))
    assert "<script>\\x1b[2J" in cli("report", path)
    cli("report", path, "--html", tmp_path / "page.html")
    assert "<td>&lt;script&gt;" in (tmp_path / "page.html").read_text()


@pytest.mark.real_clock
def test_a_real_profile_with_no_device_has_its_operators_and_no_idle_share(tmp_path):
    with torch.profiler.profile() as taken:
        torch.ones(200, 200) @ torch.ones(200, 200)
    taken.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    result = report(tmp_path / "trace.json.gz")
    assert (result["device"]["idle_share"], result["findings"]) == (None, [])
    assert "aten::mm" in [row["name"] for row in result["top_operators"]]
    assert "no activity of a device" in cli("report", tmp_path / "trace.json.gz")


def test_a_profile_that_we_took_gets_the_same_report_inside_the_runs(traced, tmp_path, monkeypatch):
    finish = profiler.Capture.finish

    def as_on_a_gpu(capture, path):
        return (finish(capture, path), profiles.write(path, profiles.steps(STARVED)))[0]

    monkeypatch.setattr(profiler.Capture, "finish", as_on_a_gpu)
    traced.start(profile_steps=[2])
    tiny.sft(tmp_path, max_steps=4).train()
    traced()
    result = report(traced.folder)
    (entry,) = result["profiles"]
    assert entry["report"] == report(entry["path"])
    assert result["device"]["idle_share"] == pytest.approx(80 / 260)
    assert "The device waits 40 ms (40%) a step for data." in cli("report", traced.folder)
    cli("report", traced.folder, "--html", tmp_path / "page.html")
    assert "What the host does while the device is idle" in (tmp_path / "page.html").read_text()

    with open(entry["path"], "r+") as file:
        file.truncate(300)
    assert any("could not be read" in note and "cut off" in note for note in report(traced.folder)["notes"])


PAIRS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@settings(derandomize=True, deadline=None)
@given(PAIRS, PAIRS)
def test_intervals_behave_as_the_sets_that_they_stand_for(first, second):
    def both(pairs):
        starts, ends = np.array(pairs, float).reshape(-1, 2).T
        return Intervals(starts, ends), {tick for start, end in pairs for tick in range(start, end)}

    (one, ticks), (other, other_ticks) = both(first), both(second)
    totals = [found.total for found in (one | other, one & other, one - other)]
    assert totals == [len(ticks | other_ticks), len(ticks & other_ticks), len(ticks - other_ticks)]
    assert one.within_each(other.starts, other.ends).sum() == pytest.approx(len(ticks & other_ticks))
