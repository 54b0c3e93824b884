"""Real jobs that hang and die."""

import json
import os
import signal
import sys

import pytest

from tests.support import hangs, spans
from tests.support.launchers import launcher
from tests.support.processes import cli, faults, kinds, of_kind, python, report, run, started, until

DDP = ["-m", "tests.jobs.ddp", "at=3", "pace=0.25"]  # In that time, each rank is sampled.
slow = pytest.mark.slow


def grpo(fault, phase="reward"):
    return ["-m", "tests.jobs.planted", json.dumps([{"name": "job", "phase": phase, "fault": fault, "at": [3]}])]


@slow
@pytest.mark.parametrize(
    ("job", "where"),
    [
        pytest.param([*DDP, "forward=hang"], ("forward", None), id="ddp"),
        pytest.param([*DDP, "optimizer=hold_gil"], ("optimizer", "SGD"), id="ddp, holding the GIL"),
        pytest.param(grpo("hang", "async reward"), ("reward", "remote"), id="grpo"),
        pytest.param(grpo("hold_gil"), ("reward", "judge"), id="grpo, holding the GIL"),
    ],
)
def test_a_hang_is_logged_once_exported_and_reported_while_the_job_is_stuck(tmp_path, endpoint, clock, job, where):
    folder, expected, holds_gil = tmp_path / "otel-train-runs", [("hang", 1, *where)], "hold_gil" in str(job)
    with started([*launcher(2), *job], tmp_path, OTEL_TRAIN=1, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url) as process:
        ranks = hangs.until_planted(tmp_path)
        responsive = [ranks[0].process.pid] if holds_gil else hangs.pids_of(ranks)
        clock.advance(290, responsive)
        assert "possible hang" not in process.log.read_text()
        for _ in range(3):
            clock.advance(10, responsive)
        assert process.log.read_text().count("possible hang") == 1
        assert "possible hang: Rank 1" in process.log.read_text()
        assert len({s.resource["train.rank"] for s in endpoint.spans if s["train.phase"] == "hang"}) == 2 - holds_gil
        result = report(folder)
        assert (result["live"], faults(result)[:1]) == (True, expected)
        hang = result["findings"][0]
        assert (hang["step"], "rank 0 waits for it" in hang["summary"]) == (3, True)
        assert "py-spy" in hang["advice"] if holds_gil else "File" in hang["stack"]
        assert "last sampled position" in hang["summary"] or not holds_gil
    until(lambda: not report(folder)["live"])
    assert faults(report(folder))[:1] == expected
    if not holds_gil:
        (tmp_path / "collector.jsonl").write_text("\n".join(map(json.dumps, endpoint.requests)))
        assert faults(report(tmp_path / "collector.jsonl"))[:1] == expected


def check_crash(folder, where, words, whole_ranks):
    result = report(folder)
    assert faults(result) == [("crash", 1, *where)]
    assert (result["findings"][0]["step"], words in result["findings"][0]["summary"]) == (3, True)
    for rank in whole_ranks:
        assert {1, 2} <= {step["train.step"] for step in spans.read(folder).steps(rank)}
    assert "secret" not in cli("report", folder) + "".join(spans.lines(folder))


@slow
@pytest.mark.parametrize(
    ("job", "where", "words"),
    [
        pytest.param([*DDP, "backward=raise"], ("backward", None), "raised KeyError", id="raise"),
        pytest.param([*DDP, "forward=oom"], ("forward", None), "out of memory", id="memory"),
        pytest.param(grpo("raise"), ("reward", "judge"), "raised KeyError", id="grpo raise"),
    ],
)
def test_a_crash_names_the_rank_at_fault_and_not_those_it_took_down(tmp_path, job, where, words):
    assert run([*launcher(2), *job], tmp_path, check=False, OTEL_TRAIN=1).returncode != 0
    check_crash(tmp_path / "otel-train-runs", where, words, [1])


@slow
@pytest.mark.parametrize(
    ("size", "job", "where", "number"),
    [
        pytest.param(2, [*DDP, "forward=hang"], ("forward", None), signal.SIGKILL, id="SIGKILL"),
        pytest.param(3, [*DDP, "optimizer=hang"], ("optimizer", "SGD"), signal.SIGTERM, id="SIGTERM"),
        pytest.param(2, grpo("hang"), ("reward", "judge"), signal.SIGKILL, id="grpo SIGKILL"),
    ],
)
def test_so_does_a_kill(tmp_path, clock, size, job, where, number):
    with started([*launcher(size), *job], tmp_path, OTEL_TRAIN=1) as process:
        ranks = hangs.until_planted(tmp_path, size)
        hangs.stand_still(clock, 2, hangs.pids_of(ranks))
        os.kill(ranks[1].process.pid, number)
        assert process.wait() != 0
    check_crash(tmp_path / "otel-train-runs", where, "was killed", range(size))


