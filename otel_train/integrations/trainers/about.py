"""Picks the trainer's settings that are recorded: a fixed list of those that bear on speed, and no free text."""

from collections.abc import Mapping
from typing import Any

from otel_train import names
from otel_train.privacy import public_path
from otel_train.record.spans import Attributes

_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "accumulate_grad_batches", "max_length"),
    *("gradient_checkpointing", "bf16", "fp16", "tf32", "torch_compile", "use_liger_kernel", "activation_offloading"),
    *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
    *(
        "group_by_length",
        "packing",
        "padding_free",
        "pad_to_multiple_of",
        "ddp_find_unused_parameters",
        "torch_empty_cache_steps",
    ),
    *("logging_steps", "log_every_n_steps", "eval_steps", "val_check_interval", "save_steps"),
    *(
        "num_generations",
        "max_completion_length",
        "max_prompt_length",
        "steps_per_generation",
        "num_iterations",
        "beta",
    ),
    *("use_vllm", "vllm_tensor_parallel_size", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"),
)
_CHOICES = {
    "train_sampling_strategy": ("random", "sequential", "group_by_length", "batch_rebalance"),
    "packing_strategy": ("bfd", "bfd_split", "wrapped"),
    "vllm_mode": ("server", "colocate"),
}


def describe(options: Mapping[str, Any], run_name: object = None) -> Attributes:
    settings = {name: options[name] for name in _SETTINGS if type(options.get(name)) in (bool, int, float)}
    for name, choices in _CHOICES.items():
        if type(options.get(name)) is str and options[name] in choices:
            settings[name] = options[name]
    about = {names.CONFIG_PREFIX + name: value for name, value in settings.items()}
    if unset := [name for name in _SETTINGS if name in options and options[name] is None]:
        about[names.UNSET] = unset
    return about | ({names.RUN_NAME: public_path(run_name)[:200]} if type(run_name) is str and run_name else {})
