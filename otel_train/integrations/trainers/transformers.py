"""Hooks for Transformers: the Trainer, with every subclass of it, and `generate`."""

import gc
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from otel_train import names
from otel_train.counting import measures, tokens
from otel_train.counting.models import model_of, note_transformers_model
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, detail, once, phase
from otel_train.integrations.patching import Hook
from otel_train.integrations.torch import training
from otel_train.integrations.torch.memory.errors import accountant
from otel_train.integrations.torch.saving import load_checkpoint
from otel_train.integrations.torch.state import thread, unobserved
from otel_train.integrations.trainers import about, adapters, callbacks
from otel_train.integrations.trainers.adapters import Method
from otel_train.passive import LIBRARIES, contents, entries, fields, library_attribute, owner_of, package_of
from otel_train.record.spans import Attributes
from otel_train.tracing.recorder import Recorder

# Options of `generate`, each with the value at which decoding is the plain kind that we can count.
_ONE_PASS_A_TOKEN = {
    "use_cache": True,
    "num_beams": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "custom_generate")),
}
_DEFAULT_LENGTH = 20


def _hook_trainer(recorder: Recorder, trainer: Any) -> AbstractContextManager[None]:
    """Hook the trainer's own class, and return a context in which ranks share batches as the trainer has them do."""
    expected = adapters.hook(trainer, _METHODS)
    training.current.awaited_hooks = set(expected if recorder.steps.trainers else ())
    if (device := library_attribute(trainer.args, "device")) is not None:
        recorder.use_device(device)
    patching.patch_overrides(
        type(trainer), [(name, hook) for name, hook in _SIZES.items() if _overrides(trainer, name)]
    )
    tensor, context, sequence = (library_attribute(trainer, name, lambda: 1)() for name in _SIZES)
    return training.current.parallelism.of_trainer(tensor, splits_sequences=context > 1 or sequence > 1)


def _overrides(trainer: Any, method: str) -> bool:
    """Return whether the method is the user's own. We may not call it then, and wait for the trainer to."""
    return package_of(owner_of(type(trainer), method)) not in ("", *LIBRARIES)


def tensor_ranks(recorder: Recorder, call: Call) -> Around:
    size = yield
    if recorder.steps.trainers:
        training.current.parallelism.batch_ranks = size


def sequence_ranks(recorder: Recorder, call: Call) -> Around:
    size = yield
    if recorder.steps.trainers:
        training.current.parallelism.splits_sequences |= size > 1


_SIZES = {"get_tp_size": tensor_ranks, "get_cp_size": sequence_ranks, "get_sp_size": sequence_ranks}


def train(recorder: Recorder, call: Call) -> Around:
    trainer = call.instance
    callbacks.trace(trainer.callback_handler.callbacks)
    options = trainer.args
    name = None if options.run_name == options.output_dir else options.run_name  # Some versions fill it with that path.
    described = about.describe(vars(options), name)
    with training.led_by_trainer(recorder, options.output_dir, described), _hook_trainer(recorder, trainer):
        yield


def restore(recorder: Recorder, call: Call) -> Around:
    if call.get(1, "checkpoint") or call.kwargs.get("resume_from_checkpoint"):
        yield from load_checkpoint(recorder, call)


def evaluate(recorder: Recorder, call: Call) -> Around:
    met = nullcontext() if recorder.steps.trainers else _hook_trainer(recorder, call.instance)
    with met, once(recorder, names.EVAL):
        yield


def batch_samples(recorder: Recorder, call: Call) -> Around:
    if call.outer is None:
        recorder.steps.begin(call.instance.state.global_step + 1)
    if not recorder.steps.skips_detail:
        with once(recorder, names.DATA):
            yield


@detail
def compute_loss(recorder: Recorder, call: Call) -> Around:
    if recorder.in_training():
        with once(recorder, names.FORWARD) as span:
            span.learns = torch.is_grad_enabled()
            yield


def log(recorder: Recorder, call: Call) -> Around:
    """Record the logging, and add our figures if it has a `loss`. An evaluation's log or the final summary has none."""
    logs = call.get(1, "logs")
    if "loss" in logs and (figures := training.current.log.figures(recorder)):
        call.set(1, "logs", logs | figures)
    if recorder.in_training():
        with once(recorder, names.LOG):
            yield
            training.current.log.name_run(recorder, call.instance.callback_handler.callbacks)


def training_begins(recorder: Recorder, call: Call) -> Around:
    recorder.steps.plan(fields(call.get(2, "state")).get("max_steps"))
    yield


def step_counted(recorder: Recorder, call: Call) -> Around:
    """Count an update when the trainer does, since some optimizers step where we cannot see, as inside backward."""
    recorder.steps.weights_updated()
    if training.current.awaited_hooks:
        adapters.mention_unused(recorder)
    yield


_METHODS = [
    Method("get_batch_samples", batch_samples, is_expected=True),
    Method("compute_loss", compute_loss),
    Method("log", log),
    Method("evaluate", evaluate),
    Method("_load_from_checkpoint", restore),
    Method("_load_optimizer_and_scheduler", restore),
    Method("_save_checkpoint", phase(names.CHECKPOINT)),
]


def model_made(recorder: Recorder, call: Call) -> Around:
    """Note the layers of a model that has just been built, copied or unpickled."""
    yield
    note_transformers_model(call.instance)


def install() -> None:
    """Find the models that were made before tracing was switched on."""
    if (base := fields(sys.modules.get("transformers.modeling_utils")).get("PreTrainedModel")) is not None:
        for found in gc.get_objects():
            if base in type(found).__mro__ and "_modules" in fields(found):
                note_transformers_model(found)


