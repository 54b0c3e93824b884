"""Many runs in one folder: listing them, naming one, and deleting some."""

import json
import shutil
import sys
import tarfile

import pytest

import otel_train
from otel_train.analysis.listing import CACHE
from otel_train.cli import list as listing
from tests.recorded import archives
from tests.support import tiny
from tests.support.processes import cli, python, report, started, until

LOOP = """
import os, time, otel_train
from tests.jobs import sleep
otel_train.instrument()
for _ in range(3):
    with otel_train.step():
        sleep(0.1)
otel_train.flush()
"""
STAYS = LOOP + "open('ready', 'w').close(); time.sleep(600)"
DAY = 86_400


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "otel-train-runs"


@pytest.fixture
def record(clock, runs):
    def one_run(run_id, steps=3):
        otel_train.instrument(run_id=run_id)
        for _ in range(steps):
            with otel_train.step(), otel_train.span("forward"):
                clock.sleep(0.1)
        otel_train.uninstrument()
        return runs / run_id

    return one_run


def unpack_labelled(runs):
    for path in archives.LABELLED.iterdir():
        with tarfile.open(path) as archive:
            archive.extractall(runs, filter="data")


def listed(*arguments):
    return {entry["run_id"]: entry for entry in json.loads(cli("list", "--json", *arguments))}


def test_each_entry_agrees_with_the_runs_report(runs, tmp_path):
    for group in ("whole_jobs", "endings"):
        archives.unpack(group, tmp_path)
    unpack_labelled(runs)
    entries = listed()
    assert entries.keys() == {path.name for path in runs.iterdir() if path.is_dir()}
    for run_id in entries.keys() - {"killed", "resumed"}:  # Those two have one job's report.
        entry, whole = entries[run_id], report(run_id)
        assert (entry["steps"], entry["step_median_seconds"]) == (whole["steps"], whole["step_median_seconds"])
        assert entry["ending"] == whole["job"]["endings"][-1]["how"]
        assert entry["finding"] == next((found["kind"] for found in whole["findings"]), None)
        assert entry["bytes"] == sum(path.stat().st_size for path in (runs / run_id).iterdir())
    assert (entries["killed"]["ending"], entries["resumed"]["ending"]) == ("killed", "finished")
    line = next(line for line in cli("list").splitlines() if line.startswith("finished"))
    assert line.split()[3:6] == ["sft-lora-r8", "LlamaForCausalLM", "12"]


def test_many_new_runs_are_listed_from_their_labels_and_each_is_read_once_at_most(runs, monkeypatch):
    unpack_labelled(runs)
    monkeypatch.setattr(listing, "MOST_READ", 1)
    quick = listed()["finished"]
    assert "The spans of 2 runs were not read" in cli("list")
    read = listed("--read")
    assert (quick["is_read"], read["finished"]["is_read"]) == (False, True)
    assert all(quick[key] == read["finished"][key] for key in ("name", "model", "steps", "ending"))
    assert quick["step_median_seconds"] == pytest.approx(read["finished"]["step_median_seconds"])
    monkeypatch.setattr("otel_train.analysis.listing.load", None)
    assert listed("--read") == read


def test_a_run_that_is_launched_again_is_read_again_and_a_damaged_one_hides_no_other(runs, record):
    record("again")
    assert listed()["again"]["steps"] == 3
    record("again", steps=2)
    (record("newer") / "run.json").write_text('{"format": 99}')
    (runs / "of another tool").mkdir()
    (runs / "of another tool/run.json").write_text('{"loss": 1}')
    entries = listed()
    assert (list(entries), entries["again"]["steps"]) == (["again", "newer"], 5)
    assert "format 99" in entries["newer"]["error"]
    assert "No run is recorded" in cli("list", runs / "of another tool")


def test_every_command_takes_a_name_or_the_start_of_an_id(runs, tmp_path, endpoint):
    for run_id, name in (("20261230-a1", "grpo-lora-r8"), ("20261231-b2", "twice"), ("20261231-c3", "twice")):
        otel_train.instrument(run_id=run_id)
        tiny.sft(tmp_path, run_name=name, max_steps=5).train()
        otel_train.uninstrument()
    (tmp_path / "grpo-lora-r8").mkdir()  # A trainer's output folder often has that name.
    for name in ("grpo-lora-r8", "20261230"):
        assert (
            report(name)["run_id"] == report("--run", name)["run_id"] == otel_train.read(name).run_id == "20261230-a1"
        )
        assert list(listed(name)) == ["20261230-a1"]
        for command in (["watch", name], ["compare", name, "20261231-b"], ["clean", name]):
            assert "20261230-a1" in cli(*command)
        assert "Wrote" in cli("export", "steps.csv", name)
        assert "Sent" in cli("push", name)
        assert "is not running" in cli("profile", name, status=2)
    for name in ("twice", "20261231"):
        for command in (["report", name], ["clean", name, "--yes"], ["export", "steps.csv", name], ["watch", name]):
            assert "20261231-b2 (twice), 20261231-c3 (twice)" in cli(*command, status=2)
    assert "`otel-train list` shows them" in cli("report", "absent", status=2)


