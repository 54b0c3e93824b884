import asyncio
import copy
import functools
import math
import pickle
from itertools import pairwise

import peft
import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification
from trl.extras.profiling import profiling_context

import otel_train
from tests.support import oracle, tiny
from tests.support import spans as record
from tests.support.processes import cli, faults, report

FUSED_HEAD = hasattr(trl.trainer.utils, "add_fused_lm_head")


def test_a_step_has_every_phase_in_order_and_steps_tile_the_clock(traced, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    given = {"eval_dataset": tiny.prompts(2)}
    tiny.grpo(
        tmp_path, policy=tiny.saved(tmp_path / "m"), trainer=given, beta=0.1, num_iterations=2, max_steps=3, **options
    ).train()
    spans = traced()
    first, second, third = spans.steps()
    rollout = ["generate transformers", "logprobs old", "logprobs reference", "reward length", "advantages"]
    update = ["forward", "backward", "clip", "optimizer AdamW", "log"]
    assert first.outline == ["data", *rollout, *update]
    assert second.outline == ["data", *update, "eval", "checkpoint"]
    assert set(second.one("eval").outline) == {"data", *rollout, "forward", "log"}
    assert [step["train.step"] for step in (first, second, third)] == [1, 2, 3]
    assert all(before.end == after.start for before, after in pairwise(spans.steps()))
    assert {span.name for span in spans if not span.parent_id} == {"step"}
    assert second["train.tokens.real"] == second.children[1]["train.tokens.real"]
    assert second["train.flops"] == second.children[1]["train.flops"] + second.one("backward")["train.flops"]


def test_tokens_are_those_the_reward_sees_and_flops_are_torchs(traced, tmp_path):
    seen = {}

    def look(prompts, completion_ids, **_):
        seen.update(prompts=tiny.tokenizer()(prompts)["input_ids"], completions=completion_ids)
        return tiny.length(completion_ids)

    tiny.grpo(tmp_path, [look], max_steps=1, per_device_train_batch_size=8, max_completion_length=32).train()
    step, prompts, completions = traced().one("rank 0"), seen["prompts"], seen["completions"]
    lengths = list(map(len, completions))
    assert len(set(lengths)) > 2
    generate, forward = step.one("generate transformers"), step.one("forward")
    assert generate["gen_ai.usage.input_tokens"] == sum(map(len, prompts))
    assert generate["gen_ai.usage.output_tokens"] == sum(lengths)
    assert generate["train.completion.truncated_share"] == sum(ids[-1] != 1 for ids in completions) / 8
    assert generate["train.seconds_per_token"] == pytest.approx(generate.seconds / max(lengths))
    assert generate["train.flops"] == pytest.approx(oracle.generation(tiny.model(), prompts, lengths), rel=0.001)
    assert forward["train.tokens.real"] == step["train.tokens.real"] == sum(map(len, prompts)) + sum(lengths)
    assert forward["train.tokens.real"] + forward["train.tokens.padding"] == 8 * (max(map(len, prompts)) + max(lengths))
    expected = oracle.scoring(tiny.model(), prompts, completions)
    assert (forward["train.flops"], step.one("backward")["train.flops"]) == pytest.approx(expected, rel=0.01)
    assert forward["train.flops_per_second"] == pytest.approx(forward["train.flops"] / forward.seconds)
    assert "train.mfu" not in forward
    if FUSED_HEAD:
        assert forward["train.tokens.loss"] == sum(lengths)


def test_each_kind_of_reward_gets_a_span_by_name_with_its_scores(traced, tmp_path, clock):
    other_has_begun = asyncio.Event()

    def scaled(completions, factor, **_):
        return [factor * i for i in range(len(completions))]

    async def slow(completions, **_):
        await other_has_begun.wait()
        return [None, 2.0, None, 4.0]

    async def slower(completions, **_):
        other_has_begun.set()
        await asyncio.sleep(0)
        clock.sleep(0.2)
        return [None] * 4

    class Grader:
        def __call__(self, completions, **_):
            return [1] * 4

    def compute_loss(completions, **_):  # One of TRL's own labels.
        return [0.5] * 4

    partial, grader = functools.partial(scaled, factor=2), Grader()
    if not hasattr(trl.trainer.utils, "get_callable_name"):  # Older versions take only what has a name.
        partial.__name__, grader.__name__ = "scaled", "Grader"
    scorer = tiny.model(head=AutoModelForSequenceClassification, num_labels=1)
    scorer.config._name_or_path = "org/scorer"
    rewards = [slow, partial, lambda **_: [5] * 4, lambda **_: [6] * 4, grader, slower, compute_loss, scorer]
    trainer = tiny.grpo(
        tmp_path, rewards, max_steps=1, trainer={"reward_processing_classes": [None] * 7 + [tiny.tokenizer()]}
    )
    trainer.train()
    spans = {s["train.target"]: s for s in traced().one("rank 0").children if s["train.phase"] == "reward"}
    model = spans.pop("scorer")
    assert {
        name: (s["train.reward.count"], s.attributes.get("train.reward.mean"), s["train.reward.none_count"])
        for name, s in spans.items()
    } == {
        "scaled": (4, 3, 0),
        "<lambda>": (4, 5, 0),
        "<lambda> 2": (4, 6, 0),
        "Grader": (4, 1, 0),
        "compute_loss": (4, 0.5, 0),
        "slow": (4, 3, 2),
        "slower": (4, None, 4),
    }
    assert spans["slower"].start < spans["slow"].end
    assert spans["slower"].seconds >= 0.2
    assert model["train.reward.mean"] == pytest.approx(trainer.state.log_history[-1]["rewards/scorer/mean"], abs=1e-6)
    assert model["train.flops"] > 0
    assert model.outline == []


def test_a_reward_that_raises_has_error_status_and_no_text_is_recorded(traced, tmp_path):
    def judge(completions, trainer_state, **_):
        if trainer_state.global_step == 1:
            raise KeyError(f"cannot grade {completions}")
        return [0.0] * len(completions)

    with pytest.raises(KeyError, match="cannot grade"):
        tiny.grpo(tmp_path, [judge]).train()
    assert [span.failed for span in traced().named("reward judge")] == [False, True]
    assert "cannot grade" not in "".join(record.lines(traced.folder))
    assert faults(report(traced.folder)) == [("crash", 0, "reward", "judge")]


def test_with_lora_the_reference_is_the_same_model_with_its_adapter_off(traced, tmp_path):
    given = {"peft_config": peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])}
    tiny.grpo(tmp_path, trainer=given, beta=0.1, num_iterations=2, max_steps=1).train()
    step = traced().one("rank 0")
    old, reference = step.one("logprobs old"), step.one("logprobs reference")
    adapter_weights = 2 * 4 * ((64 + 64) + (64 + 32))
    assert old["train.flops"] - reference["train.flops"] == 2 * adapter_weights * old["train.tokens.real"]


