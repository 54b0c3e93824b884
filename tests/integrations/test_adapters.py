"""Trainers that are not TRL's own classes, and what the report says of their rewards and their model."""

import importlib
import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import trl

from otel_train import privacy
from otel_train.integrations import patching
from tests.support import tiny
from tests.support.processes import cli, kinds, of_kind, report


def renamed_copy(folder, monkeypatch, edit=str):
    """Return a class that is made from the source of TRL's, as libraries that speed it up make theirs."""
    home = sys.modules[trl.GRPOTrainer.__module__]
    source = edit(inspect.getsource(trl.GRPOTrainer).replace("class GRPOTrainer", "class Swifter", 1))
    imported = ", ".join(name for name in vars(home) if not name.startswith("__"))
    (folder / f"{folder.name}.py").write_text(f"from {home.__name__} import {imported}\n\n{source}")
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(folder.name).Swifter


def test_a_renamed_copy_has_the_spans_of_its_original(traced, tmp_path, monkeypatch):
    policy = tiny.saved(tmp_path / "policy")
    tiny.grpo(tmp_path, policy=policy, beta=0.1).train()
    tiny.grpo(tmp_path, kind=renamed_copy(tmp_path, monkeypatch), policy=policy, beta=0.1).train()
    steps = traced().steps()
    assert [step.outline for step in steps[2:]] == [step.outline for step in steps[:2]]
    assert {"reward length", "advantages", "logprobs reference"} <= set(steps[3].outline)


def test_the_source_of_whatever_is_patched_is_the_librarys(traced, tmp_path):
    tiny.grpo(tmp_path).train()
    patched = [(ours, original) for *_, original, ours in patching._patches if inspect.isfunction(original)]
    patched = [pair for pair in patched if not pair[1].__module__.startswith("otel_train")]
    assert len(patched) > 30
    assert [theirs for ours, theirs in patched if inspect.getsource(ours) != inspect.getsource(theirs)] == []


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("_calculate_rewards", lambda text: text.replace("self._calculate_rewards(", "self._score(") + SCORES),
        (
            "profiling_context",
            lambda text: "profiling_context = lambda *_: __import__('contextlib').nullcontext()\n" + text,
        ),
    ],
)
def test_a_hook_that_never_fires_is_said_once(traced, tmp_path, monkeypatch, warnings, capsys, name, edit):
    tiny.grpo(tmp_path, kind=renamed_copy(tmp_path, monkeypatch, edit), max_steps=3).train()
    traced()
    assert (len(warnings()), capsys.readouterr().err.count(name)) == (1, 1)
    assert sum(name in note for note in report(traced.folder)["notes"]) == 1


SCORES = "\n    _score = _calculate_rewards\n"


def test_an_engine_that_ms_swift_drives_itself(traced, tmp_path):
    """This stands in for its trainer with vLLM, which needs a GPU. It has the same methods and responses."""

    class Trainer(transformers.Trainer):
        def _move_model_to_vllm(self):
            pass

        def _engine_infer(self):
            choices = [SimpleNamespace(token_ids=[1] * n, finish_reason=why) for n, why in ((3, "stop"), (8, "length"))]
            return [SimpleNamespace(response=SimpleNamespace(prompt_token_ids=[1, 2], choices=choices))]

        def training_step(self, *args, **kwargs):
            self._move_model_to_vllm()
            self._engine_infer()
            return super().training_step(*args, **kwargs)

    rows = [{"input_ids": [2, 3], "labels": [2, 3]}] * 8
    trainer = Trainer(tiny.model(), transformers.TrainingArguments(tmp_path, max_steps=1, **tiny.QUIET), None, rows)
    trainer.use_vllm = True
    trainer.train()
    (step,) = traced().steps()
    generate = step.one("generate vllm")
    assert step.outline[1:3] == ["weight_sync", "generate vllm"]
    assert (generate["gen_ai.usage.output_tokens"], generate["train.completion.truncated_share"]) == (11, 0.5)


def scored_run(traced, tmp_path, functions, **options):
    tiny.grpo(tmp_path, functions, max_steps=6, **options).train()
    traced()
    return report(traced.folder)


def alternating(completions, **_):
    return [float(index % 2) for index in range(len(completions))]


def test_the_table_of_rewards(traced, tmp_path):
    given, lengths = [], []

    def patchy(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        given.extend(scores := [None if index == 1 else float(sum(ids)) for index, ids in enumerate(completion_ids)])
        return scores

    result = scored_run(traced, tmp_path, [alternating, patchy], reward_weights=[2, 0.25])
    scores = [score for score in given if score is not None]
    assert result["rewards"] == [
        {"name": "alternating", "weight": 2, "mean": 0.5, "std": 0.5, "none_share": 0},
        pytest.approx(
            {"name": "patchy", "weight": 0.25, "mean": np.mean(scores), "std": np.std(scores), "none_share": 0.25}
        ),
    ]
    assert (result["completions"]["count"], result["completions"]["mean_tokens"]) == (24, np.mean(lengths))
    assert "dead_reward" not in kinds(result)
    assert "Rewards, of 24 completions with a mean of" in cli("report", traced.folder)


def test_a_function_with_no_score_or_always_the_same_one(traced, tmp_path):
    def silent(completions, **_):
        return [None] * len(completions)

    def constant(completions, **_):
        return [0.1] * len(completions)

    def only_watched(completions, **_):
        return [0.0] * len(completions)

    def changes_with_the_step(completions, trainer_state, **_):
        return [trainer_state.global_step] * len(completions)

    functions = [silent, constant, only_watched, changes_with_the_step, alternating]
    found = of_kind(scored_run(traced, tmp_path, functions, reward_weights=[1, 1, 0, 1, 1]), "dead_reward")
    assert [(finding["target"], "no score" in finding["summary"]) for finding in found] == [
        ("silent", True),
        ("constant", False),
    ]


def test_weights_that_are_set_on_the_trainer(traced, tmp_path):
    trainer = tiny.grpo(tmp_path, [alternating, tiny.length])
    trainer.reward_weights = torch.tensor([0.1, 0])
    trainer.train()
    traced()
    assert [reward["weight"] for reward in report(traced.folder)["rewards"]] == [0.1, 0]


def test_the_model_and_its_trained_weights(traced, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path / "private" / "my-model"))
    model.model.requires_grad_(False)
    tiny.sft(tmp_path, model).train()
    assert "private" not in repr([step.attributes for step in traced().steps()])
    sizes = {"parameters": model.num_parameters(), "trained_parameters": model.num_parameters(only_trainable=True)}
    assert report(traced.folder)["model"] == {"name": "my-model", **sizes}
    assert "weights of my-model." in cli("report", traced.folder)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B"),
        ("/cache/hub/models--Qwen--Qwen3-0.6B/snapshots/0123abcd", "Qwen/Qwen3-0.6B"),
        ("client/checkpoint-500", "checkpoint-500"),
        ("./client/best/", "best"),
        ("/home/jane", None),
        ("/scratch/jane-llama", "<user>-llama"),
        ("jane/janet_v2", "<user>/janet_v2"),
        (".", None),
    ],
)
def test_a_models_name_is_its_id_or_its_folders_last_name(tmp_path, monkeypatch, source, name):
    (tmp_path / "client").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USER", "jane")
    assert privacy.public_model_name(source) == name
