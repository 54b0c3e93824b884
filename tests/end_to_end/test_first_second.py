"""The time before the first step and after the last, in real processes. The manual clock lets it pass."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from otel_train.analysis.diagnosis.finding import STOPS
from otel_train.record import state
from tests.support import hangs, spans, tiny
from tests.support.launchers import launcher
from tests.support.processes import cli, environment, free_port, kinds, of_kind, python, report, run, started, until

pytestmark = pytest.mark.slow

JOB = ["-m", "tests.jobs.starting"]
TRACED = {"OTEL_TRAIN": 1, "OTEL_TRAIN_HANG_SECONDS": 6, "HF_HUB_OFFLINE": 1}
RUNS = "otel-train-runs"
# It sleeps in real time, and reads the states as at a moment long after the manual clock's, whatever the host's uptime.
WATCH = """
from otel_train.cli.main import main
from otel_train.clock import clock
clock.nanoseconds = lambda: 10**13
main(["watch"])
"""


@contextlib.contextmanager
def job(folder, name, ranks=1):
    with started([*(launcher(ranks) if ranks > 1 else [sys.executable]), *JOB, name], folder, **TRACED) as process:
        yield process
    until(lambda: not any(state.read(path).alive for path in folder.glob(f"{RUNS}/*/*.state")))


def arrived(folder, *ranks):
    return [int(until((folder / f"at-{rank}").read_text)) for rank in ranks]


def until_open(folder, rank, name):
    until(lambda: rank in (now := hangs.states(folder)) and name in now[rank].open)


def until_hung(folder, clock, pids, process):
    """Let time pass until the job logs a hang and then some more, and return all that it has logged of one."""
    while "possible hang" not in process.log.read_text():
        hangs.stand_still(clock, 1, pids)
    hangs.stand_still(clock, 8, pids)
    return [line for line in process.log.read_text().splitlines() if "possible hang" in line]


def live_and_killed(folder, clock, name, ranks, arriving):
    """Return the one line that a stuck job logs, and its one finding while it is stuck and once it has been killed."""
    with job(folder, name, ranks) as process:
        (logged,) = until_hung(folder, clock, arrived(folder, *arriving), process)
        (live,) = report(folder / RUNS)["findings"]
    (killed,) = report(folder / RUNS)["findings"]
    assert (live["kind"], killed["kind"], live["rank"]) == ("hang", "hang", killed["rank"])
    assert len(list((folder / RUNS).iterdir())) == 1
    return logged, live, killed


def test_a_rank_that_never_reaches_the_rendezvous_is_named_with_its_line(tmp_path, clock):
    logged, *found = live_and_killed(tmp_path, clock, "late", 2, (0, 1))
    assert all(words in logged for words in ("Rank 1", "before the first step", "wait_for_marker", "rank 0 waits"))
    for finding in found:
        assert (finding["rank"], finding["step"], finding["code"]["function"]) == (1, None, "wait_for_marker")
        assert "Rank 0: before the first step, waiting in `init_process_group`" in finding["summary"]


def test_a_rank_that_never_appeared_is_named_from_the_world_size(tmp_path, clock):
    logged, *found = live_and_killed(tmp_path, clock, "absent", 2, (0,))
    for said in (logged, *(finding["summary"] for finding in found)):
        assert "`init_process_group`, before the first step, and rank 1 never appeared" in said
    assert found[0]["rank"] == 1


def test_ranks_that_meet_after_all_leave_one_healthy_run_and_watch_follows_it(tmp_path, clock):
    with job(tmp_path, "late", 2) as process:
        until_hung(tmp_path, clock, arrived(tmp_path, 0, 1), process)
        (first,) = (tmp_path / RUNS).iterdir()
        with started([sys.executable, "-c", WATCH], tmp_path, "watch", TEST_CLOCK="") as watch:
            until(lambda: "hang: Rank 1 has been stuck" in watch.log.read_text())
            (tmp_path / "go").touch()
            assert (process.wait(), watch.wait()) == (0, 0)
    (final,) = (tmp_path / RUNS).iterdir()
    result = report(final)
    assert (final != first, result["steps"], result["ranks"], kinds(result)) == (True, 3, 2, ["startup"])
    assert (result["findings"][0]["rank"], result["findings"][0]["code"]["function"]) == (1, "wait_for_marker")
    assert f"Run {final.name}: 3 steps" in watch.log.read_text()
    assert "warning" not in process.log.read_text()


def test_a_rank_that_raises_before_the_rendezvous_is_blamed_and_not_the_one_that_waits(tmp_path, clock):
    with job(tmp_path, "raises", 2) as process:
        pids = arrived(tmp_path, 0)
        while 0 not in hangs.states(tmp_path):
            hangs.stand_still(clock, 1, pids)
        (tmp_path / "go").touch()
        assert process.wait() != 0
    (crash,) = report(tmp_path / RUNS)["findings"]
    assert (crash["kind"], crash["rank"], crash["code"]["function"]) == ("crash", 1, "raises")
    assert "raised FileNotFoundError before the first step" in crash["summary"]


def test_a_lone_process_that_is_stuck_on_a_lock_file_is_recorded_only_from_the_threshold_on(tmp_path, clock):
    with job(tmp_path, "stale_lock") as process:
        pids = arrived(tmp_path, 0)
        hangs.stand_still(clock, 5, pids)
        assert not (tmp_path / RUNS).exists()
        assert len(until_hung(tmp_path, clock, pids, process)) == 1
    (hang,) = report(tmp_path / RUNS)["findings"]
    assert (hang["kind"], hang["code"]["function"]) == ("hang", "stale_lock")
    assert "waiting for a lock file" in hang["summary"]
    assert "delete the file" in hang["advice"]


def test_one_rank_preparing_data_for_the_others_is_no_hang_and_is_the_largest_stage(tmp_path, clock):
    with job(tmp_path, "maps", 2) as process:
        pids = arrived(tmp_path, 0, 1)
        until_open(tmp_path, 1, "wait barrier")
        for row in range(20):
            hangs.stand_still(clock, 1, pids)
            (tmp_path / f"row-{row}").touch()
            until((tmp_path / f"done-{row}").exists)
        (live,) = report(tmp_path / RUNS)["findings"]
        (tmp_path / "go").touch()
        assert process.wait() == 0
    (said,) = (line for line in process.log.read_text().splitlines() if "hung" in line or "hang" in line)
    for words in (said, live["summary"]):
        assert "Rank 0 is preparing data before the first step, in `tokenize`" in words
        assert "rank 1 waits for it in `barrier`" in words

    result = report(tmp_path / RUNS)
    (finding,) = result["findings"]
    assert (finding["kind"], finding["rank"], finding["target"]) == ("startup", 0, "prepare_data")
    assert "batched=True or num_proc" in finding["advice"]
    largest = result["startup"][0]
    assert (largest["stage"], largest["rank"], largest["code"]["function"]) == ("prepare_data", 0, "tokenize")
    assert largest["seconds"] == pytest.approx(20, abs=0.5)
    assert sum(row["seconds"] for row in result["startup"]) == pytest.approx(result["job"]["seconds"]["startup"], 0.01)
    assert "prepare data, in tokenize" in cli("report", tmp_path / RUNS)

    recorded = spans.read(tmp_path / RUNS)
    root = recorded.startup.one("startup")
    assert (sorted(root.outline), recorded.named("hang")) == (["startup rank 0", "startup rank 1"], [])
    assert root.one("startup rank 1").one("startup first_collective").seconds == pytest.approx(20, abs=0.5)
    assert root.one("startup prepare_data")["train.startup.call"] == "datasets.map"
    assert len(root.find("startup rendezvous")) == 2


def test_a_resumed_jobs_start_up_and_its_largest_stage_are_both_of_all_launches(tmp_path, clock):
    (tmp_path / "train.py").write_text(
        "import datasets, torch\nfrom tests.jobs import sleep\n"
        "def tokenize(row):\n    sleep(20)\n"
        "datasets.Dataset.from_dict({'a': [1]}).map(tokenize)\n"
        "model = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "for _ in range(3):\n    model(torch.ones(2)).sum().backward()\n    sleep(0.1)\n    optimizer.step()\n"
    )
    for _ in range(2):
        run([sys.executable, "train.py"], tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_RUN_ID="twice")
        clock.advance(60)
    (found,) = of_kind(report(tmp_path / "otel-train-runs"), "startup")
    assert re.match(r"40.0 s .* over 2 starts, with 40.0 s spent preparing data", found["summary"])


@pytest.mark.parametrize("how", ["cut short", "out of memory", "killed", "keyboard"])
def test_a_job_that_ends_as_it_loads_its_model(tmp_path, clock, how):
    tiny.saved(tmp_path / "policy")
    if how == "cut short":
        os.truncate(tmp_path / "policy/model.safetensors", 1000)
    with started(
        [sys.executable, *JOB, "loads", how], tmp_path, **TRACED | {"OTEL_TRAIN_HANG_SECONDS": 300}
    ) as process:
        if how in ("killed", "keyboard"):
            hangs.stand_still(clock, 1 if how == "killed" else 15, arrived(tmp_path, 0))
            process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGINT)
        process.wait()
    (finding,) = report(tmp_path / RUNS)["findings"]
    kind, function, words = {
        "cut short": ("crash", "load_policy", "SafetensorError before the first step, while loading the model"),
        "out of memory": ("crash", "loads", "a smaller batch is no help"),
        "killed": ("crash", "wait_for_marker", "was killed before the first step"),
        "keyboard": ("interrupted", "wait_for_marker", "interrupted from the keyboard"),
    }[how]
    assert (finding["kind"], finding["code"]["function"]) == (kind, function)
    assert words in f"{finding['summary']} {finding['advice']}"
    if how == "cut short":
        (tmp_path / "traces.jsonl").write_text("".join(spans.lines(tmp_path / RUNS)))
        assert of_kind(report(tmp_path / "traces.jsonl"), "crash")[0]["code"] == finding["code"]


@pytest.mark.parametrize(
    ("name", "ranks", "arriving", "rank", "words"),
    [
        ("last_save", 2, (0, 1), 0, "after its last step (2), while saving"),
        ("leaves", 2, (1,), 1, "after its last step (3), in `destroy_process_group`"),
        ("thread_at_exit", 1, (0,), 0, "after its last step (3), at exit, in `wait_for_marker`"),
        ("child_at_exit", 1, (0,), 0, "after its last step (3), at exit"),
    ],
)
def test_a_hang_after_the_last_step(tmp_path, clock, name, ranks, arriving, rank, words):
    with job(tmp_path, name, ranks) as process:
        pids = arrived(tmp_path, *arriving)
        if name == "leaves":
            until(lambda: hangs.states(tmp_path)[0].alive is False)
        (logged,) = until_hung(tmp_path, clock, pids, process)
        (live,) = of_kind(report(tmp_path / RUNS), "hang")
    (killed,) = (one for one in report(tmp_path / RUNS)["findings"] if one["kind"] in STOPS)
    assert (live["rank"], killed["kind"], killed["rank"]) == (rank, "hang", rank)
    for said in (logged, live["summary"], killed["summary"]):
        assert words in said


def test_an_exit_that_ends_by_itself_is_no_hang_afterwards(tmp_path, clock):
    with job(tmp_path, "slow_exit") as process:
        until_hung(tmp_path, clock, arrived(tmp_path, 0), process)
        (tmp_path / "go").touch()
        assert process.wait() == 0
    result = report(tmp_path / RUNS)
    assert (result["findings"], result["job"]["endings"][0]["how"]) == ([], "finished")


def test_ranks_stay_in_one_run_through_another_group_and_one_ranks_own_settings(tmp_path):
    run([*launcher(2), *JOB, "regroups"], tmp_path, **TRACED)
    (folder,) = (tmp_path / RUNS).iterdir()
    assert (report(folder)["ranks"], report(folder)["steps"]) == (2, 3)


def test_loading_data_shows_a_rank_and_leaves_the_fingerprints_as_they_were(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"n": 1}\n')
    code = """
