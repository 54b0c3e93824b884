"""Hooks for a vLLM engine in this process, and for TRL's ways of driving one."""

import contextlib
import copy
import statistics
import sys
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import torch
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_train import names
from otel_train.counting import measures
from otel_train.counting.flops import Cost
from otel_train.counting.layers import named_weights, size_of
from otel_train.counting.models import Model, model_of
from otel_train.devices import backends
from otel_train.faults import contained
from otel_train.integrations.hooks import Around, Call, once, phase
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch.memory import watch
from otel_train.integrations.torch.state import thread, unobserved
from otel_train.passive import contents
from otel_train.record.memory import Kind
from otel_train.record.spans import Attributes
from otel_train.signal_safe import WeakMap
from otel_train.tracing import context
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

_TIMES = {
    names.QUEUE_SECONDS: ("queued_ts", "scheduled_ts"),
    names.PREFILL_SECONDS: ("scheduled_ts", "first_token_ts"),
    names.DECODE_SECONDS: ("first_token_ts", "last_token_ts"),
}

_MEMORY_TAGS: tuple[Kind, ...] = "weights", "kv_cache"  # vLLM has the same names for them as we do.

_engines: WeakMap[tuple[Cost | str, Attributes]] = WeakMap()
# The span of each client's call that is under way: its requests leave from a thread pool, with no context.
_calls: WeakMap[Span] = WeakMap()


def _describe(config: Any) -> tuple[Cost | str, Attributes]:
    """Return the cost of the engine's model, or why there is none, and the attributes that describe the model.

    The engine's modules are fused, sharded and often in another process, so this reads a weightless twin.
    """
    from transformers import AutoModelForCausalLM

    dtype = {names.DTYPE: str(config.dtype).removeprefix("torch.")}
    if type(config.hf_config) not in AutoModelForCausalLM._model_mapping:
        return "Transformers has no model for this architecture", dtype
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(copy.deepcopy(config.hf_config)).to(config.dtype)
    model = Model(twin)
    cost = model.cost()
    if config.quantization and isinstance(cost, Cost):
        cost.weight_bytes, dtype = None, {names.DTYPE: str(config.quantization)}
    return cost, {**dtype, names.PARAMETERS: model.parameters}


def _note_device(recorder: Recorder) -> None:
    """Tell the recorder of the engine's device. If the engine has its own process, torch here knows nothing of it."""
    platform = sys.modules["vllm.platforms"].current_platform
    if not platform.is_cpu():
        name = None
        with contextlib.suppress(NotImplementedError):
            name = platform.get_device_name()
        recorder.use_device(platform.device_type, name, if_unknown=True)


def _describe_once(recorder: Recorder, engine: Any, config: Any) -> None:
    if engine not in _engines:
        _note_device(recorder)
        _engines[engine] = "the model's shape could not be read", {}
        with contained("Reading the vLLM model's shape"):
            _engines[engine] = _describe(config.model_config)


def generate(recorder: Recorder, call: Call) -> Around:
    llm = call.instance
    if thread.is_unobserved:
        return  # Some versions of chat call generate.
    _describe_once(recorder, llm, llm.llm_engine.vllm_config)
    with once(recorder, names.GENERATE, "vllm") as span, unobserved():
        requests = yield
        _measure(llm, requests, span)


def _measure(llm: Any, requests: Any, span: Span) -> None:
    config = llm.llm_engine.vllm_config
    cost, extra = _engines[llm]
    outputs = [(request, output) for request in requests for output in request.outputs]
    for key, (first, last) in _TIMES.items():
        stamps = [(getattr(r.metrics, first, 0), getattr(r.metrics, last, 0)) for r in requests]
        if stamps and all(start and end for start, end in stamps):
            span.set_attribute(key, statistics.fmean(end - start for start, end in stamps))
    # With more sequences than it runs at once, we cannot tell how often the engine read its weights.
    together = len(outputs) <= config.scheduler_config.max_num_seqs and config.cache_config.cache_dtype == "auto"
    span.measure(
        measures.of_token_lists(
            cost,
            [(request.prompt_token_ids or (), output.token_ids) for request, output in outputs],
            extra,
            truncated=sum(output.finish_reason == "length" for _, output in outputs),
            cache_bytes=config.model_config.dtype.itemsize if together else None,
            share=config.parallel_config.tensor_parallel_size * config.parallel_config.pipeline_parallel_size,
        )
    )


def sleep(recorder: Recorder, call: Call) -> Around:
    """Record an engine's going to sleep. From level 1 on it gives its memory back, and torch goes on counting that."""
    with once(recorder, names.SLEEP, "vllm"):
        yield
    if backends.vllm_may_sleep() and call.get(1, "level", 1) != 0:
        watch.asleep.update(_MEMORY_TAGS)


def wake_up(recorder: Recorder, call: Call) -> Around:
    with once(recorder, names.WAKE, "vllm"):
        yield
    watch.asleep.difference_update(contents(call.get(1, "tags")) or _MEMORY_TAGS)


