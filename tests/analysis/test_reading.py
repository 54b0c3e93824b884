"""Records, in every state in which they come."""

import gzip
import json
import os
import random
import re
import shutil
from pathlib import Path
from statistics import median

import pytest

import otel_train
from otel_train.analysis.reading import parse
from tests.support import records
from tests.support.processes import cli, faults, report

SLOW = records.plus(lambda step, rank: rank == 1 and {"reward judge": 0.3})
REQUESTS = list(records.requests(SLOW, steps=6))
TEXT = "".join(json.dumps(request) + "\n" for request in REQUESTS)
FOREIGN = {
    "traceId": REQUESTS[2]["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"],
    "spanId": "ab" * 8,
    "name": "forward",
}
RELEASED = Path(__file__).parents[1] / "data/format-1"


def span_by_span():
    """As a Collector may batch them: in any order, and apart from their parents."""
    pieces = [
        {"resourceSpans": [{"resource": entry["resource"], "scopeSpans": [{"spans": [span]}]}]}
        for request in REQUESTS
        for entry in request["resourceSpans"]
        for span in entry["scopeSpans"][0]["spans"]
    ]
    random.Random(0).shuffle(pieces)
    return "\n".join(map(json.dumps, pieces))


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "BOM": "\ufeff" + TEXT,
    "UTF-16": TEXT.encode("utf-16"),
    "blank lines": "\n" + TEXT.replace("\n", "\n \n\n"),
    "no last newline": TEXT.rstrip(),
    "pretty": "\n".join(json.dumps(request, indent=2) for request in REQUESTS),
    "pretty, with CRLF and a BOM": "\ufeff"
    + "\n".join(json.dumps(r, indent="\t") for r in REQUESTS).replace("\n", "\r\n"),
    "pretty, with no indent": "\n".join(json.dumps(request, indent=0) for request in REQUESTS),
    "one array": json.dumps(REQUESTS, indent=1),
    "an array, a request a line": "[\n" + ",\n".join(map(json.dumps, REQUESTS)) + "\n]",
    "numbers for integers": re.sub(r'"(\d+)"(?=}|, "(end|attr))', lambda m: m[1], TEXT)
    .replace('"stringValue": 0', '"stringValue": "0"')
    .replace('"stringValue": 1', '"stringValue": "1"'),
    "upper-case ids": re.sub(r'Id": "(\w+)"', lambda m: f'Id": "{m[1].upper()}"', TEXT),
    "other services": TEXT
    + json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [FOREIGN]}]}]})
    + '\n{"resourceMetrics": []}\n{}',
    "sent twice": TEXT + TEXT,
    "span by span": span_by_span(),
}


