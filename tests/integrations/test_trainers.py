"""Each trainer, on a tiny model."""

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from tests.support import oracle, tiny
from tests.support.processes import report

UPDATE = ["forward", "backward", "clip", "optimizer AdamW", "log"]
OPTIONS = tiny.QUIET | {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1}


def table(row):
    return Dataset.from_list(
        [row(tiny.text(i, 120), tiny.text(i + 1, 120), tiny.text(i + 2, 100), i) for i in range(16)]
    )


def make(name, folder, **shape):
    kind = getattr(trl, f"{name}Trainer", None) or pytest.skip(f"TRL {trl.__version__} has no stable {name}Trainer")
    path, given, options = tiny.saved(folder / "model", **shape), {"processing_class": tiny.tokenizer()}, dict(OPTIONS)
    data = table(lambda a, b, c, i: {"prompt": a + " ", "chosen": b, "rejected": c})
    if name in ("GRPO", "RLOO"):
        given["reward_funcs"], data = tiny.length, table(lambda a, *_: {"prompt": a})
        options |= {"num_generations": 2, "max_completion_length": 32, "beta": 0.1}
    elif name == "Distillation":
        given["teacher_model"], data = path, table(lambda a, *_: {"prompt": a})
        options |= {"max_completion_length": 32}
    elif name == "SFT":
        data = table(lambda a, b, c, i: {"text": f"{a} {b} {c}"})
    elif name == "KTO":
        data = table(lambda a, b, c, i: {"prompt": a + " ", "completion": b, "label": bool(i % 2)})
    return kind(
        model=path, args=getattr(trl, f"{name}Config")(str(folder / "output"), **options), train_dataset=data, **given
    )


@pytest.mark.parametrize(
    ("name", "rollout", "in_forward"),
    [
        ("GRPO", ["generate transformers", "logprobs reference", "reward length", "advantages"], set()),
        ("RLOO", ["generate transformers", "logprobs old", "logprobs reference", "reward length", "advantages"], set()),
        ("SFT", [], set()),
        ("DPO", [], {"logprobs reference"}),
        ("KTO", [], {"logprobs", "logprobs reference"}),
        ("Reward", [], set()),
        ("Distillation", ["generate transformers"], {"logprobs teacher"}),
    ],
)
def test_the_span_tree(traced, tmp_path, name, rollout, in_forward):
    make(name, tmp_path).train()
    steps = traced().steps()
    assert len(steps) == 4
    assert steps[1].outline == ["data", *rollout, *UPDATE]
    forward = steps[1].one("forward")
    assert set(forward.outline) == in_forward
    assert steps[1]["train.tokens.real"] == forward["train.tokens.real"] >= 4 * 120
    assert steps[1].one("backward")["train.flops"] == 2 * forward["train.flops"]


def test_the_plain_trainer(traced, tmp_path):
    rows = [[2, 3, 4, 5, 1], [6, 7, 1]]
    data = Dataset.from_list([{"input_ids": row} for row in rows])
    collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    arguments = transformers.TrainingArguments(str(tmp_path), **OPTIONS | {"max_steps": 2})
    trainer = transformers.Trainer(tiny.model(), arguments, collator, data, data)
    trainer.train()
    trainer.evaluate()
    spans = traced()
    first = spans.steps()[0]
    assert first.outline == ["data", *UPDATE]
    assert [first[f"train.tokens.{kind}"] for kind in ("real", "padding", "loss")] == [8, 2, 6]
    assert first["train.flops"] == pytest.approx(sum(oracle.training(tiny.model(), rows)), rel=0.002)
    assert (len(spans.steps()), spans.one("eval").parent_id) == (2, "")


@pytest.mark.parametrize("packing", [False, True])
def test_sft_counts_the_datas_own_tokens_packed_or_not(traced, tmp_path, packing):
    data = tiny.texts(16)
    tiny.sft(
        tmp_path, trainer={"train_dataset": data}, packing=packing, max_length=32, max_steps=-1, num_train_epochs=1
    ).train()
    words_and_ends = sum(len(row["text"].split()) + 1 for row in data)
    assert sum(step["train.tokens.real"] for step in traced().steps()) == words_and_ends


@pytest.mark.parametrize(("size", "tokens", "has_flops"), [("get_tp_size", 0.5, True), ("get_cp_size", 1, False)])
def test_ranks_that_share_a_batch_count_it_once(traced, tmp_path, size, tokens, has_flops):
    """Neither kind runs under Trainer on a CPU, so the trainer only says so. A context rank sees just its part."""
    kind = type("Parallel", (trl.SFTTrainer,), {size: lambda self: 2})
    tiny.sft(tmp_path, kind=kind, trainer={"train_dataset": tiny.texts(length=7)}).train()
    assert ("train.flops" in traced().steps()[1]) == has_flops
    (forward,) = (row for row in report(traced.folder)["phases"] if row["phase"] == "forward")
    assert forward["tokens"] == 4 * 8 * tokens


@pytest.mark.skipif(trl.__version__.startswith("1.0."), reason="TRL 1.0 cannot parse tool calls with this Transformers")
def test_each_tool_call_is_a_span_by_name(traced, tmp_path):
    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: The other.
        """
        return a + b

    async def fetch(page: str) -> str:
        """Fetches.

        Args:
            page: Which.
        """
        raise TimeoutError(page)

    words = tiny.tokenizer()
    words.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    words.eos_token, words.chat_template = "<|im_end|>", trl.chat_template_utils.qwen3_chat_template
    calls = ['{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name": "fetch", "arguments": {"page": "x"}}']
    words.add_tokens([f"<tool_call>\n{call}\n</tool_call>" for call in calls])

    # An untrained model calls no tool, so its head is made to: each call is one token here.
    model = tiny.model(vocab_size=len(words), eos_token_id=words.eos_token_id)
    bias = torch.zeros(len(words))
    bias[-2:] = 100
    model.lm_head.bias = torch.nn.Parameter(bias)
    first = lambda batch, ids: [words.eos_token_id] if ids[-1] >= len(words) - 2 else [len(words) - 1 - batch % 2]  # noqa: E731
    generate = model.generate
    model.generate = lambda **inputs: generate(**inputs, prefix_allowed_tokens_fn=first)

    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "a b"}]}] * 8)
    given = {"tools": [add, fetch], "processing_class": words, "train_dataset": data}
    tiny.grpo(
        tmp_path, policy=model, trainer=given, max_steps=1, max_tool_calling_iterations=1, max_completion_length=64
    ).train()
    step = traced().one("rank 0")
    assert [span.failed for span in step.find("tool add") + step.find("tool fetch")] == [False, False, True, True]
    assert step.outline.count("generate transformers") == 2
