"""The device's wait for the host, against the simulated device's own idle time. `make test-gpu` runs some on CUDA."""

import random
import threading
from bisect import bisect_right

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

import otel_train
from otel_train import span, step
from otel_train.assembly.pauses import Pauses
from otel_train.clock import clock
from otel_train.monitor.stacks.sampler import Sample, Sampler
from otel_train.monitor.stacks.sites import Site
from otel_train.record.samples import Activity, Fact, Frame, Observation, Origin
from tests.support.devices import Simulated
from tests.support.processes import cli, kinds, report
from tests.support.sampling import until_sampled

STEPS = 12


@pytest.fixture
def device(npu):
    return npu


@pytest.fixture
def error():
    """Return by how many seconds a time may be off."""
    return 0.002


def share_waiting(traced):
    traced()
    return report(traced.folder)["device"]["host_bound_share"]


@pytest.mark.parametrize(("on_host", "idle"), [(0.05, 0.0), (0.3, 0.1)])
def test_host_work_counts_only_once_the_device_has_run_out(traced, device, error, on_host, idle):
    traced.start(device=device.kind, stacks_hz=0)
    for _ in range(5):
        with step():
            with span("forward"):
                device.launch(0.2)
            with span("log"):
                clock.sleep(on_host)
    assert share_waiting(traced) == pytest.approx(idle / (0.2 + idle), abs=error / 0.2)
    assert not device.host_waits
    assert device.threads in (None, {threading.get_ident()})


def test_a_read_that_waits_for_the_device_is_no_idle_time(traced, device, error):
    traced.start(device=device.kind, stacks_hz=0)
    for _ in range(5):
        with step():
            with span("forward"):
                device.launch(0.2)
            device.scalar(1.0).item()
    assert share_waiting(traced) < error / 0.2


