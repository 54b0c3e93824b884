"""The local record, when its files, its disk or the application's provider misbehave."""

import random
import shutil
import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import otel_train
from otel_train import flush, span, step
from otel_train.export.local import LocalRecord
from otel_train.tracing import current
from tests.support import spans
from tests.support.processes import of_kind, report, until


def train(steps):
    for _ in range(steps):
        with step(), span("forward"):
            pass


def empty(path):
    path.write_bytes(b"")


def put_a_copy_in_its_place(path):
    shutil.copy(path, f"{path}.copy")
    shutil.move(f"{path}.copy", path)


@pytest.mark.parametrize(("meddle", "steps", "lost"), [(empty, 3, "6 spans"), (put_a_copy_in_its_place, 5, None)])
def test_files_that_are_emptied_or_replaced_cost_one_warning(traced, warnings, meddle, steps, lost):
    train(2)
    flush()
    for path in list(traced.folder.glob("*/*")):
        meddle(path)
    train(3)
    assert flush() == (lost is None)
    assert report(traced.folder)["live"]
    traced()
    result = report(traced.folder)
    assert (result["steps"], result["findings"]) == (steps, [])
    assert [note for note in result["notes"] if "could not be written" in note] == [
        f"{lost} could not be written to this record."
    ] * bool(lost)
    (warning,) = warnings()
    assert "emptied or replaced" in warning


def test_a_flush_that_timed_out_does_not_stop_later_writing(traced):
    for _ in range(4):
        train(1)
        flush(timeout=0)
    assert len(traced().steps()) == 4


def test_flush_is_false_for_what_could_not_be_written_since_the_last(tmp_path, warnings):
    (tmp_path / "file").touch()
    otel_train.instrument(dir=tmp_path / "file/runs")
    train(1)
    assert not flush()
    (tmp_path / "file").unlink()
    train(1)
    assert flush(float("inf"))
    result = report(tmp_path / "file/runs")
    assert (result["live"], result["notes"][-1]) == (True, "3 spans could not be written to this record.")
    assert len(warnings()) == 1


def test_a_slow_provider_holds_up_neither_the_record_nor_the_watchdog(traced, warnings, capsys, clock):
    released = threading.Event()

    class Stuck(SpanProcessor):
        def on_end(self, span):
            released.wait()

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Stuck())
    clock.expect_stall("provider")
    traced.start(tracer_provider=provider)
    train(4)
    with step():
        clock.sleep(301)
        assert "possible hang" in capsys.readouterr().err
    clock.skip_waits()
    assert len(traced().steps()) == 5
    released.set()
    assert "spans did not reach" in report(traced.folder)["notes"][-1]
    assert "tracer provider" in warnings()[0]


def test_a_stalled_disk_does_not_hide_a_hang(traced, endpoint, monkeypatch, capsys, clock):
    released = threading.Event()
    for method in ("_append", "_replace"):
        real = getattr(LocalRecord, method)
        monkeypatch.setattr(LocalRecord, method, lambda *given, real=real: released.wait() and real(*given))
    clock.expect_stall("export", "disk")
    clock.skip_waits()
    train(1)
    with step(), span("checkpoint"):
        for seconds in (301, 5, 5):  # The threshold, the disk's time limit, and the time for which spans gather.
            clock.sleep(seconds)
        assert "possible hang: Rank 0 has been stuck" in capsys.readouterr().err
        assert endpoint.spans.named("hang checkpoint")
    released.set()
    clock.expect_stall()
    assert len(traced().named("hang checkpoint")) == 1


@pytest.fixture
def under_slurm(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("count", [1, 1500])
def test_ranks_with_no_process_group_write_as_they_go(traced, under_slurm, clock, count):
    for _ in range(count):
        with span("generate"):
            pass
    until(lambda: clock.sleep(1) or len(spans.read(traced.folder)) == count)
    train(1)
    assert len(traced().named("generate")) == count
    assert len(list(traced.folder.iterdir())) == 1


def test_a_helper_process_takes_its_part_of_the_cap_from_its_rank(traced):
    traced.start(record_mb=0.25)
    train(1)
    helpers_mb = current.recorder.session.background.share_record()
    for _ in range(200):
        train(20)
        flush()
    own = sum(path.stat().st_size for path in traced.folder.rglob("*.jsonl*"))
    assert helpers_mb == 0.125
    assert own + helpers_mb * 2**20 <= 2**18


def test_the_history_stays_within_its_cap_and_still_counts_every_step(traced, monkeypatch, clock):
    monkeypatch.setattr("otel_train.export.local._LEAST_HISTORY", 20_000)
    monkeypatch.setattr("otel_train.record.thinning._ROWS_ON_DISK", 200)
    traced.start(record_mb=0.1, budget="off")
    chance = random.Random(0)
    lengths = [chance.uniform(0.009, 0.011) + 5 * (number == 77) for number in range(1, 4001)]
    for seconds in lengths:
        with step(), span("forward"):
            clock.sleep(seconds)
    traced()
    (path,) = traced.folder.glob("*/*.history")
    result = report(traced.folder)
    assert (path.stat().st_size < 30_000, result["steps"]) == (True, 4000)
    assert result["job"]["seconds"]["useful"] == pytest.approx(sum(lengths), rel=0.005)
    assert [found["step"] for found in of_kind(result, "slow_step")] == [77]
    assert any("was at its cap" in note for note in result["notes"])
