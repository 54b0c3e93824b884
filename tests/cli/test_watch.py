"""`otel-train watch`, on a real job."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

import otel_train
from otel_train.analysis.reading.tail import Tail
from tests.support.processes import cli, environment, started, until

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
        assert "Where a step goes" in shown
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
    assert "1 step" in cli("watch", traced.folder)
    assert "needs a run's folder" in cli("watch", next(traced.folder.rglob("*.jsonl")), status=2)
