"""Names from the traced program stay text, wherever they are printed."""

import csv
import json
import unicodedata

import pytest
from rich.console import Console

from otel_train.analysis.reading.files import find
from otel_train.analysis.reading.load import load
from otel_train.record.process import Process
from otel_train.record.state import RankState
from otel_train.views import live
from tests.support import records
from tests.support.processes import cli

IN_A_STACK = "\x1b]0;title\x07\x9b2J\r\u202e[bold red]:smile:"  # The format of stacks has no `;` or newline in a name.
NAME = f"{IN_A_STACK};\nFORGED"
ESCAPED = r"\x1b]0;title\x07\x9b2J\r\u202e[bold red]:smile:;\nFORGED"


def is_text(output):
    """Return True if nothing in it steers a terminal, and no name has begun a line of its own."""
    kinds = {unicodedata.category(character) for character in output.replace("\n", "")}
    return kinds.isdisjoint(["Cc", "Cf", "Zl", "Zp"]) and "\nFORGED" not in output.replace(" ", "")


def write(path, seconds):
    function = IN_A_STACK.replace(";", "")
    given = {
        "rank": {
            "train.stacks": f"{function};own;{function};{function} (/{function}.py:3) {seconds * 1000:.0f}",
            "train.run.name": NAME,
            "train.device.name": NAME,
            "train.profile.path": NAME,
        }
    }
    phases = records.plus(lambda step, rank: {f"reward {NAME}": seconds * (1 + rank), function: seconds})

    def attributes(step, rank):
        return given if step == 3 else {"rank": {k: v for k, v in given["rank"].items() if "profile" not in k}}

    return records.write(path, phases, run_id=NAME, attributes=attributes)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "run.jsonl", 0.5)


def test_the_report_and_the_comparison(source, tmp_path):
    for output in (cli("report", source), cli("compare", write(tmp_path / "before.jsonl", 0.1), source)):
        assert is_text(output)
        assert ESCAPED in output


def test_json_is_safe_to_print_and_keeps_the_names(source):
    output = cli("report", source, "--json")
    assert is_text(output)
    assert json.loads(output)["run_id"] == NAME


def test_the_live_screen(source):
    state, out = RankState(Process(0, role=NAME), step=3, open=[f"reward {NAME}"], alive=True), Console(width=400)
    with out.capture() as captured:
        out.print(live.screen(live.Moment(NAME, [state], live.Recent.of(load(find([source])))), is_unicode=True))
    assert is_text(captured.get())
    assert ESCAPED in captured.get()


def test_a_hang_and_an_error(tmp_path):
    requests = list(records.requests(ranks=2, steps=4))
    spans = requests[-1]["resourceSpans"][0]["scopeSpans"][0]["spans"]
    about = {
        "train.phase": "hang",
        "train.step": 5,
        "train.hang.open": [f"reward {NAME}"],
        "code.stacktrace": IN_A_STACK,
    }
    hang = spans[0] | {"spanId": "1" * 16, "traceId": "1" * 32, "attributes": records.pairs(about)}
    hang["endTimeUnixNano"] = str(int(hang["endTimeUnixNano"]) + 400 * 10**9)
    failed = spans[0] | {"status": {"code": 2, "message": NAME}}
    for kind, changed in (("hang", [*spans, hang]), ("crash", [failed, *spans[1:]])):
        requests[-1]["resourceSpans"][0]["scopeSpans"][0]["spans"] = changed
        (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, requests)))
        output = cli("report", tmp_path / "run.jsonl")
        assert (is_text(output), f"\n{kind} " in output) == (True, True)
        assert is_text(cli("compare", *[tmp_path / "run.jsonl"] * 2, "--fail-above", "10%", status=1))


def test_error_messages(source, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({NAME: 1}))
    for arguments in (
        ["report", source, "--run", "absent"],
        ["report", tmp_path / "other.json"],
        ["export", tmp_path / NAME / "steps.csv", source],
    ):
        assert ESCAPED in cli(*arguments, status=2)


def test_folded_stacks_keep_one_line_and_one_frame_for_a_name(source, tmp_path):
    cli("export", tmp_path / "stacks.folded", source)
    content = (tmp_path / "stacks.folded").read_bytes().decode()
    assert is_text(content)
    assert f"reward {ESCAPED.replace(';', ',')}" in [line.rpartition(" ")[0] for line in content.splitlines()]


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t=", "\r=", "\N{FULLWIDTH EQUALS SIGN}"])
def test_a_csv_file_has_a_line_for_each_row_and_no_formula(tmp_path, start):
    phases = records.plus(lambda *_: {f"{start}1 {NAME}": 0.1})
    source = records.write(tmp_path / "run.jsonl", phases, resource=lambda _: {"train.launch.id": f"{start}{NAME}"})
    cli("export", tmp_path / "steps.csv", source)
    header, *rows = csv.reader((tmp_path / "steps.csv").read_bytes().decode().split("\r\n")[:-1])
    named = [cell for row in (header, *rows) for cell in row if ESCAPED in cell]
    assert (len(rows), len(named), {cell[0] for cell in named}) == (12, 13, {"'"})
