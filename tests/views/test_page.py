"""What the page holds, and where its links lead."""

import json
import re

import pytest

from otel_train.analysis import timeline
from otel_train.views.page.scale import ceiling
from tests.analysis.test_long_runs import long_run
from tests.recorded import archives
from tests.support import records
from tests.support.processes import cli

GAPS = ("unexplained", "tracing")


class Page:
    def __init__(self, source, folder, *options):
        cli("report", source, *options, "--html", folder / "report.html")
        self.text = (folder / "report.html").read_text()
        self.ids = re.findall(r'<\w+[^<>]* id="([^"]+)"', self.text)
        self.steps = {step["id"]: step for step in self.data("steps")["steps"]}

    def data(self, name):
        return json.loads(re.search(f'id="{name}-data">(.*?)</script>', self.text)[1])

    def links(self, kind):
        finding = re.search(rf"<b>{kind}</b>.*?</div>", self.text, re.DOTALL)[0]
        return {words: place for place, words in re.findall(r'<a href="#([^"]+)">(.*?)</a>', finding)}

    def gaps(self, number):
        styles, (lane, *_) = self.data("steps")["styles"], self.steps[f"step-{number}"]["lanes"]
        return [(styles[at]["label"], seconds) for at, _, seconds, _ in lane["bars"] if styles[at]["phase"] in GAPS]


@pytest.mark.parametrize("group", ["whole_jobs", "roles", "endings", "hangs", "pipelines", "on_device"])
def test_each_link_of_a_real_run_has_one_place_to_go(tmp_path, group):
    archives.unpack(group, tmp_path)
    for run in (tmp_path / "otel-train-runs").iterdir():
        page = Page(run, tmp_path)
        assert len(set(page.ids)) == len(page.ids)
        drawn = {name for name, step in page.steps.items() if "lanes" in step}
        assert set(re.findall(r'href="#([^"]*)"', page.text)) <= {*page.ids, *drawn}
        assert not re.search(r'<[^<>]*(src|href)="(?!data:|#)', page.text)


def test_it_opens_on_the_ledger_and_the_findings_then_start_up_modules_and_memory(tmp_path):
    page = Page(archives.LABELLED / "out-of-memory.tar.xz", tmp_path)
    assert page.ids[:5] == ["ledger", "findings", "startup", "memory", "phases"]
    assert Page(archives.LABELLED / "finished.tar.xz", tmp_path).ids[2:5] == ["startup", "modules", "phases"]
    assert list(page.links("crash").values())[:2] == ["memory", "plot-memory"]


def test_a_hotspot_leads_to_a_typical_step_and_not_to_a_stall(tmp_path):
    def attributes(step, rank):
        return {"rank": {"train.stacks": "unexplained;own;;tally (/a.py:3) 300"}}

    phases = records.plus(lambda step, rank: {records.NO_SPAN: 0.3, "data": 9 * (step == 7)})
    source = records.write(tmp_path / "run.jsonl", phases, ranks=1, steps=40, attributes=attributes, device="cpu")
    page = Page(source, tmp_path)
    (typical,) = [page.steps[place] for place in page.links("hotspot").values() if place in page.steps]
    assert typical["seconds"] == pytest.approx(0.67, rel=0.05)
    assert page.gaps(typical["number"]) == [("tally", pytest.approx(0.3, rel=0.02))]
    assert page.links("slow_step")["timeline of step 7"] == "step-7"


def test_skipped_batches_lead_to_the_step_that_skipped_them(tmp_path):
    archives.unpack("whole_jobs", tmp_path)
    page = Page(tmp_path / "otel-train-runs/resumed", tmp_path)
    assert page.links("startup") == {"ledger": "ledger", "timeline of step 6": "step-6"}


@pytest.mark.parametrize(
    ("sampled", "labels"),
    [
        ({"load": 600, "tally": 200}, ["load", "unexplained"]),
        ({"load": 400, "tally": 400}, ["unexplained", "unexplained"]),
        ({"load": 800}, ["load", "load"]),
    ],
)
def test_a_gap_is_named_only_for_a_function_that_must_fill_most_of_it(tmp_path, sampled, labels):
    requests = list(records.requests(lambda *_: {"a": 0.6, "forward": 0.1, records.NO_SPAN: 0.2}, ranks=1, noise=0))
    stacks = "\n".join(f"unexplained;own;;{function} (/a.py:3) {length}" for function, length in sampled.items())
    for request in requests:
        spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
        spans[0]["attributes"] += records.pairs({"train.stacks": stacks, "train.timing": "host"})
        del spans[1]
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, requests)))
    gaps = Page(tmp_path / "run.jsonl", tmp_path).gaps(5)
    assert gaps == [(labels[0], pytest.approx(0.6)), (labels[1], pytest.approx(0.2))]


