"""An asynchronous accelerator, simulated: queued work runs later, so the host's clock sees none of it.

It keeps the package's time, and so serves on a manual clock and in real time alike.
"""

import threading
import time
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule

from otel_train.clock import clock


class Stream:
    def __init__(self, device):
        self._device, self._free_at = device, 0.0

    def submit(self, seconds=0.0, not_before=0.0):
        """Queue work that takes this long, and return the time at which it will be done."""
        self._device.threads.add(threading.get_ident())
        self._free_at = max(self._free_at, clock.seconds(), not_before) + seconds
        return self._free_at

    def synchronize(self):
        self._device.wait(self.submit())

    def wait_event(self, event):
        self.submit(not_before=event._done_at)

    def wait_stream(self, other):
        event = self._device.Event()
        event.record(other)
        self.wait_event(event)


class Simulated(_DummyBackendModule):
    """A torch device module."""

    Stream, kind = Stream, "npu"

    def __init__(self, name="Ascend910B3", speed=1.0):
        self.name = name
        self.host_waits = self.events = 0
        self.launches = 0
        self.drains = set()  # After how many launches each came.
        self.threads = set()
        self.copies = []  # To the host. Each is the time that it is due, its target and its value.
        self.capturing = False
        self.stream = self.compute = Stream(self)
        self.side = Stream(self)
        device = self

        class Event:
            def __init__(self, enable_timing=False):
                self._done_at = 0.0

            def record(self, stream=None):
                assert not device.capturing
                device.events += 1
                self._done_at = (stream or device.stream).submit()

            def query(self):
                assert not device.capturing
                device.threads.add(threading.get_ident())
                return device.has_reached(self._done_at)

            def elapsed_time(self, end):
                """As on an NPU, it drains the host's queue of launches, and blocks until both are done."""
                device.drains.add(device.launches)
                if not device.has_reached(both_done := max(self._done_at, end._done_at)):
                    device.wait(both_done)
                return (end._done_at - self._done_at) * speed * 1e3

        self.Event = Event

    def launch(self, seconds):
        self.launches += 1
        self.stream.submit(seconds)

    def has_reached(self, moment):
        """The copies that were due by now are made here, since only by asking can the host know of them."""
        now = clock.seconds()
        for due, host, value in self.copies:
            if due <= now:
                host.fill_(value)
        self.copies = [copy for copy in self.copies if copy[0] > now]
        return now >= moment

    def wait(self, moment):
        self.host_waits += 1
        while not self.has_reached(moment):
            clock.sleep(max(moment - clock.seconds(), 0))

    def synchronize(self):
        self.compute.synchronize()
        self.side.synchronize()

    def current_stream(self, device=None):
        return self.stream

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_name(self, device=None):
        return self.name

    def scalar(self, value, kind="npu"):
        return Scalar(self, value, kind)


class Scalar:
    """A one-element tensor on the device. Its copy holds rubbish until the stream has got to it."""

    is_cpu, requires_grad = False, True

    def __init__(self, device, value, kind):
        self._module, self._value, self.device = device, value, SimpleNamespace(type=kind)

    def detach(self):
        return self

    def numel(self):
        return 1

    def to(self, target, non_blocking=False):
        host = torch.tensor(-1.0)
        copied = self._module.stream.submit()
        self._module.copies.append((copied, host, self._value))
        if not non_blocking:
            self._module.wait(copied)
        return host


class Cuda:
    """The real thing, with the same handles."""

    threads = host_waits = None
    kind = "cuda"

    def __init__(self):
        torch.cuda._sleep(1000)
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(400_000_000)
        torch.cuda.synchronize()
        self._rate = 400_000_000 / (time.perf_counter() - began)
        self.synchronize = torch.cuda.synchronize
        self.scalar(0.0).to("cpu", non_blocking=True)  # The first pinned allocation is slow.

    def launch(self, seconds):
        torch.cuda._sleep(int(seconds * self._rate))

    def scalar(self, value):
        return torch.full((), value, device="cuda")