def saved(folder, content, name="traces.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(tmp_path, form):
    expected = report(saved(tmp_path, TEXT, "plain.jsonl"))
    assert faults(expected) == [("straggler", 1, "reward", "judge")]
    result = report(saved(tmp_path, FORMS[form]))
    (found,), (wanted,) = result["findings"], expected["findings"]
    assert found.pop("steps") == wanted.pop("steps")
    assert found == pytest.approx(wanted)
    assert [result[key] for key in ("steps", "ranks", "notes")] == [6, 2, expected["notes"]]
    assert result["step_median_seconds"] == expected["step_median_seconds"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT + TEXT[:200], "cut off"),
        (TEXT + '{"res', "cut off"),
        (gzip.compress(TEXT.encode() * 40)[:-30], "cut off"),
        (TEXT[:300] + "\n" + TEXT, "damaged line"),
        (FORMS["pretty"] + "\n" + FORMS["pretty"][:500], "cut off"),
    ],
    ids=range(5),
)
def test_damage_costs_only_itself_and_is_said(tmp_path, content, words):
    result = report(saved(tmp_path, content))
    assert (result["steps"], faults(result)) == (6, [("straggler", 1, "reward", "judge")])
    assert words in result["notes"][0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("step,loss\n1,0.5\n", "not JSON"),
        (b"\x0a\x8f\x01\x00\xff" * 20, "format: json"),
        ('{"data": [], "total": 0}', "the keys data, total"),
        ("[1, 2]", "not OTLP"),
        ("", "No span"),
        (json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [FOREIGN]}]}]}), "No span"),
        (TEXT.replace('"traceId": "', '"traceId": "=='), "Ids must be hex"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_ours_gets_a_message_that_names_the_cause(tmp_path, content, words):
    message = cli("report", saved(tmp_path, content), status=2)
    assert words in message
    assert "traces.jsonl" in message


def test_a_newer_format_and_a_missing_run_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "OTEL_TRAIN=1" in cli("report", status=2)
    saved(tmp_path, '{"format": 99}', "run.json")
    assert "format 99" in cli("report", tmp_path, status=2)


def test_a_missing_rank_is_said_and_the_others_are_compared(tmp_path):
    lines = map(json.dumps, records.requests(SLOW, ranks=3))
    result = report(saved(tmp_path, "\n".join(line for index, line in enumerate(lines) if index % 3)))
    assert (result["ranks"], faults(result)) == (2, [("straggler", 1, "reward", "judge")])
    assert "no record of rank 0" in result["notes"][0]


def test_of_several_runs_the_newest_is_taken_unless_one_is_named(tmp_path, monkeypatch):
    later = "".join(json.dumps(r) + "\n" for r in records.requests(run_id="later", start=1.9e9, seed=1))
    both = saved(tmp_path, later + TEXT)
    assert (report(both)["run_id"], report(both, "--run", "made-up")["steps"]) == ("later", 6)

    monkeypatch.setenv("OTEL_TRAIN_DIR", str(tmp_path / "runs"))
    for age, (name, content) in enumerate((("later", later), ("made-up", TEXT))):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        for path in (saved(folder, '{"format": 1}', "run.json"), saved(folder, content), folder):
            os.utime(path, (1000 - age, 1000 - age))
    assert (report()["run_id"], report("made-up")["run_id"]) == ("later", "made-up")


def test_a_run_recorded_in_format_1_opens_whole(tmp_path):
    """`otel-train demo --ranks 2 --fault slow-reward --steps 6`. Every later release must read it."""
    result = report(shutil.copytree(RELEASED, tmp_path / "runs"))
    assert (result["steps"], result["ranks"], result["live"]) == (6, 2, False)
    assert faults(result) == [("straggler", 1, "reward", "judge")]
    assert result["findings"][0]["seconds"] == pytest.approx(0.28, rel=0.05)
    assert not any("damaged" in note or "cut off" in note for note in result["notes"])


def test_a_run_with_stacks_a_history_and_brief_steps_opens_whole(tmp_path):
    """300 steps that sleep for 40 ms in `fetch` and 10 ms in forward, with a budget of 1% and a cap of 25 kB."""
    run = otel_train.read(shutil.copytree(RELEASED.with_name("format-1-history"), tmp_path / "runs"))
    assert [row["step"] for row in run.steps] == list(range(1, 301))
    assert median(row["seconds"] for row in run.steps) == pytest.approx(0.05, rel=0.05)
    assert [(found.kind, found.code.function, found.code.line) for found in run.findings] == [
        ("data_starvation", "fetch", 9)
    ]
    assert not any("damaged" in note or "cut off" in note for note in run.notes)


def test_files_that_are_not_ours_are_passed_over_with_a_note(tmp_path):
    (folder,) = shutil.copytree(RELEASED, tmp_path / "runs").iterdir()
    expected = report(folder)
    for path in list(folder.iterdir()):
        saved(folder, b"\0\5\26\7", f"._{path.name}")
    saved(folder, '{"loss": 1}\n', "metrics.jsonl")
    (folder / "old.jsonl").mkdir()
    result = report(folder)
    macos, metrics, *rest = result.pop("notes")
    assert ("._*" in macos, "metrics.jsonl" in metrics, rest) == (True, True, expected.pop("notes"))
    assert result == expected


def test_a_file_past_a_limit_is_refused_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "MAX_ENTRY", 2**20)
    monkeypatch.setattr(parse, "MAX_UNPACKED_BYTES", 2**23)
    for content, words in (
        (gzip.compress(b"\n" * 2**24), "unpacks to over the limit"),
        (gzip.compress(b"\0" * 2**21), "over the limit of 1 MiB"),
        ("[\n" + "1,\n" * 2**20, "over the limit of 1 MiB"),
        (TEXT.replace('"intValue": "2"}}]}', '"intValue": "1000000000"}}]}'), "1,000,000,000 ranks"),
    ):
        assert words in cli("report", saved(tmp_path, content), status=2)