def test_a_gap_is_not_named_for_what_fills_other_steps_or_for_a_stall_beside_it(tmp_path):
    def in_each(step):
        return {"tidy": 0.004} | ({"write": 0.03} if step % 50 == 0 else {"upload": 0.9} if step == 77 else {})

    def attributes(step, rank):
        lines = (f"unexplained;own;;{name} (/a.py:3) {1e3 * seconds:.0f}" for name, seconds in in_each(step).items())
        return {"rank": {"train.stacks": "\n".join(lines)}}

    def phases(step, rank):
        return {"a": 0.004, "forward": 0.01, records.NO_SPAN: sum(in_each(step).values()) - 0.004}

    requests = list(records.requests(phases, ranks=1, steps=200, noise=0, attributes=attributes, device="cpu"))
    for request in requests:
        del request["resourceSpans"][0]["scopeSpans"][0]["spans"][1]
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, requests)))
    page = Page(tmp_path / "run.jsonl", tmp_path)
    labels = {step: [label for label, _ in page.gaps(step)] for step in (10, 77, 100)}
    assert (labels[10], labels[77][-1], "tidy" in labels[100]) == (["tidy"], "upload", False)


def test_a_gap_for_which_tracing_held_the_step_up_is_not_blamed_on_the_job(tmp_path):
    def attributes(step, rank):
        stall = {"train.overhead.stall_seconds": 0.4} if step == 7 else {}
        return {"rank": {"train.stacks": "unexplained;own;;tally (/a.py:3) 50"} | stall}

    phases = records.plus(lambda step, rank: {records.NO_SPAN: 0.05 + 0.4 * (step == 7)})
    source = records.write(tmp_path / "run.jsonl", phases, ranks=1, noise=0, attributes=attributes, device="cpu")
    page = Page(source, tmp_path)
    assert [label for step in (6, 7) for label, _ in page.gaps(step)] == ["tally", "tracing"]


def test_a_plain_loops_evaluation_is_drawn_as_that(tmp_path):
    archives.unpack("loops", tmp_path)
    page = Page(tmp_path / "otel-train-runs/frequent_evaluation", tmp_path)
    (step,) = [page.steps[place] for place in page.links("housekeeping").values() if place in page.steps]
    styles = page.data("steps")["styles"]
    assert "eval: forward" in {styles[at]["label"] for at, *_ in step["lanes"][0]["bars"]}


def test_a_step_for_which_there_is_no_room_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SPANS", 400)
    source = records.write(tmp_path / "run.jsonl", records.plus(lambda step, _: {"log": 0.1 * (step == 77)}), steps=100)
    page = Page(source, tmp_path)
    drawn = [step["number"] for step in page.steps.values() if "lanes" in step]
    assert (len(page.steps), len(drawn), 77 in drawn) == (100, 400 // 16, True)
    absent = next(step for step in page.steps.values() if "lanes" not in step)
    assert "--step {step}" in page.data("steps")["reasons"][absent["reason"]]
    assert "lanes" in Page(source, tmp_path, "--step", absent["number"]).steps[absent["id"]]


def test_steps_with_one_number_each_open_their_own_timeline(tmp_path):
    for number, start in enumerate((1.8e9, 1.8e9 + 900)):
        launch = {"train.launch.id": f"launch-{number}"}
        phases = records.plus(lambda *_, more=number: {"data": more})
        options = {"ranks": 1, "start": start, "seed": number, "resource": lambda _, own=launch: own}
        records.write(tmp_path / f"{number}.jsonl", phases, **options)
    page = Page(tmp_path, tmp_path)
    course = page.data("course")
    assert (course["breaks"], course["marks"]["restart"]) == ([12], [900])
    assert [page.steps[name]["seconds"] for name in course["ids"]] == pytest.approx([0.37] * 12 + [1.37] * 12, rel=0.1)


def test_a_long_job_has_bounded_plots_whose_points_open_their_slowest_step(tmp_path):
    folder, _ = long_run(tmp_path / "run", 200_000, lambda numbers, rank: {"data": 30.0 * (numbers == 12_345)})
    page = Page(folder, tmp_path)
    course = page.data("course")
    slowest = dict(course["charts"][0]["series"])["slowest"]
    assert (len(slowest) <= 5000, len(page.text) < 2e6, course["lasts"][-1]) == (True, True, 200_020)
    step = page.steps[course["ids"][slowest.index(max(slowest))]]
    assert (step["number"], step["seconds"]) == (12_345, pytest.approx(30.37, rel=0.01))
    assert "no detail" in page.data("steps")["reasons"][step["reason"]]


@pytest.mark.parametrize(
    ("values", "top"),
    [
        ([20] + [1] * 11, 1),
        ([1] * 500 + [90] + [1.5] * 500, 1.5),
        ([1] * 990 + [5] * 10, 5),
        ([10, 1, 1, 1] * 50, 10),
        ([3, None, 1], 3),
        ([-2, -1, -3, -1, -2], -1),
    ],
    ids=["a first step", "a spike", "a late slowdown", "cycles", "few", "negative"],
)
def test_only_a_spike_is_left_off_the_scale(values, top):
    assert ceiling(values) == top


def test_html_does_not_take_a_record_for_its_file(tmp_path):
    assert "overwrite" in cli("report", "--html", records.write(tmp_path / "run.jsonl"), status=2)
