"""What a user reads, word for word. After a change that is meant, `make snapshots` writes them anew."""

import re
from pathlib import Path

import pytest

from tests.recorded import archives
from tests.support import records
from tests.support.processes import ROOT, cli

# Made-up runs, for the kinds of finding that no recording has. Each has its extra seconds and its spans' attributes.
COMPLETIONS = {"gen_ai.usage.output_tokens": 200, "train.sequences": 8, "train.completion.max_tokens": 100}
CUT_OFF = COMPLETIONS | {"gen_ai.usage.output_tokens": 800, "train.completion.truncated_share": 1.0}
TIGHT = {
    f"train.memory.{name}_bytes": size * 2**30 for name, size in {"allocated": 20, "peak": 77, "limit": 80}.items()
}
MADE_UP = {
    "dead_reward": (
        lambda *_: None,
        lambda *_: {"reward judge": {"train.reward.count": 8, "train.reward.none_count": 8}},
    ),
    "imbalance": (lambda step, rank: rank == step % 2 and {"forward": 0.4}, lambda *_: None),
    "long_tail": (lambda *_: {"generate vllm": 1.0}, lambda *_: {"generate vllm": COMPLETIONS}),
    "memory": (lambda *_: None, lambda *_: {"rank": TIGHT}),
    "nan": (lambda *_: None, lambda step, _: step >= 7 and {"rank": {"train.not_finite": "loss"}}),
    "padding": (lambda *_: None, lambda *_: {"forward": {"train.tokens.real": 600, "train.tokens.padding": 400}}),
    "recompile": (
        lambda step, _: step == 5 and {"compile forward": 1.0},
        lambda *_: {"compile forward": {"train.compile.reason": "tensor 'x' size mismatch at index 0"}},
    ),
    "truncation": (
        lambda *_: {"generate vllm": 0.1},
        lambda *_: {"generate vllm": CUT_OFF, "reward judge": {"train.reward.mean": 0.5}},
    ),
}


def as_read(*arguments):
    return "\n".join(line.rstrip() for line in cli("report", *arguments).splitlines())


def verdict(source):
    """Return the report down to its first table of phases."""
    return as_read(source).partition("\nWhere a step goes")[0].rstrip()


@pytest.mark.parametrize("name", archives.names())
def test_recorded_verdict(recorded, name, snapshot):
    assert verdict(recorded(name)) == snapshot


@pytest.mark.parametrize("kind", MADE_UP)
def test_made_up_verdict(tmp_path, kind, snapshot):
    extra, attributes = MADE_UP[kind]
    assert verdict(records.write(tmp_path / "run.jsonl", records.plus(extra), attributes=attributes)) == snapshot


@pytest.mark.parametrize("name", ["trainers/demo", "lost_time/healthy", "pipelines/uneven", "roles/verl"])
def test_whole_report(recorded, name, snapshot):
    assert as_read(recorded(name)) == snapshot


def test_every_kind_in_the_manual_has_a_snapshot():
    table = (ROOT / "docs/report.md").read_text().partition("| Kind | When |")[2].partition("\n\n")[0]
    documented = set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE))
    snapshots = Path(__file__).with_name("__snapshots__").joinpath("test_snapshots.ambr").read_text()
    assert len(documented) >= 28
    assert documented <= set(re.findall(r"^  (\w+)  +\S", snapshots, re.MULTILINE))
