"""Hooks for TRL's AsyncGRPO, which generates, calls tools and rewards in a spawned child.

The child joins the trainer's run. Each of its calls is a trace of its own, linked to the span that started it.
"""

import json
import os
from dataclasses import asdict, replace

from otel_train import names, settings
from otel_train.counting import measures
from otel_train.integrations.hooks import Around, Call, HookFunction, once, wrap
from otel_train.integrations.patching import Hook, swapped
from otel_train.integrations.rl import vllm
from otel_train.integrations.rl.rewards import RewardFunction, reward_functions
from otel_train.integrations.rl.trl import traced_tools
from otel_train.passive import fields
from otel_train.record.process import Process
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_PARENT = "_OTEL_TRAIN_PARENT"


def start_worker(recorder: Recorder, call: Call) -> Around:
    with Span("rollout_worker") as span:
        process, folder = recorder.session.start(), recorder.session.background.folder
        link = span.trace and (span.trace.ids[0], span.span_id)
        handed = {
            settings.SWITCH: "1",
            settings.VARIABLES["dir"]: str(folder.parent) if folder else "off",
            settings.VARIABLES["record_mb"]: str(recorder.session.background.share_record()),
            _PARENT: json.dumps({"process": asdict(process), "link": link}),
        }
        before = {name: os.environ[name] for name in handed if name in os.environ}
        os.environ.update(handed)
        try:
            yield
        finally:
            for name in handed:
                del os.environ[name]
            os.environ.update(before)


def run_worker(recorder: Recorder, call: Call) -> Around:
    if handed := os.environ.pop(_PARENT, None):
        parent = json.loads(handed)
        process = replace(Process(**parent["process"]), role=names.ROLLOUT, pid=os.getpid())
        recorder.session.become_helper(process, parent["link"] and tuple(parent["link"]))
    yield


def generate(recorder: Recorder, call: Call) -> Around:
    with once(recorder, names.GENERATE, "vllm") as span:
        span.set_attribute(names.REMOTE, True)
        turn = yield
        pairs = [(call.get(1, "prompt_ids"), turn.output_ids)]
        truncated = sum(token not in call.instance.eos_token_ids for token in turn.output_ids[-1:])
        span.measure(measures.of_token_lists("the model is on the server", pairs, {}, truncated=truncated))


def post(recorder: Recorder, call: Call) -> Around:
    """Add the trace header to one request to vLLM. Requests share a session, so it cannot be set there."""
    headers = yield
    if (span := recorder.enclosing()) is not None and span.target == "vllm":
        headers.update(vllm.trace_headers(span))


def tool_calls(recorder: Recorder, call: Call) -> Around:
    call.set(2, "tool_dict", traced_tools(call.get(2, "tool_dict")))
    yield


def _reward(function: RewardFunction) -> HookFunction:
    def reward(recorder: Recorder, call: Call) -> Around:
        with function.span() as span:
            scores = yield
            span.set_attributes(measures.rewards(scores))

    return reward


def calculate_rewards(recorder: Recorder, call: Call) -> Around:
    loop = call.instance
    known = reward_functions(loop.reward_func_names, fields(loop).get("reward_weights"))
    traced = [wrap(function, _reward(one)) for function, one in zip(loop.reward_funcs, known, strict=False)]
    with swapped(loop, "reward_funcs", traced):
        yield


def sync_weights(recorder: Recorder, call: Call) -> Around:
    trainer = call.instance
    with once(recorder, names.WEIGHT_SYNC) as span:
        span.set_attribute(names.SYNC_BYTES, vllm.weight_bytes(trainer.model, adapters=trainer._lora_sync))
        yield


_MODULE = "trl.trainer.async_grpo_trainer"
HOOKS = [
    Hook(_MODULE, "AsyncRolloutWorker.start", start_worker),
    Hook(_MODULE, "AsyncRolloutLoop._run", run_worker),
    Hook(_MODULE, "AsyncRolloutLoop.generate_one_turn", generate),
    Hook(_MODULE, "aiohttp.ClientSession._prepare_headers", post),
    Hook(_MODULE, "AsyncRolloutLoop._execute_tool_calls", tool_calls),
    Hook(_MODULE, "AsyncRolloutLoop._calculate_rewards", calculate_rewards),
    Hook(_MODULE, "AsyncGRPOTrainer._sync_weight", sync_weights),
]
