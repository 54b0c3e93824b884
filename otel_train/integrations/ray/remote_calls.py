"""Carries the step from a Ray caller to its tasks and actors, and has them flush before they are ended."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from otel_train import names
from otel_train.clock import clock
from otel_train.integrations.hooks import Around, Call, HookFunction, wrap
from otel_train.integrations.patching import Hook
from otel_train.integrations.ray import job
from otel_train.session import identity
from otel_train.signal_safe import Bell, WeakMap
from otel_train.tracing import current
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.remote_calls import Caller
from otel_train.tracing.span import Span

# Ray has each ordinary actor method take this keyword and drop it, whether or not its own tracing is on.
_KEYWORD, _OURS = "_ray_trace_ctx", "otel_train"
_MAX_RESULTS = 10_000
_PATIENCE = 2.0  # Seconds, for idle actors to write and send what they have.
_GRACE = 0.5  # For the workers that we cannot ask. At the interpreter's exit, Ray itself waits this long.

_worker = job.Worker()
_known_as: object = None
_actors: WeakMap[None] = WeakMap()  # The handles that this process has called.
_results: dict[bytes, str] = {}  # Which call each recent object reference is from.
_impatient_until = 0.0


def _is_rays_own(module: str) -> bool:
    return module.startswith("ray.")


# In the driver.


def connect(recorder: Recorder, call: Call) -> Around:
    ray, config = sys.modules["ray"], call.kwargs.get("job_config")
    if call.kwargs.get("mode") == ray.SCRIPT_MODE and config is not None:
        if not recorder.session.has_begun and identity.position()[1] == 1:
            recorder.session.update_identity(role=names.DRIVER)
        given = dict(config.runtime_env or {})
        ours = job.variables(recorder.session.start(), recorder.settings)
        variables = ours | dict(given.get("env_vars") or {}) | {job.VARIABLE: ours[job.VARIABLE]}
        config.set_runtime_env(given | {"env_vars": variables})
    yield


def shutdown(recorder: Recorder, call: Call) -> Around:
    ray = sys.modules["ray"]
    if ray.is_initialized() and ray._private.worker.global_worker.mode == ray.SCRIPT_MODE:
        _flush_actors(_actors)
        if _results and not call.kwargs.get("_exiting_interpreter"):
            clock.sleep(_GRACE)
        _actors.clear()
        _results.clear()
    yield


# In any caller.


def arguments(recorder: Recorder, call: Call) -> Around:
    """Add the caller's step to a remote call's keywords, if the callee is sure to take it."""
    if (caller := recorder.calls.caller()) and any(parameter.name == _KEYWORD for parameter in call.args[0]):
        kwargs = call.get(2, "kwargs")
        call.set(2, "kwargs", {**kwargs, _KEYWORD: {**(kwargs.get(_KEYWORD) or {}), _OURS: tuple(caller)}})
    yield


def _name_results(result: Any, name: str) -> None:
    for reference in result if isinstance(result, list) else [result]:
        if isinstance(reference, sys.modules["ray"].ObjectRef):
            if len(_results) >= _MAX_RESULTS:
                del _results[next(iter(_results))]
            _results[reference.binary()] = name


def task_called(recorder: Recorder, call: Call) -> Around:
    result = yield
    _name_results(result, call.instance._function_name.rpartition(".")[2])


def method_called(recorder: Recorder, call: Call) -> Around:
    result = yield
    kind = call.instance._ray_actor_creation_function_descriptor
    if not _is_rays_own(kind.module_name):
        _actors[call.instance] = None
    _name_results(result, f"{kind.class_name.rpartition('.')[2]}.{call.get(1, 'method_name')}")


def _waiting(position: int, keyword: str) -> HookFunction:
    def wait(recorder: Recorder, call: Call) -> Around:
        given = call.get(position, keyword)
        if recorder.steps.trace is not None and recorder.on_training_thread() and isinstance(given, list) and given:
            name = _results.get(given[0].binary()) if isinstance(given[0], sys.modules["ray"].ObjectRef) else None
            with Span(names.WAIT, name or "object", {names.FOR_CALL: True}):
                yield

    return wait


def kill(recorder: Recorder, call: Call) -> Around:
    actor = call.get(0, "actor")
    if isinstance(actor, sys.modules["ray"].actor.ActorHandle):
        _actors.pop(actor, None)
        _flush_actors([] if _is_rays_own(actor._ray_actor_creation_function_descriptor.module_name) else [actor])
    yield


def _flush_actors(actors: Iterable[Any]) -> None:
    """Ask the actors to flush, and wait a little for them.

    A busy one does not answer. After that, the actors that are ended in the next minute are hardly waited for.
    """
    global _impatient_until

    def finish(actor: object) -> None:
        """Flush in the actor. This is pickled by value, and must also run where we are not installed."""
        recorder = getattr(sys.modules.get("otel_train.tracing.current"), "recorder", None)
        if recorder is not None:
            recorder.calls.finish(1.5)

    answers = []
    for actor in actors:
        with contextlib.suppress(sys.modules["ray"].exceptions.RayError, AttributeError):
            answers.append(actor.__ray_call__.remote(finish).future())
    patience = _PATIENCE if clock.seconds() > _impatient_until else _PATIENCE / 100
    if not _all_arrive(answers, patience):
        _impatient_until = clock.seconds() + 60


def _all_arrive(answers: list[Any], seconds: float) -> bool:
    """Wait for these futures, and return whether all of them were done in time."""
    deadline, arrived = clock.seconds() + seconds, Bell()
    for answer in answers:
        answer.add_done_callback(lambda _: arrived.ring())
    while not all(answer.done() for answer in answers):
        if not arrived.wait_until(deadline):
            return False
    return True


# In a callee.


def _serve(recorder: Recorder, name: str, carried: dict[str, Any] | None) -> Around:
    _update_identity(recorder)
    given = (carried or {}).get(_OURS)
    with recorder.calls.serving(name, Caller(*given) if given else None):
        yield


def _update_identity(recorder: Recorder) -> None:
    global _known_as
    _worker.trains |= recorder.steps.trainings.has_optimizer
    if _worker.seen_as is None and not recorder.steps.has_led:
        _worker.note_work(recorder.phases_seen())
    if job.VARIABLE in os.environ and (facts := _worker.facts) != _known_as:
        _known_as = facts
        recorder.session.become_worker(_identify)


def _identify() -> Any:
    _worker.trains |= current.recorder is not None and current.recorder.steps.trainings.has_optimizer
    return _worker.identify()


def method(recorder: Recorder, call: Call) -> Around:
    """Wrap an actor's method so that its calls are recorded, as Ray makes the executor for it."""
    name, function = call.get(1, "method_name"), call.get(2, "method")

    def serve(recorder: Recorder, call: Call) -> Around:
        kind = type(call.instance)
        if name == "__init__":
            _worker.is_actor, _worker.name = True, kind.__name__
            _update_identity(recorder)
        elif not _is_rays_own(kind.__module__):
            yield from _serve(recorder, f"{kind.__name__}.{name}", call.kwargs.get(_KEYWORD))

    if getattr(function, "__ray_tracing_wrapped__", False) and not name.startswith("__ray"):
        call.set(2, "method", wrap(function, serve))
    yield


