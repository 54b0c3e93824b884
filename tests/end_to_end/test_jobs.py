"""A job's wall clock adds up, over its launches and beyond the record's cap."""

import sys

import pytest

from tests.support import spans
from tests.support.processes import of_kind, report, run

pytestmark = pytest.mark.slow

WHOLE_JOBS = [sys.executable, "-m", "tests.jobs.whole_jobs"]


def test_a_trainer_that_is_killed_and_resumes_is_one_job(tmp_path, clock):
    command = [sys.executable, "-m", "tests.jobs.resumed"]
    assert run(command, tmp_path, check=False, OTEL_TRAIN=1).returncode == -9
    clock.advance(60)
    run([*command, "resume"], tmp_path, OTEL_TRAIN=1)
    job = (result := report(tmp_path / "otel-train-runs"))["job"]
    assert (job["launches"], job["steps_redone"], len(job["runs"])) == (2, 4, 2)
    assert sum(job["seconds"].values()) == pytest.approx(job["wall_seconds"])
    assert [finding["target"] for finding in of_kind(result, "startup")] == ["skip"]
    assert not any(b"private-folder" in path.read_bytes() for path in tmp_path.glob("otel-train-runs/*/*"))


def test_memory_is_read_and_written_before_a_leak_kills_the_job(tmp_path):
    run([*WHOLE_JOBS, "leak"], tmp_path, check=False)
    result = report(tmp_path / "otel-train-runs")
    assert "a leak is the cause" in of_kind(result, "crash")[0]["summary"]
    assert "28.6 MiB a step" in of_kind(result, "leak")[0]["summary"]


def test_the_history_outlives_the_cap(tmp_path):
    run([*WHOLE_JOBS, "outgrow_the_cap"], tmp_path)
    result = report(tmp_path / "otel-train-runs")
    assert result["steps"] == 12_000 > result["measured_steps"] + 300
    assert [(f["step"], f["phase"], f["target"]) for f in result["findings"]] == [(300, "reward", "judge")]
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*/*.history")) < 12_000 * 30


@pytest.mark.real_clock
def test_a_function_that_runs_before_the_first_step_is_sampled(tmp_path):
    run([*WHOLE_JOBS, "slow_in", "vocabulary"], tmp_path)
    assert "build_vocabulary" in spans.read(tmp_path).steps()[0]["train.stacks.startup"]
