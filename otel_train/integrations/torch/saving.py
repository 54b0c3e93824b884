"""Hooks for saving and loading checkpoints. With no span, a rank that saves would pass for a straggler."""

import contextlib
from collections.abc import Iterator
from typing import Any

from otel_train import names
from otel_train.integrations.hooks import Around, Call, HookFunction
from otel_train.integrations.patching import Hook
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span


def load_checkpoint(recorder: Recorder, call: Call) -> Around:
    outside, is_inner = recorder.session.outside, call.outer is not None and call.outer.phase == names.RESUME
    with outside.stage(names.LOAD_CHECKPOINT, "") if outside.is_starting_here() else contextlib.nullcontext():
        yield None if is_inner else recorder.open(Span(names.RESUME, "load"))


def _reading(function: str) -> HookFunction:
    """Return a hook for a function that reads tensors from a file. Inside another stage, it is part of that."""

    def hook(recorder: Recorder, call: Call) -> Around:
        if recorder.session.outside.is_between_stages():
            with recorder.session.outside.stage(names.LOAD_CHECKPOINT, function):
                yield

    return hook


def _saving(recorder: Recorder) -> contextlib.AbstractContextManager[object] | None:
    """Return what marks a save here: a span in training, and an ending after it.

    One inside another phase, or on a background thread, is no checkpoint.
    """
    if not recorder.in_training():
        return recorder.session.outside.ending(names.SAVE)
    return Span(names.CHECKPOINT) if recorder.on_training_thread() and recorder.enclosing() is None else None


def save(recorder: Recorder, call: Call) -> Around:
    if (saving := _saving(recorder)) is not None:
        with saving:
            yield


def last_save(recorder: Recorder, call: Call) -> Around:
    if not recorder.steps.trainers:
        with recorder.session.outside.ending(names.SAVE):
            yield


def open_archive(recorder: Recorder, call: Call) -> Around:
    """Keep a checkpoint span open until the file is closed: replacing an old file can take longer than writing."""
    if (saving := _saving(recorder)) is not None:
        with contextlib.ExitStack() as span:
            span.enter_context(saving)
            yield
            call.result = _ending(span.pop_all(), call.result)


@contextlib.contextmanager
def _ending(span: contextlib.ExitStack, archive: contextlib.AbstractContextManager[Any]) -> Iterator[Any]:
    with span, archive as writer:
        yield writer


HOOKS = [
    # Not torch.save itself: TorchScript knows that by identity, and pickling a tensor calls it.
    Hook("torch", "serialization._open_zipfile_writer", open_archive),
    Hook("torch.distributed.checkpoint", "save", save),
    Hook("torch.distributed.checkpoint", "async_save", save),
    Hook("safetensors.torch", "save_file", save),
    Hook("transformers.modeling_utils", "PreTrainedModel.save_pretrained", save),
    Hook("peft.peft_model", "PeftModel.save_pretrained", save),
    Hook("transformers.trainer", "Trainer.save_model", last_save),
    Hook("torch", "serialization._load", _reading("torch.load"), optional=True),
    Hook("torch.distributed.checkpoint", "load", _reading("torch.distributed.checkpoint.load")),
]