def test_a_text_log_is_parsed_once_at_most(tmp_path, monkeypatch):
    parsed, real = [], parse._parse
    monkeypatch.setattr(parse, "_parse", lambda path, text: parsed.append(len(text)) or real(path, text))
    log = "step {\n}\n" * 2000 + "{\n" * 2000 + "}\n" * 2000
    assert "not JSON" in cli("report", saved(tmp_path, log), status=2)
    assert sum(parsed) <= len(log)


def test_ranks_that_are_claimed_and_absent_are_counted(tmp_path):
    claimed = TEXT.replace('"intValue": "2"}}]}', '"intValue": "900000"}}]}')
    assert "no record of 899998 ranks" in report(saved(tmp_path, claimed))["notes"][0]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        *((value, f"its format as {value}") for value in ("Infinity", "-Infinity", "NaN", "true", "null", "1.5", "0")),
        ("1e999", "its format as Infinity"),
        ("[1]", "its format as a list"),
        pytest.param("[" * 100_000, "does not state a format", id="nested"),
    ],
)
def test_a_format_that_is_no_whole_number_is_named(tmp_path, value, words):
    saved(tmp_path, f'{{"format": {value}}}', "run.json")
    assert words in cli("report", tmp_path, status=2)


@pytest.mark.parametrize("value", ["1e999", "Infinity", "[1]", '"one"', "true", "9" * 30])
@pytest.mark.parametrize("key", ["rank", "epoch", "world_size"])
def test_a_state_file_with_a_wrong_value_costs_only_itself(tmp_path, key, value):
    (folder,) = shutil.copytree(RELEASED, tmp_path / "runs").iterdir()
    path = min(folder.glob("*.state"))
    content = path.read_bytes()
    about = json.dumps(json.loads(content[2048:3072]) | {key: "?"}).replace('"?"', value)
    path.write_bytes(content[:2048] + about.encode().ljust(1024) + content[3072:])
    result = report(folder)
    assert (result["steps"], f"{path.name} is damaged (its description" in result["notes"][0]) == (6, True)


@pytest.mark.parametrize("value", ["1e999", "NaN", "-1", "1.5", "[1]", "true"])
def test_a_history_with_a_wrong_value_costs_only_itself(tmp_path, value):
    (folder,) = shutil.copytree(RELEASED.with_name("format-1-history"), tmp_path / "runs").iterdir()
    (path,) = folder.glob("*.history")
    path.write_bytes(re.sub(rb'"bytes":\d+', f'"bytes":{value}'.encode(), path.read_bytes(), count=1))
    assert any(f"{path.name} is damaged" in note for note in report(folder)["notes"])


@pytest.mark.parametrize("recorded", ["~/runs/a/profiles/step-3.json", "/scratch/<user>/a/profiles/step-3.json"])
def test_a_profile_is_found_in_the_runs_folder_whatever_its_recorded_path(tmp_path, recorded):
    records.write(
        tmp_path / "run.jsonl", ranks=1, attributes=lambda n, _: n == 3 and {"rank": {"train.profile.path": recorded}}
    )
    assert [profile["path"] for profile in report(tmp_path)["profiles"]] == [recorded]
    (tmp_path / "profiles").mkdir()
    here = saved(tmp_path / "profiles", "{}", "step-3.json")
    assert [profile["path"] for profile in report(tmp_path)["profiles"]] == [str(here)]


@pytest.mark.parametrize(
    ("frame", "shown"),
    [("parse (~/job/a.py:3)", "`parse` (a.py:3)"), ("<string> (<string>:0)", "`<string>` (<string>:0)")],
)
def test_code_under_the_home_folder_or_with_no_file_is_named(tmp_path, frame, shown):
    given = {"rank": {"train.stacks": f"metrics;own;;{frame} 300"}}
    source = records.write(
        tmp_path / "run.jsonl", records.plus(lambda *_: {"metrics": 0.3}), attributes=lambda *_: given
    )
    assert shown in report(source)["findings"][0]["summary"]