def as_task(function: Any, carried: dict[str, Any] | None) -> Any:
    """Return the function wrapped so that its call is recorded as a task, in the step that was `carried` here."""

    def serve(recorder: Recorder, call: Call) -> Around:
        _worker.name = _worker.name or function.__name__
        yield from _serve(recorder, function.__name__, carried)

    return wrap(function, serve)


def task(recorder: Recorder, call: Call) -> Around:
    """Make a task's function take our keyword, as actors' methods do already. It runs before the function is sent."""
    original, ray = call.args[0], sys.modules["ray"]
    function = yield
    is_plain = inspect.isfunction(original) and not inspect.isgeneratorfunction(original)
    is_sent = not ray._private.worker.global_worker.load_code_from_local
    if is_plain and is_sent and not _is_rays_own(original.__module__ or ""):
        call.result = _taking_the_keyword(function, passes_it_on=function is not original)


def _taking_the_keyword(function: Any, *, passes_it_on: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        """Run the task. This is pickled by value, and must also run where we are not installed."""
        carried = kwargs.get(_KEYWORD) if passes_it_on else kwargs.pop(_KEYWORD, None)
        here = sys.modules.get("otel_train.integrations.ray.remote_calls")
        return (here.as_task(function, carried) if here else function)(*args, **kwargs)

    keyword = inspect.Parameter(_KEYWORD, inspect.Parameter.KEYWORD_ONLY, default=None)
    helper = sys.modules["ray.util.tracing.tracing_helper"]
    vars(traced)["__signature__"] = helper._add_param_to_signature(function, keyword)
    return traced


# Ray Train, whose workers run the user's loop on a thread.


def train_thread(recorder: Recorder, call: Call) -> Around:
    def loop(recorder: Recorder, call: Call) -> Around:
        _worker.trains = True
        _update_identity(recorder)
        try:
            yield
        except BaseException as error:
            recorder.rest(error)
            raise
        recorder.rest()

    call.set(1, "target", wrap(call.get(1, "target"), loop))
    yield


def train_report(recorder: Recorder, call: Call) -> Around:
    """Record Ray Train's `report` as a checkpoint if it uploads one, and otherwise as a wait: it is a barrier."""
    if recorder.in_training():
        with Span(names.CHECKPOINT) if call.get(2, "checkpoint") else Span(names.WAIT, "report"):
            yield


_WORKER, _TRAIN = "ray._private.worker", "ray.train.v2._internal.execution"
HOOKS = [
    Hook(_WORKER, "connect", connect),
    Hook(_WORKER, "shutdown", shutdown),
    Hook(_WORKER, "kill", kill),
    Hook(_WORKER, "Worker.get_objects", _waiting(1, "object_refs")),
    Hook(_WORKER, "wait", _waiting(0, "ray_waitables")),
    Hook("ray._common.signature", "flatten_args", arguments),
    Hook("ray.remote_function", "_inject_tracing_into_function", task),
    Hook("ray.remote_function", "RemoteFunction._remote", task_called),
    Hook("ray.actor", "ActorHandle._actor_method_call", method_called),
    Hook("ray._private.function_manager", "FunctionActorManager._make_actor_method_executor", method),
    Hook(f"{_TRAIN}.worker_group.thread_runner", "ThreadRunner.run", train_thread),
    Hook(f"{_TRAIN}.train_fn_utils", "DistributedTrainFnUtils.report", train_report),
]