@slow
def test_what_sigterm_to_the_launcher_leaves_unwritten_is_not_put_down_to_the_disk(tmp_path):
    with started([*launcher(2), *DDP, "pace=0", "forward=hang"], tmp_path, OTEL_TRAIN=1) as process:
        hangs.until_planted(tmp_path)
        process.terminate()
        assert process.wait() != 0
    notes = " ".join(report(tmp_path / "otel-train-runs")["notes"])
    assert ("lost with the process" in notes, "could not be written" in notes) == (True, False)


LOOP = """
import sys, torch

def train(_=None):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for width in (2, 2, 3, 2):
        try:
            model(torch.ones(width)).sum().backward()
        except RuntimeError:
            {answer}
        optimizer.step()

if __name__ == "__main__":
    {start}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "answer", "crashes"),
    [
        pytest.param("train()", "sys.exit(1)", True, id="caught, to exit"),
        pytest.param("train()", "continue", False, id="caught, to go on"),
        pytest.param("torch.multiprocessing.spawn(train)", "raise", True, id="spawned"),
        pytest.param("torch.multiprocessing.start_processes(train, start_method='fork')", "raise", True, id="forked"),
    ],
)
def test_an_error_that_python_never_prints_is_a_crash_if_it_ends_the_loop(tmp_path, start, answer, crashes):
    (tmp_path / "loop.py").write_text(LOOP.format(start=start, answer=answer))
    assert run([sys.executable, "loop.py"], tmp_path, check=False, OTEL_TRAIN=1).returncode == crashes
    summaries = [finding["summary"] for finding in report(tmp_path / "otel-train-runs")["findings"]]
    assert summaries == ["Rank 0 raised RuntimeError in forward at step 3."] * crashes


HANDLER = """
import os, signal, sys, time, otel_train
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
with otel_train.step(), otel_train.span("forward"):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)
"""


def test_the_users_signal_handler_and_exit_status_pass_untouched(tmp_path):
    code = f"import otel_train; otel_train.instrument(){HANDLER}"
    assert python(code, tmp_path, check=False).returncode == 7
    assert faults(report(tmp_path / "otel-train-runs")) == [("crash", 0, "forward", None)]


def test_a_lone_process_that_holds_the_gil_is_seen_from_outside_and_ctrl_c_is_no_crash(tmp_path, clock):
    """One call of C both shows the test that the GIL is held and blocks, since no pipe takes that much at once."""
    code = """
import ctypes, otel_train, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
otel_train.instrument()
with otel_train.step(), otel_train.span("reward", "regex"), open("pipe", "wb") as pipe:
    ctypes.PyDLL(None).write(pipe.fileno(), bytes(2**24), 2**24)
"""
    folder = tmp_path / "otel-train-runs"
    os.mkfifo(tmp_path / "pipe")
    with started([sys.executable, "-c", code], tmp_path) as process, open(tmp_path / "pipe", "rb") as pipe:
        pipe.read(1)
        clock.advance(301)
        assert faults(report(folder)) == [("hang", 0, "reward", "regex")]
        process.send_signal(signal.SIGINT)
        process.wait()
    assert kinds(report(folder)) == ["hang"]


@slow
@pytest.mark.parametrize(
    ("how", "places", "rank", "function", "words"),
    [
        (
            "uneven",
            [(5, "wait gradients"), (5, "wait barrier")],
            *(1, None, ["Rank 1 ran out of data first", "Rank 0: in backward at step 5", "waiting in `barrier`"]),
        ),
        (
            "lone collective",
            [(3, "wait all_gather"), (4, "wait gradients")],
            *(0, "report_metric", ["`all_gather`", "that rank 1 never calls", "Rank 1: in backward"]),
        ),
        ("worker stuck", [(6, "data")], 0, "read_shard", ["in data", "with a DataLoader worker in `read_shard`"]),
    ],
    ids=["uneven", "lone collective", "worker stuck"],
)
def test_a_hang_says_why_while_it_lasts_and_afterwards(tmp_path, clock, how, places, rank, function, words):
    start, folder = [sys.executable] if "worker" in how else launcher(2), tmp_path / "otel-train-runs"
    with started([*start, "-m", "tests.jobs.stuck", how], tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_HANG_SECONDS=3) as process:
        workers = [int(until((tmp_path / "planted").read_text))] if "worker" in how else []
        hangs.stand_still(clock, 5, workers + hangs.pids_of(hangs.until_at(tmp_path, places)))
        assert "possible hang" in process.log.read_text()
        (live,) = of_kind(report(folder), "hang")
    until(lambda: not report(folder)["live"])
    (afterwards,) = of_kind(report(folder), "hang")
    for found in (live, afterwards):
        assert (found["rank"], found["code"] and found["code"]["function"]) == (rank, function)
        assert all(part in found["summary"] for part in words)


@slow
def test_a_worker_that_was_killed_is_the_cause_and_not_the_trainers_phase(tmp_path):
    run([sys.executable, "-m", "tests.jobs.stuck", "worker killed"], tmp_path, check=False, OTEL_TRAIN=1)
    result = report(tmp_path / "otel-train-runs")
    assert faults(result) == [("crash", 0, "data", None)]
    assert "DataLoader worker of rank 0 was killed" in result["findings"][0]["summary"]
    assert "dmesg" not in result["findings"][0]["advice"]
