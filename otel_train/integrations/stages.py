"""Hooks for the stages before a first step and after the last, and for the deeds that show a process to be a rank."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from otel_train import names
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, HookFunction, wrap
from otel_train.integrations.patching import Hook
from otel_train.tracing.recorder import Recorder

Errors = tuple[type[Exception], ...]

_ENGINES = ("vllm", "sglang")  # They load models and make process groups in order to serve.
# These ask the Hub for files that a model may not have. If one that it needs is absent, they raise their own error.
_ASK_FOR_OPTIONAL_FILES = ("transformers", "datasets")


def _is_called_from(*packages: str) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(type(module) is str and module.partition(".")[0] in packages for module in modules)


def is_for_an_engine() -> bool:
    """Return whether the call that is being hooked comes from an inference engine."""
    return _is_called_from(*_ENGINES)


def show_rank(recorder: Recorder) -> None:
    """Have the process recorded from its start, since it does what only a training does."""
    if recorder.session.outside.is_starting_here() and not is_for_an_engine():
        recorder.session.prove_rank()


def stage(
    name: str, function: str, *, shows_rank: bool = False, expected: Callable[[], Errors] = tuple
) -> HookFunction:
    """Return a hook that makes a call of this function a stage of the start-up.

    `expected` is asked, at each call, for the errors that would not mark the stage as failed.
    """

    def hook(recorder: Recorder, call: Call) -> Around:
        if recorder.session.outside.is_starting_here():
            if shows_rank:
                show_rank(recorder)
            with recorder.session.outside.stage(name, function, expected()), _progress_bars_heard():
                yield

    hook.__qualname__ = function
    return hook


def _absence_of_an_optional_file() -> Errors:
    """Return the Hub's error for a file that is absent, if the caller may only be asking whether it exists."""
    is_asking = _is_called_from(*_ASK_FOR_OPTIONAL_FILES)
    return (sys.modules["huggingface_hub.utils"].EntryNotFoundError,) if is_asking else ()


def _bar_updated(recorder: Recorder, call: Call) -> Around:
    recorder.made_progress()
    yield


@contextlib.contextmanager
def _progress_bars_heard() -> Iterator[None]:
    """Take each update of a progress bar for progress. The libraries update theirs even where they are hidden."""
    bar: Any = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    with patching.swapped(bar, "update", wrap(bar.update, _bar_updated)) if bar else contextlib.nullcontext():
        yield


def _hook(module: str, path: str, name: str, function: str, *, shows_rank: bool = True) -> Hook:
    return Hook(module, path, stage(name, function, shows_rank=shows_rank), optional=True)


# No public function is replaced. A program may hold it already, and `datasets` would give a map that uses it another
# fingerprint. So these are methods, or have a decorator beneath which the hook goes.
HOOKS = [
    Hook(
        "huggingface_hub.file_download",
        "hf_hub_download",
        stage(names.DOWNLOAD, "hf_hub_download", expected=_absence_of_an_optional_file),
        optional=True,
    ),
    _hook(
        "huggingface_hub._snapshot_download", "snapshot_download", names.DOWNLOAD, "snapshot_download", shows_rank=False
    ),
    _hook("transformers.modeling_utils", "PreTrainedModel.from_pretrained", names.LOAD_MODEL, "from_pretrained"),
    _hook("peft.peft_model", "PeftModel.from_pretrained", names.LOAD_MODEL, "from_pretrained"),
    *(
        _hook("datasets", f"DatasetBuilder.{method}", names.PREPARE_DATA, "datasets.load_dataset")
        for method in ("download_and_prepare", "as_dataset", "as_streaming_dataset")
    ),
    *(
        _hook("datasets", f"Dataset.{method}", names.PREPARE_DATA, f"datasets.{method}")
        for method in ("load_from_disk", "map", "filter", "save_to_disk")
    ),
]
