"""The package's figures and time limits, against a stopwatch held outside it."""

import socket
import subprocess
import sys
import time

import pytest

import otel_train
from tests.end_to_end.test_stack import check_panels
from tests.recorded.launches import job
from tests.support import servers
from tests.support.launchers import launcher
from tests.support.processes import environment, faults, report, run, started, until
from tests.tracing.test_budget import plain_loop


def test_a_resumed_jobs_wall_clock(tmp_path):
    began = time.time()
    run(job("resumed"), tmp_path, check=False, OTEL_TRAIN=1)
    run(job("resumed", "resume"), tmp_path, OTEL_TRAIN=1)
    seconds = (tmp_path / "trained").stat().st_mtime - began
    assert report(tmp_path / "otel-train-runs")["job"]["wall_seconds"] == pytest.approx(seconds, abs=1)


def test_a_fix_saves_what_was_promised(tmp_path):
    def seconds(*places):
        began = time.monotonic()
        run(job("whole_jobs", "slow_in", *places), tmp_path, OTEL_TRAIN_RUN_ID="-".join(places))
        return time.monotonic() - began

    whole, result = seconds("vocabulary", "tally"), report(tmp_path / "otel-train-runs")
    speedups = {finding["kind"]: finding["speedup"] for finding in result["findings"]}
    for kind, left in (("startup", "tally"), ("hotspot", "vocabulary")):
        assert whole * (1 - 1 / speedups[kind]) == pytest.approx(whole - seconds(left), rel=0.3)


@pytest.mark.parametrize(
    ("collector", "protocol"),
    [(kind, "http/protobuf") for kind in ("absent", "silent", "slow", 400, 429, 503)]
    + [(kind, "grpc") for kind in ("absent", "silent")],
)
def test_a_bad_collector_holds_the_exit_up_only_briefly(tmp_path, collector, protocol):
    """The limit is 2.5 s, torch's own exit comes on top, and the stock SDK takes 7 to 30."""
    status = collector if isinstance(collector, int) else 200
    with socket.socket() as ours, servers.Endpoint(status, 20 * (collector == "slow")) as server:
        ours.bind(("127.0.0.1", 0))
        if collector == "silent":
            ours.listen()
        port = ours.getsockname()[1] if collector in ("absent", "silent") else server.port
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        variables = environment(OTEL_TRAIN=1, PYTHONUNBUFFERED=1, **settings)
        with subprocess.Popen(
            job("resilient", "nothing"), cwd=tmp_path, env=variables, stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            ended = time.monotonic()
            assert (process.wait(), time.monotonic() - ended < 6) == (0, True)


def test_a_hang_is_logged_soon_after_its_threshold(tmp_path):
    command = [*launcher(2), "-m", "tests.jobs.ddp", "at=3", "forward=hang"]
    with started(command, tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_HANG_SECONDS=2) as process:
        until((tmp_path / "planted").exists)
        began = time.monotonic()
        until(lambda: "possible hang: Rank 1" in process.log.read_text())
        assert 1.5 < time.monotonic() - began < 4
        assert faults(report(tmp_path / "otel-train-runs"))[:1] == [("hang", 1, "forward", None)]


@pytest.mark.parametrize(("budget", "pause", "least", "most"), [("1%", 0.001, 16, 99), ("50%", 0.02, 600, 600)])
def test_a_budget_leaves_detail_to_as_many_steps_as_it_can_afford(traced, budget, pause, least, most):
    traced.start(budget=budget)
    plain_loop(600, lambda *_: time.sleep(pause))
    otel_train.uninstrument()
    assert least <= report(traced.folder)["detailed_steps"] <= most


def test_the_demo_fills_the_panels_with_the_reports_figures(tmp_path, endpoint):
    command = [sys.executable, "-c", "from otel_train.cli.main import main; main()", "demo"]
    run(command, tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    panels = check_panels(tmp_path, endpoint, time.time())
    assert "fetch_verdict" in [labels["code_function_name"] for labels, _ in panels["Top functions"][0]]
