"""Hooks for TRL's rollouts, rewards, log-probabilities and tools. The rest of a step is the Trainer's."""

import sys
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch

from otel_train import names
from otel_train.counting import measures
from otel_train.counting.models import model_of, unwrap
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, inside, once, phase, wrap
from otel_train.integrations.imports import when_imported
from otel_train.integrations.patching import Hook, swapped
from otel_train.integrations.rl import rewards
from otel_train.integrations.torch import training
from otel_train.integrations.torch.modules import account
from otel_train.integrations.torch.state import unobserved
from otel_train.integrations.trainers.adapters import Method
from otel_train.passive import contents, declares, entries, is_async
from otel_train.phases import phase_named
from otel_train.signal_safe import WeakMap
from otel_train.supported import release
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

# What TRL itself profiles. The phases that the others stand for have better hook points.
_ENGINES = {
    "transformers.generate": "transformers",
    "transformers.generate_batch": "transformers",
    "vLLM.generate": "vllm",
}
_OWN_LABELS = (
    *("sync_weights", "_move_model_to_vllm", "compute_loss", "_prepare_inputs", "_calculate_rewards"),
    *("_get_per_token_logps", "_get_per_token_logps_and_entropies", "_get_last_hidden_state"),
)
_METRICS = {names.REWARD_TOTAL: "reward", names.EQUAL_REWARDS: "frac_reward_zero_std"}
_TOOL_TABLES = ("_sync_tool_dicts", "_async_tool_dicts", "_sync_tool_dict", "_async_tool_dict", "_tool_dict")


class _Scoring:
    """One round of rewards. TRL profiles each function under its name, the async ones after the others."""

    def __init__(self, trainer: Any) -> None:
        functions = trainer.reward_funcs
        known = rewards.of_trainer(trainer)
        order = sorted(range(len(functions)), key=lambda column: is_async(functions[column]))
        self._due = [(trainer.reward_func_names[column], column, known[column]) for column in order]
        self._functions = functions
        self.spans: dict[int, Span] = {}
        self.function: Any = None  # The one whose span was given out last.

    def span_for(self, label: str) -> Span | None:
        if not self._due or self._due[0][0] != label:
            return None
        _, column, known = self._due.pop(0)
        self.spans[column], self.function = known.span(), self._functions[column]
        return self.spans[column]


_scoring: ContextVar[_Scoring | None] = ContextVar("otel_train.scoring", default=None)
_preparing: ContextVar[ExitStack | None] = ContextVar("otel_train.preparing", default=None)
_uses_a_server = ContextVar("otel_train.uses_a_server", default=False)
_rollouts: WeakMap[dict[str, list[float]]] = WeakMap()  # The trainer's figures for each rollout of a step.
_profiled: dict[int, Span] = {}


def prepare_inputs(recorder: Recorder, call: Call) -> Around:
    """End the `advantages` span with this method, and put the rollout's reward figures on the step.

    What follows the rewards, advantages and the shuffling of the batch, has no method of its own to hook.
    """
    if _preparing.get() is None:
        _uses_a_server.set(getattr(call.instance, "vllm_mode", "server") == "server")
        with ExitStack() as rest:
            token, before = _preparing.set(rest), _logged(call.instance)
            try:
                yield
            finally:
                _preparing.reset(token)
        for attribute, values in _logged(call.instance).items():
            if len(values) > len(before[attribute]) and (step := recorder.steps.trace) is not None:
                so_far = _rollouts.setdefault(step, {}).setdefault(attribute, [])
                so_far.append(values[-1])
                step.root.set_attribute(attribute, sum(so_far) / len(so_far))


def _logged(trainer: Any) -> dict[str, list[float]]:
    """Return the trainer's own figures for each rollout since its last log, by our attribute for them."""
    return {attribute: list(trainer._metrics["train"].get(key, ())) for attribute, key in _METRICS.items()}