def test_the_report_says_it_near_its_top_and_there_is_a_metric(traced, npu, endpoint):
    traced.start(device="npu", stacks_hz=0)
    for _ in range(5):
        with step():
            with span("forward"):
                npu.launch(0.3)
            npu.synchronize()
            with span("reward", "judge"):
                clock.sleep(0.1)
    traced()
    assert cli("report", traced.folder).splitlines()[2] == (
        "The device waits for the host for at most 25% of a step (reward judge 25%)."
    )
    metrics = {m["name"]: m for m in endpoint.metrics[-1]["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]}
    assert metrics["train.device.host_bound"]["gauge"]["dataPoints"][0]["asDouble"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(("device_kind", "timing"), [("npu", "sync"), ("npu", "host"), ("cpu", "events")])
def test_it_is_absent_without_events(traced, npu, device_kind, timing):
    traced.start(device=device_kind, timing=timing)
    for _ in range(3):
        with step(), span("forward"):
            clock.sleep(0.1)
    assert share_waiting(traced) is None


def test_a_device_that_was_behind_from_the_first_mark_on_is_not_taken_to_have_caught_up(traced, npu):
    traced.start(device="npu", stacks_hz=0)
    npu.launch(0.5)
    for _ in range(20):
        with step():
            with span("forward"):
                npu.launch(0.1)
            clock.sleep(0.1)
    assert share_waiting(traced) < 0.01


def test_an_event_that_waits_for_room_in_the_queue_is_not_tracings_cost(traced, npu):
    traced.start(device="npu")
    weight = torch.ones(1, requires_grad=True)
    for _ in range(4):
        with step():
            npu.launch(0.3)
            npu.launch(0.001, kernels=1023)
            weight.sum().backward()
        otel_train.flush()
    assert max(rank["train.overhead.seconds"] for rank in traced().steps()) < 0.005


@pytest.mark.parametrize(("queued", "lost"), [(0.3, 0.0), (0.04, 0.06), (0.0, 0.1)])
def test_a_collection_costs_only_the_idle_time_that_it_causes(traced, npu, monkeypatch, queued, lost):
    pauses = []
    monkeypatch.setattr(Pauses, "between", lambda self, start, end: [p for p in pauses if start <= p[0] < end])
    traced.start(device="npu", stacks_hz=0)
    for _ in range(8):
        with step():
            with span("forward"):
                npu.launch(queued)
            began = clock.nanoseconds()
            clock.sleep(0.1)
            pauses.append((began, clock.nanoseconds()))
    npu.synchronize()
    collection = traced().steps()[-2].one("gc")
    assert (collection.seconds, collection["train.host.seconds"]) == pytest.approx((lost, 0.1), abs=0.001)
    assert kinds(report(traced.folder)) == ["gc"] * bool(lost)


@pytest.mark.real_clock
def test_a_hook_is_sampled_on_autograds_thread(traced, npu):
    def hold_gradient(gradient):
        assert threading.get_ident() != training_thread
        clock.sleep(0.05)

    traced.start(device="npu", stacks_hz=100)
    weight, training_thread = torch.ones(1, requires_grad=True), threading.get_ident()
    weight.register_hook(hold_gradient)
    with npu.with_autograd_thread():
        found = until_sampled(traced, lambda: weight.sum().backward(), r"backward;own;.*hold_gradient")
    assert "hook" in found["train.stacks"]


class Host:
    """Does what a made-up program says, and knows what a stack sample would have shown at any time."""

    def __init__(self, device, seed):
        self._device, self._chance = device, random.Random(seed)
        self._times, self._doings = [0], [None]

    def do(self, action, *, is_in_model):
        what, seconds, kernels = action
        activity = {"python": Activity.PYTHON, "launch": Activity.TENSORS, "read": Activity.SYNC}[what]
        frames = (Frame(what, "/job/train.py", 1, Origin.USER),)
        facts = frozenset((Fact.IN_MODULE, Fact.IN_LAYER) if is_in_model else ())
        self._note(Site(Observation(frames, ".item" * (what == "read"), activity, facts), frames))
        if what == "python":
            clock.sleep(seconds)
        elif what == "launch":
            self._device.launch(seconds, kernels)
        else:
            self._device.scalar(0.0).item()
        self._note(None)

    def _note(self, site):
        self._times.append(clock.nanoseconds())
        self._doings.append(site)

    def samples(self, start, end):
        times = range(start + self._chance.randrange(10_000_000), end, 10_000_000)
        sites = ((time, self._doings[bisect_right(self._times, time) - 1]) for time in times)
        return [Sample(time, 0.01, site) for time, site in sites if site is not None]


class Acts(nn.Module):
    def __init__(self, host, action):
        super().__init__()
        self.act = lambda: host.do(action, is_in_model=True)

    def forward(self, x):
        self.act()
        return x


SECONDS = st.sampled_from([0.002, 0.01, 0.04, 0.15])
PYTHON, READ = st.tuples(st.just("python"), SECONDS, st.just(0)), st.just(("read", 0, 0))
LAUNCH = st.tuples(st.just("launch"), SECONDS, st.sampled_from([1, 30, 1500]))


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PYTHON | LAUNCH | READ, min_size=2, max_size=6), st.lists(PYTHON | READ, max_size=2), st.integers(0, 9))
@example([("launch", 0.15, 1), ("python", 0.04, 0), ("read", 0, 0)], [], 0)
@example([("launch", 0.04, 30), ("python", 0.15, 0)], [("read", 0, 0)], 0)
@example([("python", 0.15, 0), ("launch", 0.15, 1500)], [("read", 0, 0)], 0)
def test_host_code_is_never_charged_more_than_the_device_was_idle(tmp_path_factory, monkeypatch, layers, between, seed):
    monkeypatch.setattr(torch, "npu", device := Simulated(), raising=False)
    host, folder = Host(device, seed), tmp_path_factory.mktemp("runs")
    monkeypatch.setattr(Sampler, "between", lambda self, start, end: host.samples(start, end))
    otel_train.instrument(dir=folder, device="npu", budget="off")
    model = nn.Sequential(nn.Linear(2, 2), *(Acts(host, action) for action in layers))
    optimizer, ends = torch.optim.SGD(model.parameters()), []
    for _ in range(STEPS):
        with step():
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            for action in between:
                host.do(action, is_in_model=False)
        ends.append((device.stream.submit(), device.busy_seconds))
    device.synchronize()
    otel_train.uninstrument()

    seconds, busy = ((last - first) / (STEPS - 1) for first, last in zip(ends[0], ends[-1], strict=True))
    idle, slack, result = seconds - busy, 0.04 * seconds + 0.001, report(folder)
    assert result["device"]["host_bound_share"] * seconds >= idle - slack
    # Small kernels overlap their launches, which no mark can see. That finding is a ceiling, and says so.
    named = [finding for finding in result["findings"] if finding["code"] and finding["kind"] != "slow_module"]
    overlap = sum(min(took, kernels * 10e-6) for what, took, kernels in layers if what == "launch")
    in_python = [finding for finding in named if finding["kind"] != "host_bound"]
    assert sum(finding["seconds"] for finding in in_python) <= idle + slack + overlap * any(k > 30 for *_, k in layers)
    assert {finding["code"]["function"] for finding in in_python} <= {"python"}
    on_host = sum(took for what, took, _ in (*layers, *between) if what == "python")
    if min(idle - 0.015 * len(layers), on_host) > 0.35 * seconds and seconds > 0.05:
        assert named
