"""Runs a hook around a call, such that no hook can affect the call.

A hook is a generator, `hook(recorder, call)`. The function runs at its one `yield`, exactly once, and its result or
exception arrives there. A hook that returns without yielding stands aside. It may yield a span that it has opened,
which is closed once the hook has ended. Whatever a hook raises becomes a warning, except for what a signal's handler
raises in the middle of one.
"""

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import Any

import msgspec

from otel_train import faults, names
from otel_train.assembly.stalls import SHORTEST
from otel_train.clock import clock
from otel_train.devices.clocks import excused
from otel_train.integrations.torch import state
from otel_train.passive import function_behind, is_async, named_like
from otel_train.phases import NON_TRAINING
from otel_train.tracing import context, current, dynamo
from otel_train.tracing.dynamo import never_compiled, pass_through
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span

Around = Generator[Any, Any, None]
HookFunction = Callable[[Recorder, "Call"], Around]

_STOOD_ASIDE = Span("")
_compiling = dynamo.compiling
_out_of_sight: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class Call(msgspec.Struct, eq=False):
    """One call of a hooked function. A hook may replace `args` and `kwargs` before the call, and `result` after it."""

    instance: Any  # The first argument, which for a method is `self`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    began: int
    outer: Span | None = None  # The span of the phase in which the call was made, if there is one.
    result: Any = None

    def get(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def set(self, index: int, name: str, value: Any) -> None:
        if index < len(self.args):
            self.args = (*self.args[:index], value, *self.args[index + 1 :])
        else:
            self.kwargs[name] = value


class Shortcut(msgspec.Struct, frozen=True):
    """Stands in for a hook in a step without detail, where even starting a generator costs too much.

    `takes` is given the call's arguments, and returns False if the hook must run after all. Otherwise it has done
    what is due before the call, and `ended` is then given the call's error, if it had one.
    Unlike a hook, it runs with the user's `__torch_function__` in force, and must switch that off to touch a tensor.
    """

    takes: Callable[[Recorder, tuple[Any, ...], dict[str, Any]], bool]
    ended: Callable[[Recorder, BaseException | None], None] | None = None

    def __call__(self, hook: HookFunction) -> HookFunction:
        """Make this the hook's shortcut."""
        never_compiled(self.takes)
        if self.ended is not None:
            never_compiled(self.ended)
        vars(hook)["shortcut"] = self
        return hook


def adapt_to(torch: ModuleType) -> None:
    """Keep hooks from running the `__torch_function__` of a user's tensor class or mode, as even `.shape` would.

    From now on torch is also asked directly whether it is compiling.
    """
    global _out_of_sight, _compiling
    _out_of_sight, _compiling = torch._C.DisableTorchFunction, never_compiled(torch.compiler.is_dynamo_compiling)


def detail(hook: HookFunction) -> HookFunction:
    """Mark a hook as one that is skipped in a step without detail."""
    vars(hook)["is_detail"] = True
    return hook


def wrap(function: Any, hook: HookFunction) -> Any:
    """Return the function with the hook around it. As a plain function, it binds, pickles and compiles as before."""
    is_detail = getattr(hook, "is_detail", False)
    shortcut: Any = getattr(hook, "shortcut", None)
    if (code_owner := function_behind(hook)) is not None:
        never_compiled(code_owner)

    @pass_through
    def traced(*args: Any, **kwargs: Any) -> Any:
        # Every step comes through here several times, so `_start` and the usual case of `_finish` are written out.
        if _compiling() or (recorder := current.recorder or current.after_fork()) is None:
            return function(*args, **kwargs)
        if is_detail and recorder.steps.skips_detail:
            return function(*args, **kwargs)
        began = clock.nanoseconds()  # The thread's CPU clock is a system call, which would add a quarter to the cost.
        try:
            is_taken = shortcut is not None and recorder.steps.is_bare and shortcut.takes(recorder, args, kwargs)
        except BaseException as error:
            is_taken = _contain_shortcut(error)
        if is_taken:
            try:
                recorder.session.hooks.nanoseconds += clock.nanoseconds() - began
                result = function(*args, **kwargs)
                if shortcut.ended is not None:
                    began = clock.nanoseconds()
                    shortcut.ended(recorder, None)
                    recorder.session.hooks.nanoseconds += clock.nanoseconds() - began
            except BaseException as error:
                if shortcut.ended is not None:
                    shortcut.ended(recorder, error)
                raise
            return result

        call = Call(args[0] if args else None, args, kwargs, began)
        del args, kwargs
        around, began = hook(recorder, call), call.began - excused.nanoseconds
        span: Span | None = _STOOD_ASIDE
        try:
            try:
                if recorder.backward is not None or context.OURS in context.variable.get():
                    call.outer = recorder.enclosing()
                with _out_of_sight():
                    span = next(around, _STOOD_ASIDE)
            except BaseException as error:
                _contain(error, around, call, recorder)
            if 0 < (spent := clock.nanoseconds() - excused.nanoseconds - began) < SHORTEST:
                recorder.session.hooks.nanoseconds += spent
            else:
                _charge(recorder, began)

            call.result = function(*call.args, **call.kwargs)

            if span is _STOOD_ASIDE:
                return call.result
            if recorder is not current.recorder:  # The call has forked, or switched tracing off.
                _finish(around, span, call, recorder, None)
                return call.result
            began = clock.nanoseconds() - excused.nanoseconds
            try:
                with _out_of_sight():
                    try:  # noqa: SIM105
                        around.send(call.result)
                    except StopIteration:
                        pass
                    if span is not None and span.recorder is not None:
                        recorder.close(span)
            except BaseException as error:
                _contain(error, around, call, recorder)
            if 0 < (spent := clock.nanoseconds() - excused.nanoseconds - began) < SHORTEST:
                recorder.session.hooks.nanoseconds += spent
            else:
                _charge(recorder, began)
        except BaseException as error:
            _finish(around, span, call, recorder, error)
            raise
        return call.result

    async def traced_async(*args: Any, **kwargs: Any) -> Any:
        if (recorder := current.recorder or current.after_fork()) is None:
            return await function(*args, **kwargs)
        call = Call(args[0] if args else None, args, kwargs, clock.nanoseconds())
        around = hook(recorder, call)
        span: Span | None = _STOOD_ASIDE
        try:
            span = _start(around, call, recorder)
            call.result = await function(*call.args, **call.kwargs)
            if span is not _STOOD_ASIDE:
                _finish(around, span, call, recorder, None)
        except BaseException as error:
            _finish(around, span, call, recorder, error)
            raise
        return call.result

    return named_like(function, traced_async if is_async(function) else traced)


@never_compiled
def _start(around: Around, call: Call, recorder: Recorder) -> Span | None:
    """Run the hook up to its `yield`, and return what it yields. Return _STOOD_ASIDE if it has ended or failed."""
    began = call.began - excused.nanoseconds
    try:
        call.outer = recorder.enclosing()
        with _out_of_sight():
            return next(around, _STOOD_ASIDE)
    except BaseException as error:
        _contain(error, around, call, recorder)
        return _STOOD_ASIDE
    finally:
        _charge(recorder, began)


@never_compiled
def _finish(around: Around, span: Span | None, call: Call, recorder: Recorder, error: BaseException | None) -> None:
    """Run the rest of the hook with the call's result or its error, and close the span that it has yielded."""
    began = clock.nanoseconds() - excused.nanoseconds
    frames = error.__traceback__ if error is not None else None
    try:
        if recorder is not current.recorder:
            current.after_fork()
        with _out_of_sight():
            if error is None:
                around.send(call.result)
            else:
                around.throw(error)
    except StopIteration:
        pass
    except BaseException as raised:
        # A generator turns a StopIteration that is thrown into it into a RuntimeError.
        if error is None or (error is not raised and error is not raised.__cause__):
            _contain(raised, around, call, recorder)
    finally:
        if error is not None:
            error.__traceback__ = frames
        if span is not None:
            span.__exit__(None, error, None)
        _charge(recorder, began)


@never_compiled
def _charge(recorder: Recorder, began: int) -> None:
    recorder.session.background.charge(clock.nanoseconds() - excused.nanoseconds - began)


@never_compiled
def _contain_shortcut(error: BaseException) -> bool:
    """Do for a shortcut what `_contain` does for a hook, and return False, since it has not taken the call."""
    if faults.is_interruption(error):
        state.thread.interrupted()
    faults.report("Tracing a step without detail", error)
    return False


@never_compiled
def _contain(error: BaseException, around: Around, call: Call, recorder: Recorder) -> None:
    """Warn of a hook's own error, or raise it again if a signal's handler raised it.

    A handler can strike between any two lines, so this also tidies up what the hook has left half done.
    """
    if not faults.is_interruption(error):
        faults.report(f"Tracing {around.__qualname__}", error)  # type: ignore[attr-defined]
        with faults.contained("Closing a span"):
            recorder.interrupted(call.began, None)
        return
    # A context manager that it left half entered must end now: in a finalizer, the next signal would be discarded.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == contextlib.__name__:
            frame.clear()
    state.thread.interrupted()
    recorder.interrupted(call.began, error)
    raise error


def inside(span: Span, block: Iterator[Any]) -> Iterator[Any]:
    """Run the generator behind a library's context manager in a span, which thus lasts as long as the user's block."""
    with span:
        yield from block


def once(recorder: Recorder, phase: str, target: str | None = None) -> contextlib.AbstractContextManager[Span]:
    """Return a new span, or the open one if it has this phase.

    Work thus gets one span, however many layers we patch.
    """
    outer = recorder.enclosing()
    return contextlib.nullcontext(outer) if outer and outer.phase == phase else Span(phase, target)


def phase(name: str, target: str | None = None, *, alone: bool = False) -> HookFunction:
    """Return a hook that only puts a span around the call. With `alone`, it does so outside training too."""

    def hook(recorder: Recorder, call: Call) -> Around:
        if alone or recorder.in_training():
            yield None if call.outer is not None and call.outer.phase == name else recorder.open(Span(name, target))

    hook.__qualname__ = names.span_name(name, target)
    return hook if name in NON_TRAINING else detail(hook)
