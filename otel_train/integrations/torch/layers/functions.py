"""Follows the functions that run between a model's call and backward, to see which one makes each autograd node.

No stack can show that, since a function whose nodes are slow may itself take no time. It is used only in a training
where such nodes have been seen to take much of a step, and then only in the steps whose modules are timed.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from otel_train import faults
from otel_train.clock import clock
from otel_train.monitor.stacks.places import is_anonymous
from otel_train.monitor.stacks.sources import source_of
from otel_train.tracing.dynamo import never_compiled

# Before Python 3.11, each event copies its frame's locals, which would keep the program's tensors alive.
IS_SAFE = sys.version_info >= (3, 11)
_MAX_EVENTS = 5_000


class FunctionWatch:
    """Hears of Python's calls and returns on the training thread, unless the program is listening to those itself."""

    def __init__(self, runs: Callable[[int, CodeType | None], bool]) -> None:
        """`runs` is told the time and each function that takes over, or None if that is no longer known."""
        self._runs = runs
        self._events = 0
        self._depth = 0  # Of the calls inside one that our own code has made, as to a backend's events.

    def start(self) -> None:
        if sys.getprofile() is None and self._events < _MAX_EVENTS:
            self._depth = 0
            sys.setprofile(self._hear)

    def stop(self) -> None:
        if getattr(sys.getprofile(), "__self__", None) is self:
            sys.setprofile(None)

    @never_compiled
    def _hear(self, frame: FrameType, event: str, argument: object) -> None:
        began, running = clock.nanoseconds(), frame.f_back if event == "return" else frame
        self._events += 1
        try:
            if self._events >= _MAX_EVENTS:
                self._runs(began, None)
                self.stop()
            elif self._depth:
                self._depth += (event == "call") - (event == "return")
            elif running is not None and _may_be_named(running.f_code):
                if event == "call" and frame.f_back and source_of(frame.f_back.f_code.co_filename).is_ours:
                    self._depth = 1
                elif not self._runs(began, running.f_code):
                    self.stop()
        except Exception as error:
            self.stop()
            faults.report("Following the functions before backward", error)


def _may_be_named(code: CodeType) -> bool:
    source = source_of(code.co_filename)
    return not (source.is_ours or source.is_standard or source.package == "torch" or is_anonymous(code))
