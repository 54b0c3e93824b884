"""An accelerator with a queue, simulated, and a real CUDA device with the same handles.

The simulated one does no work. It only knows when it will be done with what it has been given, so its idle time is
known exactly. It behaves as CUDA does where a diagnosis can tell:

- A launch takes the host 10 µs. Kernels and events share a queue of 1,024, and a launch blocks while that is full.
- Reading a value waits until the queue is empty.
- Within `with_autograd_thread`, backward runs on a thread that `threading` does not know.

It keeps the package's time, and so serves on a manual clock and in real time alike.
"""

import _thread
import contextlib
import functools
import queue
import threading
import time
from collections import deque
from concurrent.futures import Future
from types import FunctionType, SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule

from otel_train.clock import clock

QUEUE_DEPTH, LAUNCH_SECONDS = 1024, 10e-6


def in_file_of(module):
    """Make a class's methods pass for that module's in a stack. The real ones are torch's, or have no frame at all."""

    def move(kind):
        for method in vars(kind).values():
            if isinstance(method, FunctionType):
                method.__code__ = method.__code__.replace(co_filename=module.__file__)
        return kind

    return move


@in_file_of(torch.cuda)
class Stream:
    def __init__(self, device):
        self._device, self._free_at = device, 0.0
        self._ends = deque([0.0], maxlen=QUEUE_DEPTH)  # Of the latest entries. The next waits for the first of them.

    def submit(self, seconds=0.0, not_before=0.0, kernels=0):
        """Queue an event, or kernels that take this long in all. Return the time at which it will be done."""
        self._device.threads.add(threading.get_ident())
        began = host = clock.seconds()
        for _ in range(kernels or 1):
            host = max(host + LAUNCH_SECONDS * bool(kernels), self._ends[0] * (len(self._ends) == QUEUE_DEPTH))
            self._free_at = max(self._free_at, host, not_before) + seconds / (kernels or 1)
            self._ends.append(self._free_at)
        if host > began:
            clock.sleep(max(host - clock.seconds(), 0))
        return self._free_at

    def synchronize(self):
        self._device.wait(self.submit())

    def wait_event(self, event):
        self.submit(not_before=event._done_at)

    def wait_stream(self, other):
        event = self._device.Event()
        event.record(other)
        self.wait_event(event)


@in_file_of(torch.cuda)
class _Launches:
    """What a job can do on either kind of device."""

    busy_seconds = 0.0

    def compute(self, result, seconds, kernels=1):
        """Launch what it takes to make this tensor, and return it. Its backward pass will take twice as long."""
        self.launch(seconds, kernels)
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(self._launch_backward, 2 * seconds, kernels))
        return result

    def _launch_backward(self, seconds, kernels, gradients):
        self.launch(seconds, kernels)


@in_file_of(torch.cuda)
class Simulated(_Launches, _DummyBackendModule):
    """A torch device module. The tensors that stand for its own stay on the CPU."""

    Stream, kind, tensors = Stream, "npu", "cpu"

    def __init__(self, name="Ascend910B3", speed=1.0):
        self.name = name
        self.host_waits = self.events = 0
        self.launches = 0
        self.drains = set()  # After how many launches each came.
        self.threads = set()
        self.copies = []  # To the host. Each is the time that it is due, its target and its value.
        self.capturing = False
        self.stream = self.main = Stream(self)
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

    def launch(self, seconds, kernels=1):
        self.launches += 1
        self.busy_seconds += seconds
        self.stream.submit(seconds, kernels=kernels)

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
        self.main.synchronize()
        self.side.synchronize()

    def current_stream(self, device=None):
        return self.stream

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_name(self, device=None):
        return self.name

    def scalar(self, value, kind="npu"):
        return Scalar(self, value, kind)

    @contextlib.contextmanager
    def with_autograd_thread(self):
        variable = torch.autograd.Variable
        variable._execution_engine = engine = _ThreadedEngine(variable._execution_engine)
        try:
            yield
        finally:
            variable._execution_engine = engine.close()


@in_file_of(torch.autograd.graph)
class _ThreadedEngine:
    """Runs each backward pass on a thread of its own, as autograd does for an accelerator."""

    def __init__(self, engine):
        self._engine, self._work = engine, queue.SimpleQueue()
        self.queue_callback, self.is_checkpoint_valid = engine.queue_callback, engine.is_checkpoint_valid
        self._ident = _thread.start_new_thread(self._take_work, ())

    def _take_work(self):
        for backward, outcome, done in iter(self._work.get, None):
            try:
                outcome.set_result(backward())
            except BaseException as error:
                outcome.set_exception(error)
            done.put(None)

    def run_backward(self, *args, **kwargs):
        backward = functools.partial(self._engine.run_backward, *args, **kwargs)
        if threading.get_ident() == self._ident:
            return backward()
        self._work.put((backward, outcome := Future(), done := queue.SimpleQueue()))
        done.get()
        return outcome.result()

    def close(self):
        self._work.put(None)
        return self._engine


@in_file_of(torch.cuda)
class Scalar:
    """A one-element tensor on the device. Its copy holds rubbish until the stream has got to it."""

    is_cpu, requires_grad = False, True

    def __init__(self, device, value, kind):
        self._module, self._value, self.device = device, value, SimpleNamespace(type=kind)

    def detach(self):
        return self

    def numel(self):
        return 1

    def item(self):
        self._module.wait(self._module.stream.submit())
        return self._value

    def to(self, target, non_blocking=False):
        host = torch.tensor(-1.0)
        copied = self._module.stream.submit()
        self._module.copies.append((copied, host, self._value))
        if not non_blocking:
            self._module.wait(copied)
        return host


@in_file_of(torch.cuda)
class Cuda(_Launches):
    """The real thing. Its kernels spin for as long as they are told to."""

    threads = host_waits = None
    kind = tensors = "cuda"
    with_autograd_thread = contextlib.nullcontext

    def __init__(self):
        torch.cuda._sleep(1000)
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(400_000_000)
        torch.cuda.synchronize()
        self._rate = 400_000_000 / (time.perf_counter() - began)
        self.synchronize = torch.cuda.synchronize
        self.scalar(0.0).to("cpu", non_blocking=True)  # The first pinned allocation is slow.

    def launch(self, seconds, kernels=1):
        self.busy_seconds += seconds
        for _ in range(kernels):
            torch.cuda._sleep(int(seconds / kernels * self._rate))

    def scalar(self, value):
        return torch.full((), value, device="cuda")