def calculate_rewards(recorder: Recorder, call: Call) -> Around:
    if _scoring.get() is not None:
        return
    if (rest := _preparing.get()) is not None:
        rest.close()  # A subclass may score more than once.
    scoring = _Scoring(call.instance)
    token = _scoring.set(scoring)
    try:
        gathered = yield
    finally:
        _scoring.reset(token)
    if (rest := _preparing.get()) is not None:
        rest.enter_context(Span(names.ADVANTAGES))
    # All ranks' rows, in order, with a column for each function and NaN for None.
    rows, rank = len(call.get(2, "prompts")), call.instance.accelerator.process_index
    if torch.is_tensor(gathered):
        rewards.measure_columns(scoring.spans, gathered[rank * rows : (rank + 1) * rows])
    if not scoring.spans and call.instance.reward_funcs:
        training.current.awaited_hooks.add("profiling_context")


def scoring_inline(recorder: Recorder, call: Call) -> Around:
    """Expect a round of rewards in this method. Before TRL 0.19, they have no method of their own."""
    token = _scoring.set(_Scoring(call.instance))
    try:
        yield
    finally:
        _scoring.reset(token)


def _span_for(recorder: Recorder, label: str) -> Span | None:
    """Return the span for a block that TRL profiles under this label, or None if another hook covers it."""
    if (scoring := _scoring.get()) is None and label in _OWN_LABELS:
        return None
    outer = recorder.enclosing()
    around = outer.phase if outer else None
    if scoring is not None and around != names.REWARD and (span := scoring.span_for(label)):
        return span
    if label in _ENGINES and around != names.GENERATE:
        is_remote = _ENGINES[label] == "vllm" and _uses_a_server.get()
        return Span(names.GENERATE, _ENGINES[label], {names.REMOTE: True} if is_remote else None)
    return None if label in (*_ENGINES, *_OWN_LABELS) else Span(label)


def _entering(recorder: Recorder, span: Span) -> None:
    if span.phase == names.REWARD and (scoring := _scoring.get()) is not None:
        recorder.entering(scoring.function)


def profiling_context(recorder: Recorder, call: Call) -> Around:
    """Put a span around a block that TRL profiles. Before TRL 0.27, the block runs inside this generator."""
    if (span := _span_for(recorder, call.get(1, "name"))) is not None:
        call.result = inside(span, (yield))
        _entering(recorder, span)


def profiling_enter(recorder: Recorder, call: Call) -> Around:
    yield
    name = call.instance.name
    owner, dot, label = name.partition(".")
    if (span := _span_for(recorder, label if dot and owner.isidentifier() else name)) is not None:
        _profiled[id(call.instance)] = span.__enter__()
        _entering(recorder, span)


def profiling_exit(recorder: Recorder, call: Call) -> Around:
    if (span := _profiled.pop(id(call.instance), None)) is not None:
        span.__exit__(*call.args[1:])
    yield


def logprobs(recorder: Recorder, call: Call) -> Around:
    """Record the scoring of the old policy or the reference. Inside the loss, the same method is the forward pass."""
    outer = recorder.enclosing()
    if outer is None or not phase_named(outer.phase).is_forward_pass:
        module = unwrap(call.get(1, "model"))
        is_reference = module is not unwrap(call.instance.model) or model_of(module).is_reference
        with Span(names.LOGPROBS, "reference" if is_reference else "old"):
            yield


def rollout(recorder: Recorder, call: Call) -> Around:
    trainer = call.instance
    if getattr(trainer, "rollout_func", None) is not None:
        function = trainer.rollout_func
        with swapped(trainer, "rollout_func", wrap(function, partial(_custom_rollout, trainer, function))):
            yield


def _custom_rollout(trainer: Any, function: Any, recorder: Recorder, call: Call) -> Around:
    """Record the user's rollout function as generation. Meanwhile the trainer holds the original, as if untraced."""
    with once(recorder, names.GENERATE, "rollout") as span, swapped(trainer, "rollout_func", function):
        output = entries((yield))
        if not span.measures:  # Whatever generated was no engine that we see.
            for attribute, key in ((names.INPUT_TOKENS, "prompt_ids"), (names.OUTPUT_TOKENS, "completion_ids")):
                span.set_attribute(attribute, _tokens_in(output.get(key)))


