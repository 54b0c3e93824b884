"""NVIDIA's own Python binding, with the functions that reach the driver replaced, since we have no card."""

import threading
from types import SimpleNamespace

import pynvml

UUID = "0f3c9a52-7d1e-4b8a-9c44-5e2a61b7d0aa"
UTILIZATION, MILLIWATTS, MEGAHERTZ = 87, 412_500, 1410


def install(monkeypatch, device, *, reasons=0, lacks=()):
    """Give the simulated device a UUID that NVML knows. Return the set that gets the names of the calling threads."""
    handle, threads = object(), set()

    def find(uuid):
        if uuid != f"GPU-{UUID}":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return handle

    def answering(name, value):
        def query(given, *_):
            assert given is handle
            threads.add(threading.current_thread().name)
            if name in lacks:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        return query

    answers = {
        "nvmlDeviceGetUtilizationRates": pynvml.c_nvmlUtilization_t(gpu=UTILIZATION, memory=40),
        "nvmlDeviceGetPowerUsage": MILLIWATTS,
        "nvmlDeviceGetClockInfo": MEGAHERTZ,
        "nvmlDeviceGetCurrentClocksThrottleReasons": reasons,
    }
    for name, value in answers.items():
        monkeypatch.setattr(pynvml, name, answering(name, value))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", find)
    device.get_device_properties = lambda index: SimpleNamespace(uuid=UUID)
    return threads
