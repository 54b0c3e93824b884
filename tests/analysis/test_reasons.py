"""`compare` says why."""

import json

import pytest

from tests.support import records
from tests.support.processes import cli


def write(path, *, parsing, line, torch, workers):
    stacks = (
        f"reward judge;own;;score (/a.py:{line}) 40\nreward judge;own;re.compile;parse (/a.py:{line + 9}) {parsing}"
    )
    given = {
        "rank": {
            "train.stacks": stacks,
            "train.config.dataloader_num_workers": workers,
            "train.config.bf16": True,
            "train.model.parameters": 9,
        }
    }
    phases = records.plus(lambda *_: {"reward judge": parsing / 1e3})
    return records.write(path, phases, attributes=lambda *_: given, resource=lambda _: {"train.library.torch": torch})


def test_it_names_the_function_that_grew_and_what_differs(tmp_path):
    before = write(tmp_path / "a.jsonl", parsing=10, line=1, torch="2.11.0", workers=4)
    after = write(tmp_path / "b.jsonl", parsing=110, line=5, torch="2.13.0", workers=0)
    result = json.loads(cli("compare", before, after, "--json"))
    (grown,) = result["functions"]
    assert (grown["code"], grown["call"]) == ({"function": "parse", "file": "/a.py", "line": 14}, "re.compile")
    assert grown["seconds"] == pytest.approx(0.1, rel=0.05)
    assert [tuple(found.values()) for found in result["differences"]] == [
        ("torch", "2.11.0", "2.13.0"),
        ("dataloader_num_workers", 4, 0),
    ]
    assert "more a step in `parse` (a.py:14)" in cli("compare", before, after)


def test_lines_that_only_moved_are_no_growth(tmp_path):
    before, after = (write(tmp_path / f"{n}.jsonl", parsing=110, line=n, torch="2.13.0", workers=4) for n in (1, 5))
    result = json.loads(cli("compare", before, after, "--json"))
    assert (result["functions"], result["differences"]) == ([], [])