def generate(recorder: Recorder, call: Call) -> Around:
    if thread.is_unobserved:
        return  # An assistant model, or a model that generates inside its own forward.
    if (weight := model_of(call.instance).weight) is not None:
        recorder.use_device(weight.device, if_unknown=True)
    with once(recorder, names.GENERATE, "transformers") as span, unobserved():
        if (options := _options_of(call)).get("use_cache") is False:
            span.set_attribute(names.SETTING, names.NO_CACHE)
        if recorder.timing.device.allocator is not None and recorder.on_training_thread():
            _note_memory(recorder, call, options)
        output = yield
        if span.trace is not None and (measure := _measure_generation(call, options, output, span.trace.read)):
            span.measure(measure)


def _note_memory(recorder: Recorder, call: Call, options: dict[str, Any]) -> None:
    """Note how large the generation may grow, in case it runs out of memory."""
    memory, model = training.current.memory, model_of(call.instance)
    accountant.observe(recorder)
    workload = memory.workload_of(call, model, model.dtype() or "")
    copies = max(options.get("num_return_sequences", 1), options.get("num_beams", 1))
    if workload.is_tokens and not any(map(options.get, ("output_scores", "output_logits", "output_hidden_states"))):
        new = options.get("max_new_tokens")
        length = options.get("max_length", _DEFAULT_LENGTH) if new is None else workload.shape[1] + new
        memory.call_without_gradients(recorder, replace(workload, generates=(copies, length)))
    else:
        memory.call_without_gradients(recorder, replace(workload, shape=()))


def _options_of(call: Call) -> dict[str, Any]:
    """Return the options as `generate` finds them: in its keywords, or else the config it is given, or the model's."""
    configs = call.instance.generation_config, call.get(2, "generation_config")
    sources = [*(fields(config) for config in configs if config is not None), call.kwargs]
    return {name: value for source in sources for name, value in source.items() if value is not None}


def _measure_generation(
    call: Call, options: dict[str, Any], output: Any, read: measures.Read
) -> measures.Measure | None:
    module, given, option = call.instance, call.kwargs, options.get
    ids = next((v for v in (call.get(1, "inputs"), given.get("input_ids")) if torch.is_tensor(v)), None)
    prompt = given.get("inputs_embeds") if ids is None else ids
    sequences = entries(output).get("sequences", output)
    if prompt is None or (ids is not None and ids.is_floating_point()) or not torch.is_tensor(sequences):
        return None
    model = model_of(module)
    cost = model.doubt or measures.cost_for(model, given)
    for name, plain in _ONE_PASS_A_TOKEN.items():
        if option(name) not in (None, plain):
            cost = f"generation with this {name} is not one pass for each token"
    rows, columns = prompt.shape[:2]
    skipped = 0 if ids is None else columns  # The output starts with the prompt's ids, if there were any.
    if model.has_source:
        skipped = 1  # Or with the decoder's start token.
    late_tokens = read(sequences[:, skipped:])
    mask = given.get("attention_mask")
    pad = option("pad_token_id") if option("stop_strings") or contents(call.get(4, "stopping_criteria")) else None
    late_mask = read(mask) if mask is not None else None
    ends = option("eos_token_id")
    late_ends = read(ends) if torch.is_tensor(ends) else None
    common = {names.DTYPE: model.dtype(), names.PARAMETERS: model.parameters}
    cache_bytes = model.weight.dtype.itemsize

    def measure() -> Attributes:
        end_tokens = late_ends.get().ravel().tolist() if late_ends else _as_list(ends)
        completions, truncated = tokens.completion_lengths(late_tokens.get(), end_tokens, pad)
        prompts = tokens.lengths(rows, columns, late_mask.get() if late_mask else None, None)
        prompts = [length for length in prompts for _ in range(len(completions) // rows)]
        return common | measures.generation(
            cost, prompts, completions, truncated=truncated, cache_bytes=cache_bytes, has_source=model.has_source
        )

    return measure


def _as_list(token_ids: Any) -> list[int]:
    if token_ids is None:
        return []
    return list(token_ids) if isinstance(token_ids, list | tuple) else [token_ids]


def generate_batch(recorder: Recorder, call: Call) -> Around:
    with once(recorder, names.GENERATE, "transformers") as span:
        results = yield
        model, config = (model_of(call.instance), call.get(2, "generation_config") or call.instance.generation_config)
        pairs = [(result.prompt_ids, result.generated_tokens) for result in results.values()]
        ends = _as_list(config.eos_token_id)
        truncated = sum(completion[-1] not in ends for _, completion in pairs if completion)
        cost = model.doubt or model.cost()
        span.measure(measures.of_token_lists(cost, pairs, {names.DTYPE: model.dtype()}, truncated=truncated))


HOOKS = [
    Hook("transformers.trainer", "Trainer.train", train),
    Hook("transformers.trainer", "Trainer.evaluate", evaluate),
    Hook("transformers.trainer_callback", "CallbackHandler.on_train_begin", training_begins),
    Hook("transformers.trainer_callback", "CallbackHandler.on_step_end", step_counted),
    Hook("transformers.modeling_utils", "PreTrainedModel.post_init", model_made),
    Hook("transformers.modeling_utils", "PreTrainedModel.__setstate__", model_made),
    Hook("transformers.generation.utils", "GenerationMixin.generate", generate),
    Hook(
        "transformers.generation.continuous_batching.continuous_api",
        "ContinuousMixin.generate_batch",
        generate_batch,
        optional=True,
    ),
]
