"""`compare` says why."""

import json

import peft
import pytest

from tests.recorded.archives import LABELLED
from tests.support import records, tiny
from tests.support.processes import cli, report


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


def scaled(factors):
    return lambda step, rank: {name: s * factors.get(name, 1) for name, s in records.usual(step, rank).items()}


@pytest.mark.parametrize(
    ("factors", "tokens", "is_alike"),
    [
        (dict.fromkeys(records.usual(0, 0), 0.69), 1000, True),
        (dict.fromkeys(records.usual(0, 0), 1.4) | {"data": 1.3, "backward": 1.5}, 1000, True),
        ({"forward": 0.69, "backward": 0.69, "optimizer AdamW": 0.69}, 1000, False),
        (dict.fromkeys(records.usual(0, 0), 0.69), 690, False),
        ({}, 1000, False),
    ],
    ids=["a faster host", "a busier host", "a smaller model", "less work", "no change"],
)
def test_it_says_when_every_phase_moved_alike(tmp_path, factors, tokens, is_alike):
    before = records.write(tmp_path / "a.jsonl", attributes=lambda *_: {"rank": {"train.tokens.real": 1000}})
    given = {"attributes": lambda *_: {"rank": {"train.tokens.real": tokens}}, "seed": 1}
    after = records.write(tmp_path / "b.jsonl", scaled(factors), **given)
    assert json.loads(cli("compare", before, after, "--json"))["moved_alike"] == is_alike
    assert ("Every phase moved alike" in cli("compare", before, after)) == is_alike


def test_ledgers_modules_and_memory_are_those_of_each_runs_report():
    sources = [LABELLED / f"{name}.tar.xz" for name in ("finished", "out-of-memory")]
    result = json.loads(cli("compare", *sources, "--json"))
    for side, whole in zip(("before", "after"), map(report, sources), strict=True):
        assert sum(pair[side] for pair in result["ledger"]) == pytest.approx(whole["job"]["wall_seconds"])
        assert {pair["name"] for pair in result["modules"] if pair[side]} == {one["name"] for one in whole["modules"]}
        peak = "host_peak" if whole["device_type"] == "cpu" else "device_peak"
        assert {pair["name"]: pair[side] for pair in result["memory"]}[peak] == whole["peak_memory_bytes"]
    shown = cli("compare", *sources)
    assert all(title in shown for title in ("The ledgers of the whole jobs", "Inside the model", "Memory"))


def test_settings_of_the_trainer_the_adapter_and_the_attention_are_compared(traced, tmp_path):
    for name, rank, attention, length, sampling in (
        ("a", 4, "eager", None, "random"),
        ("b", 8, "sdpa", 64, "group_by_length"),
    ):
        traced.start(run_id=name)
        (model := tiny.model()).set_attn_implementation(attention)
        options = {"max_steps": 5, "max_length": length, "train_sampling_strategy": sampling}
        tiny.sft(tmp_path, model, trainer={"peft_config": peft.LoraConfig(r=rank)}, **options).train()
        traced()
    found = json.loads(cli("compare", traced.folder / "a", traced.folder / "b", "--json"))["differences"]
    assert {tuple(one.values()) for one in found} >= {
        ("lora_rank", 4, 8),
        ("attn_implementation", "eager", "sdpa"),
        ("max_length", "none", 64),
        ("train_sampling_strategy", "random", "group_by_length"),
    }
