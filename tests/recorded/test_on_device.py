"""Who is blamed on a device with a queue, in the loops of tests/jobs/on_device.py, against its own idle time."""

import json

import pytest

from tests.support.processes import kinds, report

# The kind of each planted cause's finding, and the function that it names.
CAUSES = {
    "python_after_a_read": ("hotspot", "count_pairs"),
    "python_in_a_gradient_hook": ("hotspot", "count_pairs"),
    "short_python_in_each_layer": ("hotspot", "Planned.forward"),
    "a_read_in_each_layer": ("host_bound", "Checked.forward"),
    "collections": ("gc", "train"),
}
HEALTHY = [
    *(f"{name}-fixed" for name in (*CAUSES, "a_thread_holds_the_gil", "small_kernels", "one_slow_class")),
    *("python_behind_the_queue", "python_behind_the_layers_before_it", "more_kernels_than_the_queue_holds"),
]


@pytest.fixture
def run_of(recorded):
    """Return a function from a job's name to its report, and the share for which its device was idle."""

    def read(name):
        folder = recorded(f"on_device/{name}")
        return report(folder), json.loads((folder / "truth.json").read_text())["idle_share"]

    return read


def share_of(finding, result):
    return finding["seconds"] / sum(phase["seconds"] for phase in result["phases"] if not phase["inside"])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_device_that_is_kept_busy_has_no_finding_whatever_the_host_does(run_of, name):
    result, idle = run_of(name)
    assert result["findings"] == []
    assert idle - 0.02 <= result["device"]["host_bound_share"] < 0.1


@pytest.mark.parametrize("name", CAUSES)
def test_host_code_is_named_and_charged_the_devices_idle_time(run_of, name):
    result, idle = run_of(name)
    (finding,) = result["findings"]
    assert (finding["kind"], finding["code"]["function"]) == CAUSES[name]
    assert 0.6 * idle <= share_of(finding, result) <= idle + 0.08
    assert result["device"]["host_bound_share"] >= idle - 0.03


def test_a_thread_that_holds_the_gil_is_charged_no_more_than_the_device_had_caught_up(run_of):
    """Part of each wait is beside the kernel that was just launched, which no mark can see. So it is a ceiling."""
    result, idle = run_of("a_thread_holds_the_gil")
    (finding,) = result["findings"]
    assert (finding["kind"], finding["code"]["function"], finding["speedup"]) == ("contention", "count_pairs", None)
    assert 0.6 * idle <= share_of(finding, result) <= result["device"]["host_bound_share"]


def test_a_gradient_hook_is_found_on_autograds_thread(run_of):
    assert run_of("python_in_a_gradient_hook")[0]["findings"][0]["phase"] == "backward"


def test_small_kernels_are_told_from_a_read_and_their_gain_is_a_ceiling(run_of):
    result, idle = run_of("small_kernels")
    (finding,) = result["findings"]
    assert (finding["kind"], finding["code"], finding["speedup"]) == ("host_bound", None, None)
    assert "torch.compile" in finding["advice"]
    assert finding["max_step_speedup"] >= 0.9 / (1 - idle)
    assert "torch.compile" not in run_of("a_read_in_each_layer")[0]["findings"][0]["advice"]


def test_small_kernels_are_seen_where_a_large_one_ends_the_phase(run_of):
    result, idle = run_of("small_kernels_before_a_large_head")
    (finding,) = result["findings"]
    assert (finding["kind"], share_of(finding, result)) == ("host_bound", pytest.approx(idle, abs=0.1))


def test_a_loop_that_a_full_queue_holds_back_is_no_hotspot(run_of):
    result, _ = run_of("a_full_queue_in_one_module")
    assert (result["findings"], result["device"]["host_bound_share"] < 0.2) == ([], True)


def test_a_class_with_slow_kernels_is_named_by_the_devices_time(run_of):
    result, _ = run_of("one_slow_class")
    assert (kinds(result), result["findings"][0]["target"]) == (["slow_module"], "Scan")
    largest = result["modules"][0]
    assert (largest["name"], largest["share"]) == ("Scan", pytest.approx(8 / 10, abs=0.03))
    assert (largest["forward_seconds"], largest["backward_seconds"]) == pytest.approx((0.024, 0.048), rel=0.05)
