"""Puts hooks around a library's functions, and takes them away again. hooks.py says what a hook is."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from otel_train import faults
from otel_train.integrations.hooks import HookFunction, wrap
from otel_train.integrations.imports import when_imported

_MISSING = object()
# (owner, name, what it had of its own, what we put there)
_patches: list[tuple[Any, str, Any, Any]] = []
_installation: object | None = None


class Hook(NamedTuple):
    """A hook and its hook point, which is a module and the dotted path of a function or method in it."""

    module: str
    path: str
    function: HookFunction
    optional: bool = False  # Only some supported versions have it.


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute of a module, class or closure cell until `undo`."""
    _patches.append((owner, name, _own(owner, name), replacement))
    if isinstance(owner, type) and isinstance(replacement, FunctionType):  # Pickle finds a function by these.
        replacement.__module__, replacement.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    setattr(owner, name, replacement)


def _own(owner: Any, name: str) -> Any:
    return getattr(owner, name) if isinstance(owner, CellType) else vars(owner).get(name, _MISSING)


def is_patched(owner: Any, name: str) -> bool:
    return any(patched is owner and attribute == name for patched, attribute, _, _ in _patches)


def patch(owner: Any, name: str, hook: HookFunction) -> None:
    if is_patched(owner, name):
        return
    if type(own := _own(owner, name)) in (classmethod, staticmethod):
        replace(owner, name, type(own)(wrap(own.__func__, hook)))
    else:
        replace(owner, name, wrap(getattr(owner, name), hook))


def _patch_function(module: ModuleType, name: str, hook: HookFunction) -> None:
    """Patch a module's function, beneath its decorator if it has one.

    It then stays the same object, which matters since Dynamo knows collectives by identity.
    """
    function = getattr(module, name)
    for cell in getattr(function, "__closure__", None) or ():
        if cell.cell_contents is getattr(function, "__wrapped__", _MISSING):
            patch(cell, "cell_contents", hook)
            return
    patch(module, name, hook)
    # Pickle finds a function by this, and the module that defines it may still hold the original.
    getattr(module, name).__module__ = module.__name__


def patch_overrides(kind: type, hooks: Iterable[tuple[str, HookFunction]]) -> None:
    """Patch each class that defines these methods, since an override need not call the one that it hides."""
    for name, hook in hooks:
        owners = [owner for owner in kind.__mro__ if inspect.isfunction(vars(owner).get(name))]
        for owner in owners:
            patch(owner, name, hook)
        if not owners:
            _warn_missing(f"{kind.__name__}.{name}")


def _warn_missing(hook_point: str) -> None:
    faults.missing.add(hook_point)
    faults.warn_once(
        hook_point,
        f"This version of the library has no {hook_point}, so its span is missing from the trace. "
        "`otel-train doctor` lists the versions that have been tested.",
    )


def apply(hook: Hook, module: Any) -> None:
    *parents, name = hook.path.split(".")
    try:
        owner = functools.reduce(getattr, parents, module)
        getattr(owner, name)
    except AttributeError:
        if not hook.optional:
            _warn_missing(f"{hook.module}.{hook.path}")
        return
    (_patch_function if inspect.ismodule(owner) else patch)(owner, name, hook.function)


def apply_on_import(hook: Hook) -> None:
    when_imported(hook.module, while_installed(functools.partial(apply, hook)))


def while_installed(callback: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return an import callback that does nothing once the hooks are removed, as it cannot be taken back."""
    installation = _installation

    def on_import(module: Any) -> None:
        if installation is _installation:
            with faults.contained(f"Instrumenting {module.__name__}"):
                callback(module)

    return on_import


def begin() -> bool:
    """Start an installation of the hooks and return True, or return False if they are in place already."""
    global _installation
    if _installation is not None:
        return False
    _installation = object()
    return True


undo_also: list[Callable[[], None]] = []


def undo() -> None:
    global _installation
    _installation = None
    faults.missing.clear()
    while undo_also:
        undo_also.pop()()
    while _patches:
        owner, name, original, ours = _patches.pop()
        # If somebody has wrapped ours in turn, it stays, and passes calls straight through.
        if _own(owner, name) is ours:
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block, so that nothing of ours stays on a user's object."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)
