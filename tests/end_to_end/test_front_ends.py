"""Each front end's own command, unedited, on a tiny model. axolotl and torchtune run on demand."""

import json
import re

import pytest

from tests.front_ends import workplace
from tests.support import spans
from tests.support.processes import kinds, of_kind, report

pytestmark = pytest.mark.slow
on_demand = pytest.mark.on_demand

LORA = 2 * 8 * (4 * (128 + 128) + 3 * (128 + 256))  # Of rank 8, on the seven linear layers of two blocks.


def train(folder, name):
    workplace.prepare(folder)
    output = workplace.command(folder, *workplace.COMMANDS[name])
    (only,) = (folder / "otel-train-runs").iterdir()  # No launcher shows as a run.
    return output, spans.read(only).steps(), report(only)


def trainers_state(folder):
    return json.loads(next(folder.glob("output/checkpoint-*/trainer_state.json")).read_text())


@pytest.mark.parametrize("name", ["LLaMA-Factory SFT", "ms-swift SFT", pytest.param("axolotl SFT", marks=on_demand)])
def test_supervised_fine_tuning(tmp_path, name):
    _, steps, result = train(tmp_path, name)
    state = trainers_state(tmp_path)
    assert result["steps"] == len(steps) == state["global_step"] == 12
    assert {len(step.find("backward")) for step in steps} == {2}
    positions = sum(step["train.tokens.real"] + step["train.tokens.padding"] for step in steps)
    assert positions == (state["num_input_tokens_seen"] or state["log_history"][-1]["tokens/total"])
    assert (result["model"]["name"], result["model"]["trained_parameters"]) == ("tiny", LORA)
    assert result["findings"] == []
    assert not any("untested" in note for note in result["notes"])


def test_dpo_in_llama_factory(tmp_path):
    _, steps, result = train(tmp_path, "LLaMA-Factory DPO")
    assert (len(steps), result["findings"]) == (12, [])
    assert [len(steps[1].find(name)) for name in ("logprobs reference", "backward")] == [2, 2]


def test_grpo_in_swift(tmp_path):
    _, steps, result = train(tmp_path, "ms-swift GRPO")
    log = [entry for entry in trainers_state(tmp_path)["log_history"] if "reward" in entry]
    assert len(steps) == len(log) == 8
    for step, entry in zip(steps, log, strict=True):
        assert step.one("generate transformers")["gen_ai.usage.output_tokens"] == 4 * entry["completions/mean_length"]
        assert step.one("reward Brevity")["train.reward.mean"] == pytest.approx(entry["rewards/Brevity/mean"])
        assert step["train.reward.total"] == pytest.approx(entry["reward"])
        assert [len(step.find(name)) for name in ("reward Judge", "reward Remote", "advantages")] == [1, 1, 1]
    assert result["rewards"][1:] == [
        {"name": "Judge", "weight": 2.0, "mean": 0.5, "std": 0.5, "none_share": 0.0},
        {"name": "Remote", "weight": 1.0, "mean": None, "std": None, "none_share": 1.0},
    ]
    found = [(finding["kind"], finding["target"]) for finding in result["findings"]]
    assert found == [("slow_reward", "Judge"), ("truncation", None), ("dead_reward", "Remote")]


@on_demand
def test_grpo_in_axolotl(tmp_path):
    _, steps, result = train(tmp_path, "axolotl GRPO")
    assert (len(steps), kinds(result)) == (8, ["slow_reward", "truncation"])
    assert of_kind(result, "slow_reward")[0]["target"] == "judge"
    assert [reward["name"] for reward in result["rewards"]] == ["brevity", "judge"]


@on_demand
@pytest.mark.parametrize("in_backward", [False, True])
def test_torchtune(tmp_path, in_backward):
    output, steps, result = train(tmp_path, "torchtune in backward" if in_backward else "torchtune")
    assert len(steps) == len(re.findall(r"Step \d+ \| loss", output.stdout)) == (32 if in_backward else 16)
    assert result["findings"] == []
    code = "from tests.front_ends import torchtune_tokens"
    labels, tokens = json.loads(workplace.command(tmp_path, "torchtune", "python", "-c", code).stdout.splitlines()[-1])
    assert sum(step["train.tokens.real"] for step in steps) == tokens
    assert sum(step["train.tokens.loss"] for step in steps) == labels
