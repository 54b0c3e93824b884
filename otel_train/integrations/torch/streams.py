"""Times the waits where compute joins a side stream, which is what sharded training's collectives cost.

A join returns at once on the host, so only the device's events around it can time it.
"""

import inspect

from otel_train import names
from otel_train.integrations import patching
from otel_train.integrations.hooks import Around, Call
from otel_train.integrations.torch import training
from otel_train.tracing.recorder import Recorder
from otel_train.tracing.span import Span


def watch_joins(recorder: Recorder) -> None:
    """Hook the methods that join streams. Call it once a collective has gone to a side stream.

    Until then, a join is for some copy, and is left alone.
    """
    module = recorder.timing.device.module
    for kind, name, hook in (
        ("Stream", "wait_event", stream_waits),
        ("Stream", "wait_stream", stream_waits),
        ("Stream", "synchronize", host_waits_for_stream),
        ("Event", "wait", event_holds),
    ):
        if inspect.isfunction(getattr(getattr(module, kind, None), name, None)):
            patching.patch(getattr(module, kind), name, hook)
    if inspect.isroutine(module.synchronize):
        patching.patch(module, "synchronize", host_waits_for_device)


def _join(recorder: Recorder) -> Around:
    outer = recorder.current()
    is_timed = recorder.timing.device.clock is not None and recorder.on_training_thread()
    if is_timed and outer is not None and outer.phase != names.WAIT:
        training.current.parallelism.sees_joins = True
        with Span(names.WAIT, "stream"):
            yield


def stream_waits(recorder: Recorder, call: Call) -> Around:
    """Time the compute stream's wait for another. Side streams wait by the same methods, and are left out."""
    if recorder.timing.device.is_compute(call.instance):
        yield from _join(recorder)


def event_holds(recorder: Recorder, call: Call) -> Around:
    if recorder.timing.device.is_compute(call.get(1, "stream")):
        yield from _join(recorder)


def host_waits_for_stream(recorder: Recorder, call: Call) -> Around:
    """Time the host's wait for a side stream, as with offload. The span shows how long compute had nothing to do."""
    if not recorder.timing.device.is_compute(call.instance):
        yield from _join(recorder)


def host_waits_for_device(recorder: Recorder, call: Call) -> Around:
    """Time the host's wait for all streams, with which ZeRO ends backward. The span begins once compute is done."""
    yield from _join(recorder)
