"""A function's time is what was sampled, and is the same wherever it is shown."""

import re

import pytest

from tests.support.processes import cli, kinds, of_kind, report
from tests.support.records import write

STEPS = 400


def drifting(path, *, stall=0.9, sampled_ms=50):
    """Steps grow from 10 to 30 ms in `work`. One in ten has a sample, and step 250 stalls in the same phase."""

    def phases(step, rank):
        return {"work": 0.01 + 0.02 * step / STEPS + stall * (step == 250)}

    def attributes(step, rank):
        lines = [f"work;own;builtins.sum;summarise (/a.py:3) {sampled_ms}"] * (step % 10 == 1)
        lines += [f"work;own;time.sleep;upload (/a.py:7) {stall * 1000:.0f}"] * (step == 250 and stall > 0)
        return {"rank": {"train.stacks": "\n".join(lines), "train.device.type": "cpu"}}

    return write(path, phases, ranks=1, steps=STEPS, noise=0, attributes=attributes)


def folded(source):
    cli("export", source.with_suffix(".folded"), source)
    lines = source.with_suffix(".folded").read_text().splitlines()
    return {stack: int(milliseconds) for stack, milliseconds in (line.rsplit(" ", 1) for line in lines)}


@pytest.mark.parametrize("sampled_ms", [50, 800], ids=["undersampled", "oversampled"])
def test_a_stall_among_short_steps_keeps_its_length(tmp_path, sampled_ms):
    source = drifting(tmp_path / "run.jsonl", sampled_ms=sampled_ms)
    (row,) = (row for row in report(source)["functions"] if row["code"]["function"] == "upload")
    assert row["total_seconds"] == pytest.approx(0.9)
    assert re.search(r"upload \(a.py:7\) > time.sleep .* 900 ms", cli("report", source))
    assert folded(source)["work;upload (a.py:7);time.sleep"] == 900
    cli("report", source, "--html", tmp_path / "page.html")
    assert re.search(r'aria-label="upload \(a.py:7\): [^"]*, 900 ms in all"', (tmp_path / "page.html").read_text())


def test_time_that_no_sample_covers_stays_with_the_phase_and_is_said(tmp_path):
    source = drifting(tmp_path / "run.jsonl")
    assert folded(source)["work;summarise (a.py:3);builtins.sum"] == 39 * 50  # Step 1 is warm-up.
    assert any("Samples stand for only 32% of work" in note for note in report(source)["notes"])
    well_sampled = drifting(tmp_path / "other.jsonl", sampled_ms=200)
    assert not any("Samples stand" in note for note in report(well_sampled)["notes"])


def test_a_drift_does_not_hide_a_stall_in_its_phase(tmp_path):
    result = report(drifting(tmp_path / "run.jsonl"))
    assert of_kind(result, "drift")[0]["code"]["function"] == "summarise"
    assert [(found["steps"], found["code"]["function"]) for found in of_kind(result, "slow_step")] == [
        ([250], "upload")
    ]
    assert kinds(report(drifting(tmp_path / "twin.jsonl", stall=0))) == ["drift"]


def steady(path, *lines):
    given = {"rank": {"train.stacks": "\n".join(lines), "train.device.type": "cpu"}}
    return write(path, lambda *_: {"work": 0.2}, ranks=1, noise=0, attributes=lambda *_: given)


def test_a_hotspot_with_few_samples_is_still_named_and_its_figure_is_a_floor(tmp_path):
    (found,) = report(steady(tmp_path / "run.jsonl", "work;own;;parse (/a.py:3) 50"))["findings"]
    assert (found["seconds"], "spends at least 50 ms" in found["summary"]) == (pytest.approx(0.05), True)


@pytest.mark.parametrize(
    ("other", "row"),
    [
        ("work;line;;train (/a.py:3) 80", r"train \(a.py:3\) +100.0%"),
        ("work;line;;train (/a.py:3) 10", r"train \(a.py:3\) > torch.randn +60.0%"),
        ("work;own;;train (/a.py:4) 80", r"train \(a.py\) +100.0%"),
    ],
    ids=["the line does more", "the call holds nearly all", "the function has other lines"],
)
def test_a_row_names_just_what_its_figure_is_of(tmp_path, other, row):
    kind = other.split(";")[1]
    assert re.search(
        row, cli("report", steady(tmp_path / "run.jsonl", f"work;{kind};torch.randn;train (/a.py:3) 120", other))
    )


def test_the_table_and_the_flame_graph_both_put_data_down_to_its_workers(tmp_path):
    stacks = "data;own;queue.get;train (/a.py:9) 200\ndata;worker;;decode (/a.py:3) 400"
    given = {"rank": {"train.stacks": stacks, "train.device.type": "cpu"}}
    source = write(tmp_path / "run.jsonl", lambda *_: {"data": 0.2}, ranks=1, noise=0, attributes=lambda *_: given)
    assert [(row["code"]["function"], row["total_seconds"]) for row in report(source)["functions"]] == [
        ("decode", pytest.approx(11 * 0.2))
    ]
    assert folded(source) == {"data;DataLoader worker;decode (a.py:3)": 11 * 200}
