"""Hooks for ms-swift's online trainers. Its GRPO is a subclass of TRL's that generates and scores in its own way."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from otel_train import names
from otel_train.counting import measures
from otel_train.integrations.hooks import Around, Call, detail, once, phase, wrap
from otel_train.integrations.patching import Hook
from otel_train.integrations.rl import rewards, trl
from otel_train.integrations.rl.rewards import RewardFunction
from otel_train.integrations.trainers.adapters import Method
from otel_train.passive import contents, declares, fields, is_a
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_functions: ContextVar[list[RewardFunction] | None] = ContextVar("otel_train.swift_rewards", default=None)


def scoring(recorder: Recorder, call: Call) -> Around:
    """Pass the functions' names on to `compute_rewards`, which has no trainer."""
    token = _functions.set(rewards.of_trainer(call.instance))
    try:
        yield
    finally:
        _functions.reset(token)


@detail
def compute_rewards(recorder: Recorder, call: Call) -> Around:
    """Have each function called through a span. A reward model is called through its plugin."""
    if (known := _functions.get()) is None:
        return
    functions = contents(call.get(1, "reward_funcs"))
    plugins = contents(call.get(2, "reward_model_plugins")) or [None] * len(functions)
    spans = {column: function.span() for column, function in enumerate(known[: len(functions)])}
    for column, span in spans.items():
        callers = plugins if is_a(functions[column], torch.nn.Module) else functions
        callers[column] = wrap(callers[column], partial(_reward, span, callers[column]))
    call.set(1, "reward_funcs", functions)
    call.set(2, "reward_model_plugins", plugins)
    rewards.measure_columns(spans, (yield))


def _reward(span: Span, function: Any, recorder: Recorder, call: Call) -> Around:
    with span:
        recorder.entering(function)
        yield


def engine_infer(recorder: Recorder, call: Call) -> Around:
    """Record the generation. Unless Transformers' `generate` has counted its tokens, take them from the responses."""
    options = fields(call.instance)
    with once(recorder, names.GENERATE, "vllm" if options.get("use_vllm") else "transformers") as span:
        if options.get("vllm_mode") == "server":
            span.set_attribute(names.REMOTE, True)
        responses = [fields(output).get("response") for output in contents((yield))]
        choices = [(response, choice) for response in responses for choice in contents(fields(response).get("choices"))]
        pairs = [(fields(whole).get("prompt_token_ids"), fields(choice).get("token_ids")) for whole, choice in choices]
        if not span.measures and all(type(ids) is list for pair in pairs for ids in pair):
            cut_off = sum(fields(choice).get("finish_reason") == "length" for _, choice in choices)
            cost = "ms-swift drives the engine itself"
            span.measure(measures.of_token_lists(cost, pairs, {}, truncated=cut_off))  # type: ignore[arg-type]


_ROLLOUTS = [
    Method("_engine_infer", engine_infer),
    Method("_move_model_to_vllm", phase(names.WEIGHT_SYNC)),
    Method("_log_rollout", phase(names.LOG), is_optional=True),
]
_GRPO = [
    Method("_prepare_inputs", trl.prepare_inputs),
    Method("_compute_rewards_per_func", scoring, is_expected=True),
    Method("_get_per_token_logps_and_entropies", trl.logprobs),
    Method("_postprocess_batch", phase(names.ADVANTAGES), is_optional=True),
    Method("_compute_advantages", phase(names.ADVANTAGES), is_expected=True),
]


def methods_of(trainer: Any) -> list[Method]:
    if not declares(trainer, "_engine_infer"):
        return []
    return _ROLLOUTS + _GRPO if declares(trainer, "reward_funcs") else _ROLLOUTS


HOOKS = [Hook("swift.rl_core.grpo_algorithm", "compute_rewards_per_func", compute_rewards)]
