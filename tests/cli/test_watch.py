"""`otel-train watch`, on a real job."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import transformers
from rich.console import Console

import otel_train
from otel_train.analysis.reading.load import load
from otel_train.analysis.reading.tail import Tail
from otel_train.record import state
from otel_train.views import live
from tests.support import tiny
from tests.support.processes import cli, environment, python, started, until

OTEL_TRAIN = Path(sys.executable).with_name("otel-train")
JOB = """
import os, time, otel_train
def fetch_verdict():
    time.sleep(0.1)
otel_train.instrument()
while not os.path.exists("stop"):
    with otel_train.step(), otel_train.span("reward", "judge\\x1b[31m"):
        fetch_verdict()
"""
STEPS = r"steps, up to [\d.]+ m?s +[▁-█]{2}"
IN_THE_REWARD = r"rank 0 +step \d+: reward judge\\x1b\[31m"


def without_styles(drawn):
    return re.sub(r"\x1b\[[\d;?]*\w", "", drawn.decode(errors="replace"))


@pytest.mark.real_clock
def test_it_waits_follows_and_ends_with_the_verdict_with_and_without_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    variables = environment(TERM="xterm", COLUMNS=120, PYTHONUTF8=1)
    drawn = b""
    python("import otel_train; otel_train.instrument(run_id='earlier'); otel_train.step().__enter__()", tmp_path)
    with (
        subprocess.Popen([OTEL_TRAIN, "watch"], cwd=tmp_path, env=variables, stdout=theirs) as terminal,
        started([OTEL_TRAIN, "watch"], tmp_path, "plain.txt") as plain,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(terminal.kill)
        os.close(theirs)
        until(lambda: "Waiting for a run" in plain.log.read_text())
        stack.enter_context(started([sys.executable, "-c", JOB], tmp_path))
        while not all(re.search(shown, without_styles(drawn)) for shown in ("fetch_verdict", IN_THE_REWARD, STEPS)):
            drawn += os.read(ours, 2**16)
        until(lambda: "slow_reward:" in plain.log.read_text())
        (tmp_path / "stop").touch()
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 2**16):
                drawn += piece
        assert (terminal.wait(), plain.wait()) == (0, 0)
    screen, log = without_styles(drawn), plain.log.read_text()
    assert re.search(r"^step \d+", log, re.MULTILINE)
    assert (log.count("slow_reward:"), "\x1b" in log) == (1, False)
    for shown in (screen, log):
        assert ("Where a step goes" in shown, "Run earlier" in shown) == (True, False)
        assert max(map(len, re.split("[\r\n]", shown))) <= 80


def test_the_tail_takes_each_step_once_across_rotations(traced):
    traced.start(record_mb=0.2, run_id="run")
    tail = Tail(traced.folder / "run")
    for _ in range(30):
        for _ in range(10):
            with otel_train.step():
                pass
        otel_train.flush()
        tail.update()
    numbers = [span.attributes["train.step"] for _, spans in tail.batches() for span in spans if span.phase == "rank"]
    assert numbers == list(range(1, 301))
    assert len(list(traced.folder.rglob("*.gz"))) > 2


def test_a_finished_run_gets_its_verdict_at_once_and_a_file_is_refused(traced):
    with otel_train.step():
        pass
    traced()
    assert "1 step" in cli("watch", next(traced.folder.iterdir()))
    assert "needs a run's folder" in cli("watch", next(traced.folder.rglob("*.jsonl")), status=2)


def test_with_no_terminal_it_gives_up_waiting_and_reports_on_the_last_run(traced, clock):
    with otel_train.step():
        pass
    traced()
    clock.sleep(1)
    (run,) = traced.folder.iterdir()
    for chosen in ([], ["--run", run.name]):  # A job may be about to start again under the same id.
        assert re.match(r"Waiting for .*No job has started.*1 step", cli("watch", traced.folder, *chosen), re.DOTALL)


def moment_of(folder):
    otel_train.flush()
    (tail := Tail(folder)).update()
    return live.Moment("run", [state.read(path) for path in folder.glob("*.state")], live.Recent.of(load(tail)))


def test_it_gives_the_steps_done_and_the_time_left_where_the_trainer_knows_them(traced, tmp_path, clock):
    class Watching(transformers.TrainerCallback):
        def on_step_begin(self, arguments, trainer_state, control, **_):
            if trainer_state.global_step == 6:
                lines.append(live.line(moment_of(traced.folder / "run")))
            clock.sleep(2)

    lines = []
    traced.start(run_id="run")
    tiny.sft(tmp_path, max_steps=10, trainer={"callbacks": [Watching()]}).train()
    assert lines[0].startswith("6 of 10 steps done, 2.00 s a step, about 8 s left")


@pytest.mark.parametrize(("options", "total"), [({"max_steps": 6}, 6), ({"max_steps": -1, "max_epochs": 2}, 16)])
def test_lightning_gives_its_total_too(traced, tmp_path, options, total):
    class Watching(lightning.Callback):
        def on_train_batch_end(self, *_):
            otel_train.flush()
            totals.update(state.read(path).label.total_steps for path in traced.folder.glob("*/*.state"))

    totals = set()
    tiny.fit_with_lightning(tmp_path, logger=False, callbacks=[Watching()], **options)
    assert totals == {total}


def test_a_job_that_is_starting_has_been_at_it_for_as_long_as_it_has_run(tmp_path, clock):
    job = "import time, torch; torch.optim.SGD([torch.ones(1)]); print('on'); time.sleep(600)"
    with started([sys.executable, "-uc", job], tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_RUN_ID="run") as process:
        until(lambda: "on" in process.log.read_text().split())
        clock.advance(7, [process.pid])
        out = Console(width=80)
        with out.capture() as captured:
            out.print(live.screen(moment_of(tmp_path / "otel-train-runs/run"), is_unicode=True))
    assert re.search(r"before its first step.*rank 0 +starting, for 7", captured.get(), re.DOTALL)
