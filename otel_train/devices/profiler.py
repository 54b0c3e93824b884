"""One step's profile, from torch.profiler or from torch_npu's own, and its operators on the host."""

import os
import sys
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

from otel_train.clock import clock
from otel_train.settings import Settings

_TOP = 10


def is_running() -> bool:
    return bool(sys.modules["torch"]._C._autograd._profiler_enabled())


def annotation(name: str) -> Any:
    return sys.modules["torch"].profiler.record_function(name)


class Operator(NamedTuple):
    """One call of an operator on the host. Times are those of `clock.nanoseconds`."""

    name: str
    start: int
    end: int
    thread: int
    shapes: list[list[int]]
    values: list[Any]  # Of the arguments that are numbers, switches or lists of them.
    builds_graph: bool


class HostCapture:
    """Records the host's operators and their shapes. The device's activity is not asked for."""

    _MARK, _LOG_LEVEL = "otel_train", "KINETO_LOG_LEVEL"
    _MARKS = 4  # Readings, by which the profiler's times are put on our clock.

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def start(self) -> None:
        # torch's profiling library reads this once, and otherwise announces each start and stop on stderr.
        is_unset = self._LOG_LEVEL not in os.environ
        native = self._torch._C._autograd
        options = self._torch.autograd.profiler.profile(record_shapes=True, use_kineto=True)
        stages = methodcaller("__call__", options.config(), options.kineto_activities)
        try:
            os.environ.setdefault(self._LOG_LEVEL, "6")
            # With no Python between the two, a signal's handler cannot leave the profiler half started.
            list(map(stages, (native._prepare_profiler, native._enable_profiler)))
        finally:
            if is_unset:
                os.environ.pop(self._LOG_LEVEL, None)

    def _mark(self) -> int:
        with self._torch._C._profiler._RecordFunctionFast(self._MARK):
            return clock.nanoseconds()

    def stop(self) -> list[Operator] | None:
        """None if a signal's handler has kept it from starting, or has interrupted an earlier stop."""
        if not is_running():
            return None
        marked = [self._mark() for _ in range(self._MARKS)]
        events = self._torch._C._autograd._disable_profiler().events()
        marks = sorted(event.start_ns() for event in events if event.name() == self._MARK)
        # Our clock is read after each mark begins. The closest pair is the one that the scheduler has not come between.
        shift = min(ours - theirs for ours, theirs in zip(marked, marks[-self._MARKS :], strict=True))
        return [
            Operator(
                event.name(),
                event.start_ns() + shift,
                event.start_ns() + event.duration_ns() + shift,
                event.start_thread_id(),
                event.shapes(),
                event.concrete_inputs(),
                event.sequence_nr() >= 0,
            )
            for event in events
            if not event.is_user_annotation()
        ]


class Capture:
    """Warms up for `warmup` calls of `advance`, and then records until `finish`."""

    def __init__(self, kind: str, warmup: int, settings: Settings) -> None:
        api = sys.modules["torch"].profiler
        if kind == "npu":
            api = getattr(sys.modules.get("torch_npu"), "profiler", api)
        activities = [getattr(api.ProfilerActivity, name, None) for name in {"CPU", kind.upper()}]
        self.warmup = warmup
        self._profile = api.profile(
            activities=[activity for activity in activities if activity is not None],
            schedule=api.schedule(wait=0, warmup=warmup, active=1, repeat=1) if warmup else None,
            record_shapes=settings.profile_shapes,
            with_stack=settings.profile_stacks,
        )

    def start(self) -> None:
        self._profile.start()

    def advance(self) -> None:
        self.warmup -= 1
        self._profile.step()

    def finish(self, path: Path | None) -> list[str]:
        """Write the profile. Gives the top operators, each as "<seconds> <calls> <name>"."""
        self._profile.stop()
        if path is None:
            return []
        path.parent.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(path))
        if not hasattr(self._profile, "key_averages"):
            return []
        # An operator's row has its kernels' time, so their own rows would count it twice.
        rows = [row for row in self._profile.key_averages() if row.device_type.name == "CPU"]
        if on_device := [row for row in rows if row.self_device_time_total and not row.is_user_annotation]:
            rows, measure = on_device, "self_device_time_total"
        else:
            rows, measure = [row for row in rows if "::" in row.key], "self_cpu_time_total"
        rows.sort(key=lambda row: -getattr(row, measure))
        return [f"{getattr(row, measure) / 1e6:.6f} {row.count} {row.key[:100]}" for row in rows[:_TOP]]
