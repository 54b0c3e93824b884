"""Checkpoints that a program writes itself. With no span, a rank that saves for all would pass for a straggler."""

from otel_train import names
from otel_train.integrations.patching import Around, Call, Hook
from otel_train.recording.recorder import Recorder
from otel_train.recording.span import Span


def save(recorder: Recorder, call: Call) -> Around:
    """What another phase saves is part of that phase, and a background thread holds up no step."""
    if recorder.in_training() and recorder.on_training_thread() and recorder.enclosing() is None:
        with Span(names.CHECKPOINT):
            yield


HOOKS = [
    # Not torch.save itself: TorchScript knows that by identity, and pickling a tensor calls it.
    Hook("torch", "serialization._save", save),
    Hook("torch.distributed.checkpoint", "save", save),
    Hook("torch.distributed.checkpoint", "async_save", save),
    Hook("safetensors.torch", "save_file", save),
    Hook("transformers.modeling_utils", "PreTrainedModel.save_pretrained", save),
    Hook("peft.peft_model", "PeftModel.save_pretrained", save),
]