from datasets import load_dataset, load_from_disk
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from datasets.fingerprint import Hasher
print(*map(Hasher.hash, (load_dataset, load_from_disk, load_file, hf_hub_download, torch.load)))
print(load_dataset("json", data_files="rows.jsonl", cache_dir="cache")["train"].map(lambda row: row)._fingerprint)
"""
    assert python(code, tmp_path, **TRACED).stdout == python(code, tmp_path, HF_HUB_OFFLINE=1).stdout
    assert "prepare_data" in [row["stage"] for row in report(tmp_path / RUNS)["startup"]]


def test_a_download_and_a_checkpoint_are_stages_and_an_error_that_is_caught_is_no_crash(tmp_path):
    code = """
import contextlib, torch
from huggingface_hub import hf_hub_download
from tests.jobs.starting import train
class SlowToRead:
    def __reduce__(self):
        return eval, ("__import__('otel_train.clock').clock.clock.sleep(1)",)
with contextlib.suppress(OSError):
    hf_hub_download("nobody/nothing", "config.json", local_files_only=True)
torch.save(SlowToRead(), "checkpoint.pt")
torch.load("checkpoint.pt", weights_only=False)
train()
"""
    run([sys.executable, "-c", code, "nothing"], tmp_path, **TRACED)
    recorded = spans.read(tmp_path / RUNS).startup
    assert (recorded.one("startup download").failed, recorded.one("startup").failed) == (True, False)
    assert recorded.one("startup load_checkpoint").seconds == pytest.approx(1, abs=0.01)
    assert report(tmp_path / RUNS)["findings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("has_weights", [True, False])
def test_a_model_that_lacks_an_optional_file_has_not_failed_to_load_but_one_without_weights_has(tmp_path, has_weights):
    repository, commit = tmp_path / "cache/models--someone--tiny", "0" * 40
    tiny.saved(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    if not has_weights:
        (repository / "snapshots" / commit / "model.safetensors").unlink()
    code = """
