"""Hooks the training libraries, and tells the recorder what they do.

Each library has a file with a table, HOOKS, which drives both patching and undoing.
"""

import importlib
from types import ModuleType

from otel_train.faults import contained
from otel_train.integrations import patching
from otel_train.integrations.imports import when_imported
from otel_train.tracing import dynamo

# The files load with the library that they all need. Their hooks then wait for their own modules.
_FILES = {
    "torch": (
        *("torch.modules", "torch.data", "torch.loop", "torch.distributed", "torch.pipelining", "torch.tools"),
        *("torch.saving", "torch.groups", "torch.memory.errors"),
        *("trainers.accelerate", "trainers.deepspeed", "trainers.lightning", "trainers.transformers"),
        "trainers.torchtune",
        *("rl.trl", "rl.trl_async", "rl.verl", "rl.vllm", "rl.swift"),
    ),
    "huggingface_hub": ("stages",),
    "ray": ("ray.remote_calls",),
}


def install() -> None:
    if patching.begin():
        for library in _FILES:
            when_imported(library, patching.while_installed(_load))


def uninstall() -> None:
    patching.undo()


def _load(library: ModuleType) -> None:
    dynamo.mark_all()
    for name in _FILES[library.__name__]:
        with contained(f"Instrumenting {name}"):
            file = importlib.import_module(f"{__name__}.{name}")
            for hook in file.HOOKS:
                patching.apply_on_import(hook)
            if hasattr(file, "install"):
                file.install()
            if hasattr(file, "methods_of"):
                importlib.import_module(f"{__name__}.trainers.adapters").register(file.methods_of)
