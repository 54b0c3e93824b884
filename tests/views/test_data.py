"""A run's data for other tools: `read()`, `latest()` and `export`."""

import asyncio
import csv
import json
from collections import defaultdict

import pandas
import pytest

import otel_train
from tests.support import records
from tests.support.processes import cli, python

FORMULA = '=HYPERLINK("x")'
STACKS = "reward judge;own;time.sleep;judge (/a.py:3);fetch (:9) 30\nreward judge;own;;judge (/a.py:4) 10"


@pytest.fixture
def source(tmp_path):
    phases = records.plus(
        lambda step, rank: {"seconds": 0.01, "data": rank * 0.2} | ({FORMULA: 0.1} if step == 3 else {})
    )
    given = {"rank": {"train.stacks": STACKS, "train.tokens.real": 100}}
    return records.write(tmp_path / "run.jsonl", phases, steps=6, noise=0, run_id="<b>", attributes=lambda *_: given)


def test_read_gives_rows_that_pandas_takes_and_the_reports_figures(source):
    run = otel_train.read(source)
    steps = pandas.DataFrame(run.steps).set_index("step")
    assert steps.index.tolist() == [1, 2, 3, 4, 5, 6]
    assert steps.loc[2, ["seconds", "data", "wait", "seconds (phase)", "tokens", FORMULA]].tolist() == pytest.approx(
        [0.58, 0.11, 0.1, 0.01, 200, 0]
    )
    assert steps["warm_up"].tolist() == [True] + [False] * 5
    assert (run.findings[0].kind, run.findings[0].rank, run.ranks) == ("straggler", 1, 2)
    assert "Rank 1 holds up" in repr(run)
    assert "Run &lt;b&gt;" in run._repr_html_()
    with pytest.raises(ValueError, match="There is no nowhere"):
        otel_train.read("nowhere")


def test_read_takes_the_newest_run_and_imports_no_torch(traced, tmp_path):
    with otel_train.step(7):
        pass
    traced()
    code = "import otel_train, sys; print(otel_train.read().steps[0]['step'], 'torch' in sys.modules)"
    assert python(code, tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_DIR=traced.folder).stdout == "7 False\n"


def test_rows_reach_back_through_the_history(traced, clock):
    traced.start(record_mb=0.1)
    for number in range(1500):
        with otel_train.step(), otel_train.span("forward"):
            clock.sleep(0.001)
        if number % 20 == 0:
            otel_train.flush()
    assert len(traced().steps()) < 1500
    rows = otel_train.read(traced.folder).steps
    assert [row["step"] for row in rows] == list(range(1, 1501))
    assert rows[0]["forward"] + rows[0]["unexplained"] == pytest.approx(rows[0]["seconds"], abs=1e-5)


def test_latest_is_the_step_that_has_just_ended(traced, clock):
    assert otel_train.latest() is None
    for number in (1, 2, 3):
        with otel_train.step(), otel_train.span("forward", attributes={"train.tokens.real": 10 * number}):
            clock.sleep(0.01)
        latest = otel_train.latest()
        assert (latest["step"], latest["tokens"]) == (number, 10 * number)
    assert latest["forward"] == pytest.approx(traced().steps()[2].one("forward").seconds)
    assert otel_train.latest() is None


def test_the_csv_has_a_row_for_each_step_and_no_formula(source, tmp_path):
    cli("export", tmp_path / "steps.CSV", source, "--from", 2)
    with (tmp_path / "steps.CSV").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["2", "3", "4", "5", "6"]
    assert float(rows[1][f"'{FORMULA}"]) == pytest.approx(0.1)
    assert pandas.read_csv(tmp_path / "steps.CSV")["mfu"].isna().all()


def test_folded_stacks_add_up_to_the_measured_steps(source, tmp_path):
    cli("export", tmp_path / "stacks.folded", source)
    lines = dict(line.rsplit(" ", 1) for line in (tmp_path / "stacks.folded").read_text().splitlines())
    assert lines["reward judge;judge (a.py:3);fetch (a.py:9);time.sleep"] == "300"
    assert sum(map(int, lines.values())) == pytest.approx(2 * (5 * 580 + 100), abs=5)


def test_perfetto_gets_every_rank_and_spans_that_nest_on_each_track(source, traced, tmp_path):
    cli("export", tmp_path / "ranks.json", source)
    events = json.loads((tmp_path / "ranks.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["rank 0", "rank 1"]
    assert [event["dur"] for event in events if event["name"] == "step 2"] == pytest.approx([580_000] * 2, abs=2)

    async def reward(name):
        with otel_train.span("reward", name):
            await asyncio.sleep(0)

    async def rewards():
        await asyncio.gather(reward("a"), reward("b"))

    with otel_train.step():
        asyncio.run(rewards())
    traced()
    cli("export", tmp_path / "overlap.json", traced.folder)
    tracks = defaultdict(list)
    for event in json.loads((tmp_path / "overlap.json").read_text())["traceEvents"][2:]:
        tracks[event["tid"]].append(event["name"])
    assert list(tracks.values()) == [["step 1", "reward a"], ["reward b"]]


def test_export_refuses_what_it_cannot_write_and_loses_nothing(tmp_path):
    source = records.write(tmp_path / "run.json")
    (tmp_path / "old.folded").write_text("mine")
    assert "must end in .csv" in cli("export", tmp_path / "steps.xlsx", source, status=2)
    assert "part of the record" in cli("export", source, source, status=2)
    assert "no stacks" in cli("export", tmp_path / "old.folded", source, status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.folded", "run.json"]
    assert (tmp_path / "old.folded").read_text() == "mine"