def async_generate(recorder: Recorder, call: Call) -> Around:
    """Record one request to the async engine, whose `generate` is a generator of that request's outputs."""
    engine, kind = call.instance, getattr(call.get(2, "sampling_params"), "output_kind", None)
    _describe_once(recorder, engine, engine.vllm_config)
    request = _Request(engine, gives_deltas=getattr(kind, "name", "") == "DELTA")
    call.result = request.follow((yield))


class _Request:
    """One request to the async engine. It shares the device with others, and so has no bandwidth of its own."""

    def __init__(self, engine: Any, *, gives_deltas: bool) -> None:
        self._cost, self._extra = _engines[engine]
        parallel = engine.vllm_config.parallel_config
        self._share = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._gives_deltas = gives_deltas
        self._prompt = 0
        self._lengths: Counter[int] = Counter()
        self._truncated = 0

    async def follow(self, outputs: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
        with Span(names.GENERATE, "vllm") as span:
            context.detach(span)  # The caller's own code runs between the outputs.
            span.measure(self._measure)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    with contained("Counting a request's tokens"):
                        self._count(output)
                    if output.finished:
                        span.end()  # Callers often leave the generator unfinished at this point.
                    yield output

    def _count(self, output: Any) -> None:
        self._prompt = len(output.prompt_token_ids or ()) or self._prompt
        for new in output.outputs:
            self._lengths[new.index] = len(new.token_ids) + (self._lengths[new.index] if self._gives_deltas else 0)
            self._truncated += new.finish_reason == "length"

    def _measure(self) -> Attributes:
        lengths = list(self._lengths.values())
        prompts, truncated = [self._prompt] * len(lengths), min(self._truncated, len(lengths))
        counted = measures.generation(
            self._cost, prompts, lengths, truncated=truncated, cache_bytes=None, share=self._share
        )
        return self._extra | counted


def trl_generate(recorder: Recorder, call: Call) -> Around:
    """Record generation in TRL's server mode.

    Rank 0 asks for all, and each rank counts the completions that it gets.
    """
    generation = call.instance
    if generation.mode != "server":
        return
    with once(recorder, names.GENERATE, "vllm") as span:
        span.set_attribute(names.REMOTE, True)
        prompts, completions, *_ = yield
        model = model_of(generation.model)
        truncated = sum(len(completion) >= generation.max_completion_length for completion in completions)
        pairs = list(zip(prompts, completions, strict=True))
        span.measure(
            measures.of_token_lists(model.cost(), pairs, {names.PARAMETERS: model.parameters}, truncated=truncated)
        )


def weight_bytes(module: Any, *, adapters: bool = False) -> int:
    """Return the size of the module's LoRA adapters if `adapters`, and otherwise that of its other weights."""
    weights = (weight for name, weight in named_weights(module) if ("lora_" in name) == adapters)
    return sum(size_of(weight) * weight.element_size() for weight in weights)


def sync_weights(recorder: Recorder, call: Call) -> Around:
    with once(recorder, names.WEIGHT_SYNC) as span:
        span.set_attribute(names.SYNC_BYTES, weight_bytes(call.instance.model))
        yield


def trace_headers(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))  # type: ignore[arg-type]
    return headers


def client_call(recorder: Recorder, call: Call) -> Around:
    with once(recorder, names.GENERATE, "vllm") as span:
        span.set_attribute(names.REMOTE, True)
        _calls[call.instance] = span
        try:
            yield
        finally:
            _calls.pop(call.instance, None)


def client_request(recorder: Recorder, call: Call) -> Around:
    if (span := _calls.get(call.instance)) is not None:
        call.kwargs["headers"] = {**trace_headers(span), **(call.kwargs.get("headers") or {})}
    yield


HOOKS = [
    Hook("vllm.entrypoints.llm", "LLM.generate", generate),
    Hook("vllm.entrypoints.llm", "LLM.chat", generate),
    Hook("vllm.entrypoints.llm", "LLM.sleep", sleep),
    Hook("vllm.entrypoints.llm", "LLM.wake_up", wake_up),
    Hook("vllm.v1.engine.async_llm", "AsyncLLM.generate", async_generate),
    Hook("vllm.v1.engine.async_llm", "AsyncLLM.sleep", phase(names.SLEEP, "vllm", alone=True)),
    Hook("vllm.v1.engine.async_llm", "AsyncLLM.wake_up", phase(names.WAKE, "vllm", alone=True)),
    Hook("trl.generation.vllm_generation", "VLLMGeneration.generate", trl_generate),
    Hook("trl.generation.vllm_generation", "VLLMGeneration.sync_weights", sync_weights),
    Hook("trl.extras.vllm_client", "VLLMClient.generate", client_call),  # Before TRL 0.28.
    Hook("trl.generation.vllm_client", "VLLMClient.generate", client_call),
    Hook("trl.generation.vllm_client", "VLLMClient.chat", client_call),
    Hook("trl.generation.vllm_client", "VLLMClient._post", client_request, optional=True),
]
