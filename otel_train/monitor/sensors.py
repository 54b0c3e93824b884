"""Reads an NVIDIA device's utilisation, power, clock and reasons for throttling, where nvidia-ml-py is installed.

NVML asks the driver and not the CUDA runtime, so it may be called from any thread, even during a graph's capture.
"""

import importlib
from collections import deque
from collections.abc import Callable
from typing import Any

from otel_train.clock import FOREVER, clock
from otel_train.monitor.thread import Monitor
from otel_train.record.sensors import Sensors, frequent_reasons, mean_of_known

_INTERVAL = 1.0  # Seconds. NVML takes its own samples over a sixth of that at the least.
_KEPT = 3600  # Readings.
_KEPT_BEFORE = 60 * 10**9  # Nanoseconds before a step. A draft of a later one may be built first.
# NVML's bits for what holds the clock down. Those for an idle device, and for clocks that were set, are left out.
_REASONS = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "heat",
    0x40: "heat",
    0x80: "power_brake",
}


class DeviceSensors:
    """Takes readings on a monitor's thread. The export thread sums up each step's with `between`.

    It is not the watchdog's thread, since NVML can block on a device that has failed, just when a hang is to be seen.
    """

    def __init__(self) -> None:
        self.uuid: str | None = None
        self._monitor = Monitor("sensors")
        self._nvml: Any = None
        self._handle: Any = None
        self._readings: deque[tuple[int, Sensors]] = deque(maxlen=_KEPT)

    def follow(self, uuid: str | None) -> None:
        """Read the device with this id from now on. Unlike its index, that is the same to CUDA and to NVML."""
        self.stop()
        self.uuid, self._handle, self._monitor = uuid, None, Monitor("sensors")
        if uuid is not None:
            self._monitor.watch("Reading the device's sensors", self._read)
            self._monitor.start()

    def stop(self) -> None:
        self._monitor.stop()

    @property
    def cpu_seconds(self) -> float:
        return self._monitor.cpu_seconds

    def _read(self) -> float:
        """Take a reading, and return the seconds until the next. Without NVML or this device in it, there is none."""
        if self._handle is None and not self._connect():
            return FOREVER
        nvml = self._nvml
        rates = self._ask(nvml.nvmlDeviceGetUtilizationRates)
        milliwatts = self._ask(nvml.nvmlDeviceGetPowerUsage)
        megahertz = self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        # Its newer name needs a driver from 2023, and every driver still has this one.
        bits = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        reading = Sensors(
            utilization=None if rates is None else rates.gpu / 100,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            clock_megahertz=megahertz,
            throttled=tuple(sorted({reason for bit, reason in _REASONS.items() if bits & bit})),
        )
        self._readings.append((clock.nanoseconds(), reading))
        return _INTERVAL

    def _connect(self) -> bool:
        try:
            self._nvml = importlib.import_module("pynvml")
        except ImportError:
            return False
        try:
            self._nvml.nvmlInit()  # It is counted, so the program's own nvmlShutdown() does not end ours.
            self._handle = self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.uuid}")
        except self._nvml.NVMLError:
            return False
        return True

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        """Return NVML's answer, or None if this device or this user cannot have it."""
        try:
            return query(self._handle, *arguments)
        except self._nvml.NVMLError:
            return None

    def between(self, start: int, end: int) -> Sensors | None:
        """Return the means of the readings in this time, with each reason that half of them had, or None."""
        while self._readings and self._readings[0][0] < start - _KEPT_BEFORE:
            self._readings.popleft()
        found = [reading for time, reading in self._readings.copy() if start <= time < end]
        if not found:
            return None
        return Sensors(
            _rounded_mean([reading.utilization for reading in found]),
            _rounded_mean([reading.power_watts for reading in found]),
            _rounded_mean([reading.clock_megahertz for reading in found]),
            tuple(frequent_reasons(found)),
        )


def _rounded_mean(figures: list[float | None]) -> float | None:
    return None if (mean := mean_of_known(figures)) is None else round(mean, 3)