from transformers import AutoModelForCausalLM
from tests.jobs.starting import train
AutoModelForCausalLM.from_pretrained("someone/tiny")
train()
"""
    run([sys.executable, "-c", code, "nothing"], tmp_path, check=has_weights, HF_HUB_CACHE=tmp_path / "cache", **TRACED)
    failed = {span.name for span in spans.read(tmp_path / RUNS).startup if span.failed}
    assert failed == (set() if has_weights else {"startup", "startup rank 0", "startup load_model"})


def test_a_prompts_idle_minutes_are_neither_start_up_nor_a_hang(tmp_path, clock):
    command, variables = [sys.executable, "-i", "-", "nothing"], environment(**TRACED)
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdin=PIPE, stderr=PIPE, text=True) as prompt:
        print("from tests.jobs.starting import *", file=prompt.stdin)
        print(
            "optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters()); arrive()", file=prompt.stdin, flush=True
        )
        pids = arrived(tmp_path, 0)
        for _ in range(20):
            clock.advance(30, pids)
        _, log = prompt.communicate("train()\n")
    found = report(tmp_path / RUNS)
    assert ("hang" in log, found["steps"], found["findings"]) == (False, 3, [])
    assert found["job"]["seconds"]["startup"] < 1


def test_a_launcher_and_its_data_workers_leave_nothing_beside_the_ranks_run(tmp_path):
    run([sys.executable, *JOB, "spawns", free_port()], tmp_path, **TRACED)
    (folder,) = (tmp_path / RUNS).iterdir()
    assert sorted(state.read(path).rank for path in folder.glob("*.state")) == [0, 1]
    assert (report(folder)["steps"], report(folder)["findings"]) == (3, [])


@pytest.mark.real_clock
def test_a_sweeps_driver_adds_nothing_to_the_start_up_and_does_not_hide_the_run(tmp_path):
    driver = """
