"""The public functions. Spans and steps do nothing with tracing off, or inside compiled code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from otel_train import faults
from otel_train.tracing import current
from otel_train.tracing.dynamo import compiling, never_compiled, stand_in
from otel_train.tracing.span import Span, Step

if TYPE_CHECKING:
    from otel_train.views.result import Run


@never_compiled
def span(phase: str, target: str | None = None, *, attributes: Mapping[str, object] | None = None) -> Span:
    """Return a span named `<phase> <target>`. It is a context manager, and a decorator of plain and async functions."""
    if compiling():
        return cast(Span, stand_in())
    return Span(phase, target, attributes)


@never_compiled
def step(number: int | None = None) -> Span:
    """Return a span that marks one optimizer step, as one trace. Once it is used, steps are no longer detected."""
    if compiling():
        return cast(Span, stand_in())
    return Step(number)


def flush(timeout: float = 10.0) -> bool:
    """Wait up to `timeout` seconds for finished spans to be written and sent, and say whether they were."""
    if current.recorder is None:
        return True
    with faults.contained("Flushing"):
        return bool(current.recorder.flush(timeout))
    return False


def latest() -> dict[str, Any] | None:
    """Return this process's last finished step, like a row of `read().steps`, or None before there is one."""
    with faults.contained("Reading the latest step"):
        if current.recorder is not None and (steps := current.recorder.session.background.finished_steps()):
            from otel_train.record.rows import row_of

            return row_of(steps[-1:])
    return None


def read(path: str | os.PathLike[str] | None = None) -> "Run":
    """Return a run's figures, from its folder, its id or a Collector's file.

    The default is the newest run in OTEL_TRAIN_DIR. Raises ValueError, with the cause, if there is no such run or it
    cannot be read.
    """
    from otel_train.views import result

    return result.read(None if path is None else Path(path).expanduser())
