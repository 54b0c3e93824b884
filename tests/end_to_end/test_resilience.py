"""Whatever happens to tracing, training ends in the same state, with one clear warning."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_train
from otel_train.export import send_queue
from tests.support import servers, spans
from tests.support.processes import cli, report, run, until

JOB = [sys.executable, "-m", "tests.jobs.resilient"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    return run([*JOB, "nothing"], tmp_path_factory.mktemp("untraced")).stdout.split()[0]


@pytest.fixture
def train(tmp_path, untraced):
    def job(event="nothing", warning=None, **variables):
        result = run([*JOB, event], tmp_path, warnings=int(bool(warning)), OTEL_TRAIN=1, **variables)
        digest, exit_seconds = result.stdout.split()
        assert digest == untraced
        assert (warning or "") in "".join(result.warnings)
        assert all(line.startswith("otel-train: ") for line in result.stderr.splitlines())
        result.exit_seconds = float(exit_seconds)
        result.spans = spans.read(tmp_path)
        return result

    return job


@pytest.mark.parametrize(
    "collector",
    [
        400,
        *(
            pytest.param(kind, marks=slow)
            for kind in ("absent", "absent grpc", "silent", "silent grpc", "slow", 429, 503)
        ),
    ],
)
def test_a_bad_collector(train, tmp_path, collector, monkeypatch):
    with (
        socket.socket() as ours,
        servers.Endpoint(collector if isinstance(collector, int) else 200, 3600 * (collector == "slow")) as server,
    ):
        ours.bind(("127.0.0.1", 0))
        if "silent" in str(collector):
            ours.listen()
        url = (
            server.url
            if isinstance(collector, int) or collector == "slow"
            else f"http://127.0.0.1:{ours.getsockname()[1]}"
        )
        protocol = "grpc" if "grpc" in str(collector) else "http/protobuf"
        # The exporter would wait for an hour, so an exit that waited for it would run into the test's time limit.
        variables = {"ENDPOINT": url, "PROTOCOL": protocol, "TIMEOUT": 3600}
        event = "nothing" if collector == 400 else "collector stalls"
        result = train(event, "Cannot deliver", **{f"OTEL_EXPORTER_OTLP_{key}": v for key, v in variables.items()})
        assert result.exit_seconds < 2.6
        made = 24 + len(spans.read(tmp_path / "otel-train-runs").startup)
        assert f"{made} spans were not delivered" in result.stderr
        assert f"{made} spans did not reach" in cli("report", tmp_path / "otel-train-runs")

        server.status, server.delay = 200, 0
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        cli("push", tmp_path / "otel-train-runs")
        assert len(server.spans.steps()) == 8


@slow
def test_sending_resumes_after_a_collector_restarts(train, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with servers.Endpoint() as first:
            job = pool.submit(train, "restart", "Cannot deliver", OTEL_EXPORTER_OTLP_ENDPOINT=first.url)
            until(lambda: (tmp_path / "sent").exists())
        (tmp_path / "down").touch()
        until(lambda: (tmp_path / "warned").exists())
        with servers.Endpoint(port=first.port) as second:
            until(lambda: second.requests)  # The job is idle, and has asked for no flush.
            (tmp_path / "back").touch()
            job.result()
    assert [[step["train.step"] for step in server.spans.steps()] for server in (first, second)] == [
        [1, 2],
        [3, 4, 5, 6, 7, 8],
    ]


def test_the_send_queue_is_bounded_and_counts_what_it_drops(traced, endpoint, warnings, monkeypatch, clock):
    clock.expect_stall("send")
    clock.skip_waits()
    monkeypatch.setattr(send_queue, "MAX_QUEUE_BYTES", 2**20)
    endpoint.delay = 3600
    for _ in range(40):
        with otel_train.step() as step:
            step.set_attributes({f"text{n}": "x" * 4000 for n in range(50)})
    assert not otel_train.flush(1)
    assert "did not reach" in cli("report", traced.folder)
    assert len(traced().steps()) == 40
    assert len(warnings()) == 1


def test_an_exporter_that_fails_to_import(train, endpoint):
    assert len(train("no exporter", "cannot start", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url).spans.steps()) == 8


def test_a_full_disk_loses_only_the_steps_while_it_is_full(train, tmp_path):
    assert [step["train.step"] for step in train("disk full", "Cannot write").spans.steps()] == [1, 2, 3, 6, 7, 8]
    assert "6 spans could not be written" in cli("report", tmp_path / "otel-train-runs")


def test_a_folder_that_cannot_be_made(train, tmp_path, endpoint):
    (tmp_path / "file").touch()  # Unlike permissions, this also stops root.
    train(warning="Cannot write", OTEL_TRAIN_DIR=tmp_path / "file/runs", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    assert len(endpoint.spans.steps()) == 8


def test_a_deleted_folder(train, tmp_path):
    assert [step["train.step"] for step in train("folder deleted", "was deleted").spans.steps()] == [4, 5, 6, 7, 8]
    assert "oldest steps' spans are gone" in cli("report", tmp_path / "otel-train-runs")


@slow
def test_two_jobs_started_together_in_one_folder(train, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, ["nothing"] * 2))
    assert [len(spans.read(folder).steps()) for folder in (tmp_path / "otel-train-runs").iterdir()] == [8, 8]


@pytest.mark.parametrize("event", ["fork", pytest.param("clock steps", marks=slow)])
def test_a_fork_in_mid_span_or_a_stepping_clock_changes_nothing(train, tmp_path, event):
    steps = train(event, OTEL_TRAIN_STACKS_HZ=0).spans.steps()
    assert [(step["train.step"], step.outline) for step in steps] == [(n, ["forward"]) for n in range(1, 9)]
    assert all(step.seconds == pytest.approx(0.03, abs=0.001) for step in steps)
    assert report(tmp_path / "otel-train-runs")["findings"] == []


@slow
def test_a_million_spans_in_one_step(train, endpoint):
    step = train("flood", "A step keeps", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url).spans.steps()[3]
    assert len(step.children) <= 4000
    assert len(step.find("tiny")) + step["train.spans.dropped"] == 1_000_000
    assert step.outline[-1] == "optimizer"
    assert max(endpoint.sizes) < 4 * 2**20


def test_a_step_that_lost_a_forward_span_has_no_total_rather_than_a_low_one(traced, warnings):
    for outer in ("eval", "accumulate"):
        with otel_train.step():
            with otel_train.span("forward", attributes={"train.tokens.real": 1}):
                pass
            with otel_train.span(outer):
                for _ in range(3000):
                    with otel_train.span("forward", attributes={"train.tokens.real": 1}):
                        pass
    assert [step.attributes.get("train.tokens.real") for step in traced().steps()] == [1, None]
    assert len(warnings()) == 1


def test_a_huge_attribute_is_cut_and_says_by_how_much(traced, warnings):
    with otel_train.span("big", attributes={"text": "x" * 10**7}):
        pass
    text = traced().one("big")["text"]
    kept = text.count("x")
    assert (len(text) <= 4096, text.endswith(f"({10**7 - kept} more)"), len(warnings())) == (True, True, 1)


@slow
def test_a_huge_attribute_and_ten_thousand_targets_in_a_real_process(train, endpoint):
    train("huge attribute", "was cut", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url, OTEL_TRAIN_DIR="off")
    found = train("many targets", "distinct span names", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url).spans
    assert sum(span["train.phase"] == "tool" for span in found) == 5 * 1990
    assert len({span.name for span in found}) <= 1005
    assert max(endpoint.sizes) < 4 * 2**20
    metrics = endpoint.metrics[-1]["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]
    assert [len(m["histogram"]["dataPoints"]) for m in metrics if m["name"] == "train.phase.duration"] == [32]


def test_the_record_rotates_compresses_and_keeps_under_its_cap(traced):
    traced.start(record_mb=0.25)
    sizes = []
    for number in range(6000):
        with otel_train.step(), otel_train.span("forward"):
            pass
        if number % 20 == 0:
            otel_train.flush()
            sizes.append(sum(path.stat().st_size for path in traced.folder.rglob("*.jsonl*")))
    numbers = [step["train.step"] for step in traced().steps()]
    assert max(sizes) <= 2**18
    assert numbers == list(range(numbers[0], 6001))
    assert 500 < len(numbers) < 6000
    assert any(traced.folder.rglob("*.jsonl.gz"))
    assert "oldest steps' spans are gone" in report(traced.folder)["notes"][0]
