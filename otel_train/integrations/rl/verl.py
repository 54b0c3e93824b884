"""Hooks for verl. Its trainer leads the steps, and Ray carries them to its workers."""

from contextvars import ContextVar
from typing import Any

from otel_train import names
from otel_train.counting import measures
from otel_train.integrations.hooks import Around, Call, inside, phase
from otel_train.integrations.patching import Hook
from otel_train.integrations.trainers import about
from otel_train.passive import fields
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

# By the label of verl's own timer. Its other timers are for one sample, which has better hook points.
_PHASES = {
    "gen": (names.GENERATE, None),
    "reward": (names.REWARD, "model"),
    "old_log_prob": (names.LOGPROBS, "old"),
    "ref": (names.LOGPROBS, "reference"),
    "values": (names.LOGPROBS, "values"),
    "adv": (names.ADVANTAGES, None),
    "update_critic": (names.UPDATE, "critic"),
    "update_actor": (names.UPDATE, "actor"),
    "update_weights": (names.WEIGHT_SYNC, None),
    "save_checkpoint": (names.CHECKPOINT, None),
}
_trainer: ContextVar[Any] = ContextVar("otel_train.verl", default=None)


def fit(recorder: Recorder, call: Call) -> Around:
    token = _trainer.set(call.instance)
    try:
        options = call.instance.config.trainer
        with recorder.led_by_trainer(options.default_local_dir, about.describe({}, options.get("experiment_name"))):
            recorder.steps.plan(fields(call.instance).get("total_training_steps"))
            yield
    finally:
        _trainer.reset(token)


def timer(recorder: Recorder, call: Call) -> Around:
    """Begin a step or open a span for a block that verl times. The block runs inside this generator."""
    label, trainer = call.get(0, "name"), _trainer.get()
    if trainer is not None and label == "step":
        recorder.steps.begin(trainer.global_steps)
    elif trainer is not None and label in _PHASES:
        call.result = inside(Span(*_PHASES[label]), (yield))


def step(recorder: Recorder, call: Call) -> Around:
    yield
    recorder.steps.weights_updated()


def sample(recorder: Recorder, call: Call) -> Around:
    with recorder.calls.sample():
        yield


def turn(recorder: Recorder, call: Call) -> Around:
    """Record one turn of generation. Tool output is part of the next turn's prompt, so it never counts as generated."""
    if recorder.current() is not None:
        with Span(names.GENERATE, "turn", {names.REMOTE: True}) as span:
            output = yield
            counts = {names.INPUT_TOKENS: len(call.kwargs["prompt_ids"]), names.OUTPUT_TOKENS: len(output.token_ids)}
            span.set_attributes(counts | {names.SEQUENCES: 1})


def tool(recorder: Recorder, call: Call) -> Around:
    """Record a tool call. Its name is the model's own output, so it is kept only if there is such a tool."""
    if recorder.current() is not None:
        name = call.get(1, "tool_call").name
        tools = getattr(call.get(3, "agent_data"), "_active_tools", call.instance.tools)
        with Span(names.TOOL, name if name in tools else "(unknown)"):
            yield


def score(recorder: Recorder, call: Call) -> Around:
    """Record a sample's wait for its reward, and the score that it gets."""
    worker, output = call.instance, call.get(1, "outputs")[-1]
    if recorder.current() is not None and output.reward_score is None and worker.reward_loop_worker_handles is not None:
        with Span(names.REWARD, worker.config.reward.custom_reward_function.get("name") or "compute_score") as span:
            yield
            span.set_attributes(measures.rewards([output.reward_score], nan_is_none=False))


def reward_function(recorder: Recorder, call: Call) -> Around:
    """Record the reward function in the worker that runs it, which is where its stacks are sampled."""
    if recorder.current() is not None:
        with Span(names.REWARD, getattr(call.args[0], "__name__", None)):
            yield


_TRAINER, _LOOPS = "verl.trainer.ppo.v1.trainer_base", "verl.experimental.agent_loop"
HOOKS = [
    Hook("verl.utils.profiler.performance", "_timer", timer),
    Hook(_TRAINER, "PPOTrainer.fit", fit),
    Hook(_TRAINER, "PPOTrainer.step", step),
    Hook(_TRAINER, "PPOTrainer._next_train_batch", phase(names.DATA)),
    Hook(_TRAINER, "PPOTrainer._submit_batch_to_rollout", phase(names.GENERATE)),
    Hook(_TRAINER, "PPOTrainer._validate", phase(names.EVAL, alone=True)),
    Hook(_TRAINER, "PPOTrainer._compute_metrics", phase(names.LOG)),
    Hook(f"{_LOOPS}.agent_loop", "AgentLoopWorker._run_agent_loop", sample),
    Hook(f"{_LOOPS}.agent_loop", "AgentLoopWorker._compute_score", score),
    Hook(f"{_LOOPS}.tool_agent_loop", "ToolAgentLoop._call_tool", tool),
    Hook("verl.workers.rollout.llm_server", "LLMServerClient.generate", turn),
    Hook("verl.trainer.ppo.reward", "_call_with_kwargs", reward_function),
    Hook("verl.trainer.ppo.reward", "_call_with_kwargs_async", reward_function),
]
