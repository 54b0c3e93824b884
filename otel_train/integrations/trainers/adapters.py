"""Hooks the methods of whichever subclass of Transformers' Trainer has begun to train.

Each file that supports some trainers has a function `methods_of(trainer)`. It goes by what the instance has, and never
by its class's name, so a renamed copy is traced like its original.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from otel_train import faults, names
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call, HookFunction
from otel_train.integrations.torch import training
from otel_train.passive import declares
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.recorder import Recorder


class Method(NamedTuple):
    """A method of a trainer, and the hook for it."""

    name: str
    hook: HookFunction
    is_optional: bool = False  # Only some of these trainers have it.
    is_expected: bool = False  # Each of them calls it in its first step.


Adapter = Callable[[Any], list[Method]]
_adapters: list[Adapter] = []


def register(adapter: Adapter) -> None:
    """Add a file's `methods_of`. It is asked before those that were added earlier, and so may be for a subclass."""
    if adapter not in _adapters:
        _adapters.insert(0, adapter)


def hook(trainer: Any, common: Iterable[Method]) -> list[str]:
    """Hook the `common` methods and those of the trainer's adapter, and return the ones that are expected to run."""
    own = next(filter(None, (adapter(trainer) for adapter in _adapters)), [])
    methods = [method for method in (*common, *own) if not method.is_optional or declares(trainer, method.name)]
    patching.patch_overrides(type(trainer), [(method.name, _noting_calls(method)) for method in methods])
    return [method.name for method in methods if method.is_expected and declares(trainer, method.name)]


def _noting_calls(method: Method) -> HookFunction:
    if not method.is_expected:
        return method.hook
    never_compiled(method.hook)

    @functools.wraps(method.hook)
    def noting(recorder: Recorder, call: Call) -> Around:
        training.current.awaited_hooks.discard(method.name)
        return method.hook(recorder, call)

    return noting


def mention_unused(recorder: Recorder) -> None:
    """Warn of the hooks that the first step should have run and has not, and record them for the report."""
    unused = sorted(training.current.awaited_hooks)
    training.current.awaited_hooks.clear()
    recorder.steps.describe({names.UNUSED: unused})
    faults.warn_once(
        f"unused {unused}",
        f"The trainer took its first step without calling {' or '.join(unused)}, so some spans are missing. Put "
        "`otel_train.span()` around the code that does that work.",
    )