import os, subprocess, sys, time, torch
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
launched = time.time_ns()
elastic = {"TORCHELASTIC_RUN_ID": "sweep", "TORCHELASTIC_RESTART_COUNT": "0"}
subprocess.run([sys.executable, "-m", "tests.jobs.starting", "train"], env=os.environ | elastic, check=True)
print(launched)
"""
    launched = int(python(driver, tmp_path, OTEL_TRAIN=1).stdout)
    result = report(tmp_path / RUNS)
    began = spans.read(tmp_path / RUNS / result["run_id"]).startup.one("startup").start
    assert (result["steps"], began > launched - 0.1e9) == (3, True)
    assert "imports" in [row["stage"] for row in result["startup"]]


def test_a_front_ends_own_function_is_named_and_never_its_entry_script(tmp_path, clock):
    (package := tmp_path / "site-packages/front_end").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import torch\nfrom otel_train.clock import clock\nfrom tests.jobs.starting import train\nimport time, os\n"
        "def read_templates():\n"
        "    open('at-0', 'w').write(str(os.getpid()))\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "def run_experiment():\n    read_templates()\n    train()\n"
    )
    (tmp_path / "entry.py").write_text(
        "import sys\nsys.path.append('site-packages')\nimport front_end\n"
        "def launch():\n    front_end.run_experiment()\nlaunch()\n"
    )
    with started([sys.executable, "entry.py", "nothing"], tmp_path, OTEL_TRAIN=1) as process:
        hangs.stand_still(clock, 10, arrived(tmp_path, 0))
        (tmp_path / "go").touch()
        assert process.wait() == 0
    result = report(tmp_path / RUNS)
    assert result["findings"][0]["code"]["function"] == "read_templates"
    assert "entry.py" not in json.dumps([result["findings"], result["startup"]])
