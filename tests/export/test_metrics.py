import bisect
import contextlib

import pytest

from otel_train import flush, span, step
from otel_train.export.metrics import MAX_FUNCTIONS
from tests.support import prometheus
from tests.support.servers import Answer


def test_metrics_of_every_step(traced, endpoint, clock):
    for number in range(3):
        with step():
            with span("forward", attributes={"train.tokens.real": 100, "train.flops": 5.0}):
                clock.sleep(0.3 if number == 2 else 0.005)
            with pytest.raises(KeyError), span("reward", "judge"):
                raise KeyError
        assert flush()  # An exemplar must outlast the point that first carried it.
    steps = traced().steps()
    metrics = {m["name"]: m for m in endpoint.metrics[-1]["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]}

    (point,) = metrics["train.step.duration"]["histogram"]["dataPoints"]
    bounds = point["explicitBounds"]
    assert (metrics["train.step.duration"]["unit"], bounds[0] < 0.005, bounds[-1] > 1800) == ("s", True, True)
    assert point["sum"] == pytest.approx(sum(found.seconds for found in steps))
    assert int(point["bucketCounts"][bisect.bisect_left(bounds, steps[2].seconds)]) >= 1
    assert (
        max(point["exemplars"], key=lambda e: e["asDouble"])["traceId"] == max(steps, key=lambda s: s.seconds).trace_id
    )

    totals = {name: [p["asDouble"] for p in m["sum"]["dataPoints"]] for name, m in metrics.items() if "sum" in m}
    assert (totals["train.tokens"], totals["train.flops"], totals["train.errors"]) == ([300], [15], [3])
    points = [
        p
        for m in metrics.values()
        for kind in ("sum", "gauge", "histogram")
        for p in m.get(kind, {}).get("dataPoints", ())
    ]
    assert {label["key"] for p in points for label in p.get("attributes", ())} - {"code.function.name"} == {
        "train.phase",
        "train.target",
        "train.kind",
    }


def points_of(endpoint, name):
    return [point for found, _, _, point in prometheus.points(endpoint) if found == name]


def test_one_error_late_in_a_run_shows_in_a_rate(traced, endpoint, tmp_path, clock):
    for number in range(3):
        with step(), contextlib.suppress(KeyError), span("tool", "search"):
            if number == 2:
                raise KeyError
        clock.sleep(1)
        assert flush()
    traced()
    assert [point["asDouble"] for point in points_of(endpoint, "train_errors")][:2] == [0, 1]
    with prometheus.holding(endpoint, tmp_path) as ask:
        assert ask("increase(train_errors_total[1m])", clock.wall_nanoseconds() / 1e9)[0][1] >= 1


@pytest.mark.parametrize("preference", ["delta", " LowMemory"])
def test_deltas_add_up_and_one_that_could_not_be_sent_goes_with_the_next(
    traced, endpoint, monkeypatch, warnings, preference, clock
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", preference)
    for number in range(3):
        busy = Answer(503, headers=(("Retry-After", "0.01"),)) if number == 1 else None
        endpoint.script = lambda request, _, busy=busy: busy if hasattr(request, "resource_metrics") else None
        with step(), span("forward", attributes={"train.tokens.real": 100}):
            clock.sleep(0.05)
        assert flush()
    first, second = points_of(endpoint, "train_tokens")
    assert (first["asDouble"], second["asDouble"], second["startTimeUnixNano"]) == (100, 200, first["timeUnixNano"])
    assert [point["count"] for point in points_of(endpoint, "train_step_duration_seconds")] == ["1", "2"]
    metrics = endpoint.metrics[-1]["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]
    assert {m[kind]["aggregationTemporality"] for m in metrics for kind in m.keys() & {"sum", "histogram"}} == {1}
    assert "does not take metrics" in warnings()[0]


@pytest.mark.parametrize("rank", [0, 700])
def test_in_a_large_job_only_rank_0_and_a_rank_that_falls_behind_give_exemplars(
    traced, endpoint, monkeypatch, rank, clock
):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "1024")
    for number in range(8):
        with step():
            clock.sleep(0.3 if number == 4 else 0.001)
    traced()
    values = [e["asDouble"] for e in points_of(endpoint, "train_step_duration_seconds")[-1]["exemplars"]]
    assert (values == sorted(values), values[-1] >= 0.3, values[0] < 0.02) == (True, True, rank == 0)


def test_functions_get_a_bounded_number_of_series(traced, endpoint):
    folded = "\n".join(f"reward;own;;f{number} (a.py:1) 900" for number in range(40))
    traced.start(stacks_hz=0)
    with step() as root:
        root.set_attribute("train.stacks", folded)
    assert flush()
    assert [point["asDouble"] for point in points_of(endpoint, "train_function_time_seconds")].count(
        0.9
    ) == MAX_FUNCTIONS
