"""The device that a process trains on."""

import importlib
import sys
from functools import partial
from typing import Any

from otel_train import settings
from otel_train.devices import backends, peaks
from otel_train.devices.allocator import Allocator
from otel_train.devices.clocks import DeviceClock, EventClock, Mark, SyncClock
from otel_train.faults import contained, report
from otel_train.settings import Settings


class Device:
    """A device, with its clock and peaks. Only the training thread may use it: another's query breaks graph capture."""

    def __init__(self, spec: str, chosen: Settings, name: str | None = None) -> None:
        self.type, _, index = spec.partition(":")
        self.name = self.type
        self.module = module = backends.module_of(self.type)
        self.clock: DeviceClock | None = None
        self.last_mark: Mark | None = None
        self.index = int(index) if index else None
        self._stream: Any = None
        self._capturing = getattr(module, "is_current_stream_capturing", bool)
        self.memory = partial(backends.memory, self.type, module, self.index)
        self.allocator = Allocator.of(module, self.index)
        self.memory_limit: int | None = None
        self.uuid: str | None = None
        units = None
        with contained("Asking the device its name"):
            self.name = (module is None and name) or backends.name_of(self.type, module, self.index)
            units, self.memory_limit, self.uuid = backends.properties_of(module, self.index)
        self.peaks = peaks.Peaks(self.name, units, chosen)
        self.timing = timing = backends.safest_timing(self.type, module, chosen.timing)
        if timing == "events":
            self.clock = EventClock(module.Event, None, is_costly_to_read=self.type == "npu")
        elif timing == "sync":
            self.clock = SyncClock(self._synchronize)

    def serves(self, spec: str) -> bool:
        """Return whether `spec` names this device. Return False if its backend was initialised after this was made."""
        kind, _, index = spec.partition(":")
        same = kind == self.type and (not index or self.index in (None, int(index)))
        return same and (self.module is not None or backends.module_of(kind) is None)

    def place(self) -> Any:
        """Return the torch.device of its tensors, or the CPU for a backend that torch does not know by name."""
        torch = sys.modules["torch"]
        try:
            index = self.module.current_device() if self.index is None and self.type == "cuda" else self.index
            return torch.device(self.type, index)
        except RuntimeError:
            return torch.device(backends.CPU)

    def follow_stream(self) -> None:
        """Take the current stream for the compute stream."""
        if self.module is not None and not self._capturing():
            self._stream = self._current_stream()
            if isinstance(self.clock, EventClock):
                self.clock.stream = self._stream

    def on_side_stream(self) -> bool:
        return self._stream is not None and self._current_stream() != self._stream

    def is_compute(self, stream: Any) -> bool:
        """Return whether this is the compute stream. None stands for the current stream."""
        return not self.on_side_stream() if stream is None else bool(stream == self._stream)

    def _current_stream(self) -> Any:
        current = getattr(self.module, "current_stream", None)
        return current and (current() if self.index is None else current(self.index))

    def _synchronize(self) -> None:
        # A device-wide sync would also wait for collectives on other streams, and book that as work.
        (self._stream if hasattr(self._stream, "synchronize") else self.module).synchronize()

    def capturing(self) -> bool:
        try:
            return bool(self._capturing())
        except Exception as error:
            self._give_up(error)
            return False

    def mark(self) -> Mark | None:
        """Return a mark for this point in the device's queue, or None where only the host's clock can be had."""
        if self.clock is None:
            return None
        try:
            if self._capturing():
                return None
            self.clock.poll()
            self.last_mark = self.clock.mark()
            return self.last_mark
        except Exception as error:
            self._give_up(error)
            return None

    def poll(self, last: Mark | None) -> None:
        """Read the marks that are done. `last` is the final one of a trace that waits for its times."""
        try:
            if self.clock is not None:
                self.clock.poll(last)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        report("Device timing", error)
        self.clock = self.last_mark = None
        self._capturing = bool


def describe_present() -> str:
    """Return a line for `doctor` about this machine's device. Unlike tracing, it initialises the accelerator."""
    torch = importlib.import_module("torch")
    kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else backends.CPU
    torch.empty(1, device=kind)
    device = Device(kind, settings.load())
    peak = device.peaks.flops_per_second(None)
    mfu = f"MFU against {peak / 1e12:g} TFLOP/s in 16 bits" if peak else "no MFU unless OTEL_TRAIN_PEAK_TFLOPS is set"
    return f"{kind} ({device.name}): {device.timing} timing, {mfu}."