def test_a_run_is_never_taken_for_a_file_or_left_out_in_silence(runs, record, tmp_path):
    record("base"), record("other")
    assert "otel-train report base --html" in cli("report", "--html", "base", status=2)
    assert "separate runs" in cli("export", "both.csv", "base", "other", status=2)
    assert list(tmp_path.iterdir()) == [runs]


def test_a_resumed_job_is_exported_with_all_its_launches(runs, tmp_path):
    archives.unpack("whole_jobs", tmp_path)
    cli("export", "steps.csv", "resumed")
    steps = [int(line.split(",")[0]) for line in (tmp_path / "steps.csv").read_text().splitlines()[1:]]
    assert (steps[0], steps[-7:]) == (1, list(range(6, 13)))
    cli("export", "trace.json", "resumed")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "backward" for event in events) >= len(steps)


def test_clean_deletes_only_with_yes_and_only_what_was_chosen(runs, record, clock):
    for run_id in ("old", "middle", "new"):
        record(run_id)
        clock.wall_offset += 20 * DAY * 10**9
    before = set(runs.rglob("*"))
    assert "With --yes, that would be 3 runs" in cli("clean")
    assert "no age" in cli("clean", "--older-than", "30", "--yes", status=2)
    assert "nothing to delete" in cli("clean", "--older-than", "10w", "--yes")
    assert set(runs.rglob("*")) == before
    cli("clean", "--older-than", "30d", "--keep", "2", "--yes")
    assert list(listed()) == ["middle", "new"]
    cli("clean", "--older-than", "30 days", "--yes")
    assert list(listed()) == ["new"]
    cli("clean", "--yes")
    assert list(runs.iterdir()) == []


def test_clean_leaves_every_file_that_is_not_ours(runs, record, tmp_path):
    folder = record("run")
    (folder / "profiles").mkdir()
    (runs / "theirs").mkdir()
    theirs = [folder / name for name in ("report.html", "metrics.jsonl", "rank-0.log", "profiles/mine.json")]
    theirs += [runs / "notes.txt", runs / "theirs/run.json"]
    for path in theirs:
        path.write_text('{"kept": true}')
    elsewhere = shutil.copytree(folder, tmp_path / "elsewhere")
    (runs / "link").symlink_to(elsewhere)
    before = set(elsewhere.rglob("*"))
    assert "not ours" in cli("clean", "--yes")
    left = {path for path in runs.rglob("*") if path.is_file() and "link" not in path.parts}
    assert left - {runs / CACHE} == set(theirs)
    assert set(elsewhere.rglob("*")) == before


def test_a_live_run_and_a_copy_of_it_are_neither_cleaned_nor_called_killed(runs, tmp_path, clock):
    python(LOOP + "os.kill(os.getpid(), 9)", tmp_path, check=False, OTEL_TRAIN_RUN_ID="dead")
    with started([sys.executable, "-c", STAYS], tmp_path, OTEL_TRAIN_RUN_ID="live"):
        until((tmp_path / "ready").exists)
        copy = shutil.copytree(runs / "live", runs / "copy")
        assert (report(copy)["live"], report(copy)["findings"]) == (True, [])
        assert [listed()[name]["ending"] for name in ("dead", "live", "copy")] == ["killed", "running", "running"]

        clock.wall_offset += 3600 * 10**9
        stale = report(copy)
        assert (stale["live"], stale["findings"], stale["job"]["endings"][0]["how"]) == (False, [], "unknown")
        assert any("not known what became of" in note for note in stale["notes"])
        output = cli("clean", "--yes")
        assert ("Keeping live: it is running" in output, "Keeping copy: it may still" in output) == (True, True)
        assert listed().keys() == {"live", "copy"}


def test_a_report_that_goes_to_a_file_has_no_padding(runs):
    unpack_labelled(runs)
    for output in (cli("report", "out-of-memory"), cli("compare", "finished", "finished"), cli("list")):
        assert [line for line in output.splitlines() if line != line.rstrip()] == []


def test_one_runs_id_is_not_taken_for_the_start_of_anothers(runs, record):
    for run_id in ("exp10", "base-fixed", "20261231-043902-b809e9"):
        record(run_id)
    assert "There is no exp1" in cli("report", "exp1", status=2)
    assert report("base")["run_id"] == "base-fixed"
    assert "give that whole id" in cli("clean", "base", "--yes", status=2)
    cli("clean", "20261231-04", "--yes")
    assert list(listed()) == ["exp10", "base-fixed"]


def test_a_job_that_is_kept_keeps_its_earlier_launches(runs, tmp_path):
    archives.unpack("whole_jobs", tmp_path)
    before = report("resumed")["job"]
    assert "Keeping killed: it is an earlier launch of resumed" in cli("clean", "--keep", "5", "--yes")
    assert report("resumed")["job"] == before
    assert "without the job's killed" in cli("export", "steps.csv", "resumed", "--from", "1")
