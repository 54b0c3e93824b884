"""What a user could do without us: the SDK's spans around a trainer's phases, with no tokens, FLOPs or record."""

import threading
import time
from collections.abc import Callable
from types import MethodType

import transformers
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from benchmarks.measure import ATTRIBUTES, cpu_seconds

METHODS = ("get_batch_samples", "training_step", "_generate", "_calculate_rewards", "compute_loss")


class ByHand:
    def __init__(self, trainer: transformers.Trainer) -> None:
        before = set(threading.enumerate())
        self.provider = TracerProvider()
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._threads = set(threading.enumerate()) - before
        self._tracer = self.provider.get_tracer("benchmark")
        self._seconds = 0.0
        trainer.create_optimizer()
        places = [(trainer, name) for name in METHODS if hasattr(trainer, name)]
        places += [(trainer.accelerator, "backward"), (trainer.accelerator, "clip_grad_norm_")]
        for owner, name in [*places, (trainer.optimizer, "step")]:
            setattr(owner, name, MethodType(self._traced(getattr(owner, name)), owner))

    def _traced(self, method: Callable) -> Callable:
        def traced(_: object, *args: object, **kwargs: object) -> object:
            began = time.perf_counter()
            with self._tracer.start_as_current_span(method.__name__, attributes=ATTRIBUTES):
                self._seconds += time.perf_counter() - began
                result = method(*args, **kwargs)
                began = time.perf_counter()
            self._seconds += time.perf_counter() - began
            return result

        return traced

    def seconds(self) -> float:
        """What it has taken so far, with nothing left to send."""
        began = time.thread_time()
        assert self.provider.force_flush()
        self._seconds += time.thread_time() - began
        return self._seconds + cpu_seconds(self._threads)
