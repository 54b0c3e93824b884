"""Switches tracing on and off. Until it is on, nothing heavy is imported."""

import atexit
import os
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from otel_train import faults, settings
from otel_train.tracing import current

if TYPE_CHECKING:
    from otel_train.tracing.recorder import Recorder

_lock = threading.RLock()
_keywords: dict[str, object] = {}
_provider: Any = None
_registered = False
_recorder: "Recorder | None" = None  # As in `current`, but a fork does not clear it.
_inherited: list["Recorder"] = []  # A parent's, kept for good: freeing its timing events would touch the device.


def instrument(*, tracer_provider: Any = None, **keywords: object) -> None:
    """Switch tracing on. Each OTEL_TRAIN_* setting is a keyword, in lower case: `timing="sync"`.

    With `tracer_provider`, spans go through it instead of our own OTLP exporter. Calling this again with
    other settings starts a new run, and otherwise does nothing.

    Raises ValueError for a bad value, here or in the environment, and TypeError for an unknown keyword.
    """
    if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
        raise TypeError(f"tracer_provider must be a TracerProvider, not a {type(tracer_provider).__name__}.")
    _start(keywords, tracer_provider, strict=True)


def uninstrument() -> None:
    """Finish the run, and restore everything that was patched."""
    global _provider
    current.after_fork()
    with _lock:
        if _recorder is not None:
            from otel_train import integrations

            integrations.uninstall()
            _stop()
        _keywords.clear()
        _provider = None


def load_ipython_extension(shell: object) -> None:
    """Switch tracing on for `%load_ext otel_train`. A notebook sets OTEL_TRAIN too late for Python to read it."""
    instrument()


def unload_ipython_extension(shell: object) -> None:
    uninstrument()


def instrument_from_environment() -> None:
    if not _registered and settings.switched_on():
        _start({}, None, strict=False)


class Instrumentor:
    """The entry point for `opentelemetry-instrument`, which has set up the global provider if a distro is installed."""

    def instrument(self, *, tracer_provider: Any = None, **_: object) -> None:
        with faults.contained("Switching tracing on"):
            from opentelemetry import trace

            provider = tracer_provider or trace.get_tracer_provider()
            _start({}, provider if hasattr(provider, "add_span_processor") else None, strict=False)

    def uninstrument(self, **_: object) -> None:
        uninstrument()


def _start(keywords: dict[str, object], provider: Any, *, strict: bool) -> None:
    global _provider
    current.after_fork()
    with _lock:
        chosen = settings.load(_keywords | keywords, strict=strict)
        provider = provider or _provider
        unchanged = _recorder is not None and _recorder.settings == chosen and provider is _provider
        if unchanged or settings.sdk_disabled():
            return
        _keywords.update(keywords)
        _provider = provider

        from otel_train import integrations
        from otel_train.tracing.recorder import Recorder

        _stop()
        _put_in_force(Recorder(chosen, provider, is_first=not _registered))
        _register()
        integrations.install()


def _put_in_force(recorder: "Recorder | None") -> None:
    global _recorder
    _recorder = current.recorder = recorder


def _stop(error: BaseException | None = None, *, is_exit: bool = False) -> None:
    recorder = current.recorder
    if recorder is not None:
        from otel_train.tape.errors import failure_of

        failure = None
        with faults.contained("Reading the error"):
            failure = failure_of(error, is_fatal=True)
        _put_in_force(None)
        with faults.contained("Finishing the run"):
            recorder.shutdown(failure, is_exit=is_exit)


def _exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or uncaught
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__ or error  # torch's own launcher of processes answers an exception with sys.exit(1).
    _stop(error, is_exit=True)


def _register() -> None:
    """Arrange for the run to be finished at exit, and for a forked child to drop its parent's recorder."""
    global _registered
    from multiprocessing import util

    from otel_train import garbage

    if not _registered:
        atexit.register(garbage.settle_collections)
    # Last in, first out: ours runs before the application's provider shuts down.
    atexit.unregister(_exit)
    atexit.register(_exit)
    # In a child of multiprocessing, only its finalizers see the error. A forked one first drops those it inherits.
    util.Finalize(None, _exit, exitpriority=0)
    if not _registered:
        _registered = True
        util.register_after_fork(_exit, lambda _: util.Finalize(None, _exit, exitpriority=0))
        # Python discards what a signal's handler raises inside a fork hook, so this one has no Python code.
        os.register_at_fork(after_in_child=partial(vars(current).update, recorder=None, after_fork=_after_fork))


def _after_fork() -> "Recorder | None":
    """Give a forked child a recorder of its own, and return it. It starts nothing unless the child trains."""
    global _lock
    current.after_fork, _lock = current.nothing, threading.RLock()
    if (inherited := _recorder) is not None:
        _inherited.append(inherited)
        _put_in_force(None)
        with faults.contained("Resetting after a fork"):
            inherited.abandon()
            _put_in_force(type(inherited)(inherited.settings, _provider, is_forked=True))
    return _recorder