def test_a_subclass_keeps_its_spans_and_its_own_profiling_blocks_become_spans(traced, tmp_path):
    class Mine(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **_):
            with profiling_context(self, "my.penalty"):
                pass
            return self._compute_loss(model, inputs)

        def _calculate_rewards(self, *arguments):
            return super()._calculate_rewards(*arguments)

    tiny.grpo(tmp_path, kind=Mine, max_steps=1).train()
    step = traced().one("rank 0")
    assert step.one("forward").outline == ["my.penalty"]
    assert step.one("reward length")["train.reward.count"] == 4
    assert "\n  my.penalty " in cli("report", traced.folder)


def test_a_subclass_may_run_a_model_after_the_rewards(traced, tmp_path):
    class Mine(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            self._get_per_token_logps_and_entropies(self.model, batch["prompt_ids"], batch["prompt_mask"], 1)
            return batch

    tiny.grpo(tmp_path, kind=Mine, max_steps=1).train()
    step = traced().one("rank 0")
    assert step.one("advantages").one("logprobs old")["train.flops"] > 0
    assert step.one("forward").parent is step


def test_a_custom_rollout_is_the_generate_span(traced, tmp_path):
    def rollout(prompts, trainer):
        return {"prompt_ids": [[2, 3]] * 4, "completion_ids": [[4, 5, 1]] * 4, "logprobs": [[-1.0] * 3] * 4}

    trainer = tiny.grpo(tmp_path, trainer={"rollout_func": rollout}, max_steps=1)
    trainer.train()
    span = traced().one("generate rollout")
    assert (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.output_tokens"]) == (8, 12)
    assert trainer.rollout_func is rollout


def test_accumulation_is_one_step_and_a_resumed_run_continues_its_numbers(traced, tmp_path):
    tiny.grpo(tmp_path, gradient_accumulation_steps=2, save_strategy="steps", save_steps=2).train()
    tiny.grpo(tmp_path, gradient_accumulation_steps=2, max_steps=4).train(str(tmp_path / "output/checkpoint-2"))
    tiny.grpo(tmp_path, max_steps=1).train()
    steps = traced().steps()
    assert [step["train.step"] for step in steps] == [1, 2, 3, 4, 1]
    assert len({step.trace_id for step in steps}) == 5
    assert steps[0]["train.tokens.real"] == sum(span["train.tokens.real"] for span in steps[0].find("forward"))
    assert [len(steps[0].find(name)) for name in ("forward", "backward", "optimizer AdamW")] == [2, 2, 1]


def test_nothing_is_left_on_the_users_objects(tmp_path, traced):
    def keys(trainer):
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in trainer.model.modules()]
        return set(vars(trainer)), set(vars(trainer.model)), hooks, list(map(type, trainer.callback_handler.callbacks))

    with_tracing = tiny.grpo(tmp_path)
    with_tracing.train()
    model = tiny.model()
    model(torch.tensor([[2, 3]]))
    assert pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict().keys() == model.state_dict().keys()
    assert len(traced().steps()) == 2
    without = tiny.grpo(tmp_path)
    without.train()
    assert keys(with_tracing) == keys(without)


def test_the_report_fits_100_columns_and_its_shares_add_up(traced, tmp_path, clock):
    def slow(completions, **_):
        clock.sleep(0.2)
        return [0.0] * len(completions)

    slow.__name__ = "[red]a_very_long_name" + "_indeed" * 20
    tiny.grpo(tmp_path, [slow, tiny.length], max_steps=4).train()
    traced()
    text, result = cli("report", traced.folder), report(traced.folder)
    assert max(map(len, text.splitlines())) <= 100
    for word in ("[red]a_very", "unexplained", "median", "p95", "TFLOP/s", "tokens/s", "RLHF"):
        assert word in text, text
    assert sum(phase["share"] for phase in result["phases"] if not phase["inside"]) == pytest.approx(1)
    (dominant,) = (finding for finding in result["findings"] if finding["kind"] == "slow_reward")
    assert (dominant["target"], dominant["seconds"]) == (slow.__name__, pytest.approx(0.2, abs=0.001))
    assert [stage["name"] for stage in result["stages"]] == ["end to end", "generation", "scoring", "training"]
    assert result["parameters"] == {"policy": tiny.model().num_parameters()}


@pytest.mark.parametrize(
    ("penalty", "expected"), [([-10.0] * 4, 0.0), ([-10.0, None] * 2, 0.5), ([math.inf] * 4, math.nan)]
)
def test_the_mean_reward_is_the_trainers_own_with_its_weights(traced, tmp_path, penalty, expected):
    rewards = [lambda **_: [1.0] * 4, lambda **_: penalty]
    tiny.grpo(tmp_path, rewards, reward_weights=[1, 0.1], max_steps=1).train()
    traced()
    assert otel_train.read(traced.folder).steps[0]["reward_mean"] == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_the_mean_reward_covers_all_of_a_steps_rollouts(traced, tmp_path):
    scores = iter([1.0, 5.0])
    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "max_steps": 1}
    tiny.grpo(tmp_path, [lambda **_: [next(scores)] * 4], **options).train()
    traced()
    assert otel_train.read(traced.folder).steps[0]["reward_mean"] == 3