def _tokens_in(sequences: Any) -> int | None:
    """Return the number of tokens in these sequences, or None if only the user's own code could say."""
    rows = contents(sequences)
    return sum(map(len, rows)) if rows and {type(row) for row in rows} <= {list, tuple, torch.Tensor} else None


def traced_tools(tools: dict[str, Any]) -> dict[str, Any]:
    """Return the tools, each wrapped in a span.

    TRL swallows a tool's exception, so a span further out would miss it.
    """
    return {name: Span(names.TOOL, name)(tool) for name, tool in tools.items()}


def tool_calls(recorder: Recorder, call: Call) -> Around:
    with ExitStack() as swaps:
        for name in _TOOL_TABLES:
            if (tools := getattr(call.instance, name, None)) is not None:
                traced = list(map(traced_tools, tools)) if isinstance(tools, list) else traced_tools(tools)
                swaps.enter_context(swapped(call.instance, name, traced))
        yield


def hidden_states(recorder: Recorder, call: Call) -> Around:
    """Record and count a pass in distillation, which calls the backbone alone and applies the head in its loss."""
    model, ids, mask, kept = model_of(call.get(1, "unwrapped_model")), *call.args[2:5]
    is_student = unwrap(call.get(1, "unwrapped_model")) is unwrap(call.instance.model)
    with once(recorder, names.FORWARD if is_student else names.LOGPROBS) as span, unobserved():
        span.target = None if is_student else "teacher"
        output = yield
        if span.trace is not None and (state := model.state()) is not None:
            labels = (mask[:, -kept:] - 1) * 100
            inputs = {**call.kwargs, "attention_mask": mask, "shift_labels": labels, "fused_lm_head": True}
            account(recorder, span, measures.Pass(model, state, ids.shape, inputs, span.trace.read), output)


class _Seam(NamedTuple):
    """A method of the online trainers, with the releases of TRL that have it."""

    method: Method
    since: str = "0"
    before: str = "999"
    needs: str = "reward_funcs"  # The attribute of the trainers that have it.


_ONLINE = [
    _Seam(Method("_prepare_inputs", prepare_inputs)),
    _Seam(Method("_generate_and_score_completions", scoring_inline, is_expected=True), before="0.19"),
    _Seam(Method("_calculate_rewards", calculate_rewards, is_expected=True), since="0.19"),
    _Seam(Method("_get_per_token_logps", logprobs), before="0.20"),
    _Seam(Method("_get_per_token_logps_and_entropies", logprobs), since="0.20"),
    _Seam(Method("_move_model_to_vllm", phase(names.WEIGHT_SYNC)), before="0.28"),
    _Seam(Method("_generate", rollout), since="0.24", needs="rollout_func"),
    _Seam(Method("_tool_call_loop", tool_calls), since="0.26", needs="tools"),
]


def methods_of(trainer: Any) -> list[Method]:
    """Return the methods of a trainer that generates: for rewards as GRPO and RLOO do, or else to distil."""
    if "trl" not in sys.modules or not declares(trainer, "_generate_and_score_completions"):
        return []
    if not declares(trainer, "reward_funcs"):
        return [Method("_get_last_hidden_state", hidden_states, is_optional=True)]
    version = release(sys.modules["trl"].__version__)
    seams = (seam for seam in _ONLINE if release(seam.since) <= version < release(seam.before))
    return [seam.method for seam in seams if declares(trainer, seam.needs)]


def install() -> None:
    def hook_profiling(module: Any) -> None:
        hooks = [("ProfilingContext.__enter__", profiling_enter), ("ProfilingContext.__exit__", profiling_exit)]
        for path, hook in hooks if hasattr(module, "ProfilingContext") else [("profiling_context", profiling_context)]:
            patching.apply(Hook(module.__name__, path, hook), module)

    when_imported("trl.extras.profiling", patching.while_installed(hook_profiling))


HOOKS: list[Hook] = []
