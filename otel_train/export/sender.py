"""Sends over OTLP on a thread of its own, so that a dead collector holds up neither the record nor the exit."""

import re
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from otel_train import faults
from otel_train.export import otlp
from otel_train.export.chunks import MAX_BYTES, Chunk
from otel_train.export.request import Request
from otel_train.record.spans import Batch

MAX_QUEUE_BYTES = 24 * 2**20  # As JSON. In memory they take about twice that.
_LINGER = 5.0  # Seconds for which spans gather, since a request costs more than the spans in it.
_ROUNDS = 3  # Each is all of the exporter's own retries.


class Sender:
    @classmethod
    def from_environment(cls, *, traces: bool, folder: Path | None) -> "Sender | None":
        try:
            spans = otlp.exporter(otlp.TRACES) if traces and otlp.endpoint(otlp.TRACES) else None
            metrics = otlp.exporter(otlp.METRICS) if otlp.endpoint(otlp.METRICS) else None
        except Exception as error:
            cause = error if isinstance(error, ImportError | OSError) else type(error).__name__
            faults.warn_once(
                "otlp",
                f"The OTLP exporter cannot start ({cause}), so nothing is sent. `otel-train doctor` checks it, "
                "and `otel-train push` delivers the local record later.",
            )
            return None
        return cls(spans, metrics, folder) if spans or metrics else None

    def __init__(self, spans: Any, metrics: Any, folder: Path | None) -> None:
        self.takes_metrics = metrics is not None
        self.dropped = 0
        self.cpu_seconds = 0.0
        self._span_exporter, self._metric_exporter = spans, metrics
        self._remedy = f"`otel-train push {folder}` delivers the run later" if folder else "OTEL_TRAIN_DIR is off"
        self._queue: deque[tuple[Batch, int]] = deque()
        self._bytes = 0
        self._sending = 0  # Spans in the request that is under way.
        self._metrics: Any = None
        self._busy = self._urgent = self._stopped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="otel-train-send", daemon=True).start()

    def send(self, chunks: list[Chunk]) -> None:
        if self._span_exporter is None or not chunks:
            return
        with self._changed:
            was_empty = not self._queue
            for batch, line in chunks:
                self._queue.append((batch, len(line)))
                self._bytes += len(line)
            while self._bytes > MAX_QUEUE_BYTES:
                self.dropped += len(self._pop().spans)
                self._warn("it does not keep up")
            if was_empty or self._bytes >= MAX_BYTES:
                self._changed.notify_all()

    def send_metrics(self, metrics: Any) -> None:
        """They are cumulative, so the newest stand for any that were not sent."""
        with self._changed:
            self._metrics = metrics
            self._changed.notify_all()

    def flush(self, deadline: float) -> bool:
        with self._changed:
            dropped, self._urgent = self.dropped, True
            self._changed.notify_all()
            idle = self._changed.wait_for(
                lambda: not (self._queue or self._metrics or self._busy), max(deadline - time.monotonic(), 0)
            )
            self._urgent = False
            return idle and self.dropped == dropped

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self.dropped += self._sending + sum(len(batch.spans) for batch, _ in self._queue)
            self._changed.notify_all()
        if self.dropped:
            self._warn("no answer before the exit")
            faults.say(f"{self.dropped:,} spans were not delivered to {otlp.endpoint_in_words()}.")

    def _pop(self) -> Batch:
        batch, size = self._queue.popleft()
        self._bytes -= size
        return batch

    def _warn(self, reason: str) -> None:
        faults.warn_once(
            "otlp",
            f"Cannot deliver spans to {otlp.endpoint_in_words()} ({reason}). Training goes on, and sending resumes "
            f"by itself. `otel-train doctor` checks the endpoint; {self._remedy}.",
        )

    def _run(self) -> None:
        while not sys.is_finalizing():
            with self._changed:
                self._busy, self._sending = False, 0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue or self._metrics or self._stopped)
                self._changed.wait_for(lambda: self._urgent or self._stopped or self._bytes >= MAX_BYTES, _LINGER)
                if self._stopped:
                    return
                batches, limit = [], self._bytes - MAX_BYTES
                while self._queue and self._bytes > limit:
                    batches.append(self._pop())
                metrics, self._metrics = self._metrics, None
                self._busy, self._sending = True, sum(len(batch.spans) for batch in batches)
            with faults.contained("Sending"):
                if batches:
                    self._send_spans(batches)
                if metrics is not None:
                    self._send_metrics(metrics)
            self.cpu_seconds = time.thread_time()

    def _send_spans(self, batches: list[Batch]) -> None:
        spans = Request(batches)
        for _ in range(_ROUNDS):
            problem = otlp.export(self._span_exporter, spans)
            if problem is None or self._stopped:
                break
            self._warn(problem)
        with self._changed:
            self.dropped += 0 if problem is None or self._stopped else self._sending
            self._sending = 0

    def _send_metrics(self, metrics: Any) -> None:
        if (reason := otlp.export(self._metric_exporter, metrics)) and not self._stopped:
            refused = re.match("HTTP 40[045]|UNIMPLEMENTED", reason)
            if (refused or self._span_exporter is None) and "otlp" not in faults.warnings:
                faults.warn_once(
                    "otlp metrics",
                    f"{otlp.endpoint_in_words(otlp.METRICS)} does not take metrics ({reason}). If it is for traces "
                    "alone, as Jaeger is, set OTEL_METRICS_EXPORTER=none.",
                )
