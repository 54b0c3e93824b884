"""The report tells the truth about how a job ended, and about what was lost with it."""

import json
import re
import sys

import pytest

from tests.support import spans
from tests.support.processes import cli, faults, python, report, run

LOOP = """
import os, resource, signal, sys, time, otel_train
from tests.jobs import sleep
otel_train.instrument()

def train(steps, seconds=0):
    for _ in range(steps):
        with otel_train.step(), otel_train.span("forward"):
            sleep(seconds)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("raise SystemExit(4)", 4),
        ("sys.exit('the secret prompt')", 1),
        ("sys.exit(0)", 0),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0),
        ("if not os.fork(): sys.exit(3)\nos.wait()", 0),
    ],
)
def test_a_failing_exit_status_is_a_crash(tmp_path, ending, status):
    assert python(f"{LOOP}train(30)\n{ending}", tmp_path, check=False).returncode == status
    findings = report(tmp_path / "otel-train-runs")["findings"]
    said = [(f["kind"], f["rank"], f["step"], f"status {status}" in f["summary"]) for f in findings]
    assert said == [("crash", 0, 30, True)] * bool(status)


def test_the_rank_that_exits_is_named_when_the_others_finish(tmp_path):
    for rank in range(2):
        variables = {"RANK": rank, "WORLD_SIZE": 2, "SLURM_JOB_ID": 1}
        python(f"{LOOP}train(3)\nsys.exit({rank})", tmp_path, check=False, **variables)
    assert faults(report(tmp_path / "otel-train-runs")) == [("crash", 1, None, None)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_ends_its_idle_workers_is_no_crash_but_a_kill_in_a_task_is(tmp_path, method):
    (tmp_path / "sweep.py").write_text(f"""{LOOP}
import multiprocessing

def trial(steps):
    train(steps)
    if steps == 9:
        open("trained", "w").close()
        time.sleep(3600)

if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        pool.map(trial, [3, 4])
        if "kill" in sys.argv:
            pool.apply_async(trial, [9])
            while not os.path.exists("trained"):
                time.sleep(0.01)
""")
    run([sys.executable, "sweep.py"], tmp_path, OTEL_TRAIN_DIR="clean")
    run([sys.executable, "sweep.py", "kill"], tmp_path, OTEL_TRAIN_DIR="killed")
    clean = report(tmp_path / "clean")
    assert (clean["steps"], clean["findings"]) == (7, [])
    assert faults(report(tmp_path / "killed")) == [("crash", 0, None, None)]


def test_compare_says_which_run_crashed_and_its_gate_fails_for_the_second(tmp_path):
    good, bad, early = tmp_path / "good", tmp_path / "bad", tmp_path / "early"
    for folder, code in ((good, "train(9, 0.002)"), (bad, "train(9, 0.002); 1 / 0"), (early, "train(1); 1 / 0")):
        python(LOOP + code, tmp_path, check=False, OTEL_TRAIN_DIR=folder)
    assert "A crashed or hung" in cli("compare", bad, good, "--fail-above", "9999%")
    assert "B crashed or hung" in cli("compare", good, bad)
    assert "ZeroDivisionError" in json.loads(cli("compare", good, bad, "--json"))["after_stops"][0]
    for second in (bad, early):
        assert "B crashed or hung" in cli("compare", good, second, "--fail-above", "9999%", status=1)
    assert "crashed" not in cli("compare", good, good, "--fail-above", "0%")


def test_two_launches_with_one_run_id_are_not_pooled(tmp_path, clock):
    for code in ("train(20); sys.exit(1)", "train(6, 0.1)"):
        python(LOOP + code, tmp_path, check=False, OTEL_TRAIN_RUN_ID="same")
        clock.advance(60)
    (tmp_path / "collector.jsonl").write_text("".join(spans.lines(tmp_path / "otel-train-runs")))
    for source in ("otel-train-runs", "collector.jsonl"):
        result = report(tmp_path / source)
        assert [result[key] for key in ("launches", "steps", "measured_steps")] == [2, 26, 5]
        assert result["step_median_seconds"] >= 0.1
        assert "2 launches" in result["notes"][0]
    assert "launch 1 of 2" in report(tmp_path / "otel-train-runs")["findings"][0]["summary"]
    cli("compare", *[tmp_path / "otel-train-runs"] * 2, "--fail-above", "10%")


def count_in(notes, words):
    return sum(int(note.split()[0].replace(",", "")) for note in notes if words in note)


@pytest.mark.parametrize("limit", [0, 8192])
def test_a_disk_that_is_full_from_the_start(tmp_path, limit):
    code = f"{LOOP}resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))\n"
    python(f"{code}train(1); otel_train.flush(); train(99)", tmp_path, warnings=1, PYTHONDONTWRITEBYTECODE=1)
    lost = count_in(report(tmp_path / "otel-train-runs")["notes"], "could not be written")
    assert lost > 250
    recorded = spans.read(tmp_path)
    assert lost + len(recorded) + len(recorded.startup) == 300 + 2  # The start-up has a root, and a span of the rank.


def test_what_a_kill_leaves_unwritten_or_unsent_is_counted(tmp_path, endpoint):
    code = f"{LOOP}train(5); otel_train.flush(); train(10); sleep(2.5); train(20); os.kill(os.getpid(), 15)"
    python(code, tmp_path, check=False, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    notes, recorded = report(tmp_path / "otel-train-runs")["notes"], spans.read(tmp_path)
    assert count_in(notes, "did not reach") >= len(recorded) - len(endpoint.spans) >= 30
    (lost,) = re.findall(r"lost with the process, which ended with (\d+) spans", " ".join(notes))
    assert int(lost) >= 2 * (35 - len(recorded.steps()))
    assert count_in(notes, "could not be written") == 0
    assert "otel-train push" in notes[-1]
