"""Everywhere that one process's telemetry goes, and the count of what did not get there."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_train.clock import clock
from otel_train.export.chunks import Chunk, chunks
from otel_train.export.finished import Finished
from otel_train.export.local import LocalRecord
from otel_train.export.metrics import Metrics
from otel_train.export.otlp import variables
from otel_train.export.otlp.sender import LINGER, Sender
from otel_train.export.provider import ProviderQueue
from otel_train.export.selection import Selection
from otel_train.export.send_queue import SendQueue
from otel_train.faults import say
from otel_train.record import layout
from otel_train.record.process import Process, ProcessKind
from otel_train.record.spans import Attributes, Batch, SpanData
from otel_train.record.state import QUEUED, SEEN, UNRECORDED, UNSENT, UNSENT_POINTS, Losses
from otel_train.record.state_file import StateFile

_PROMPTLY = 0.1


class Destinations:
    """The local record, the OTLP endpoint and the application's provider, each if there is one."""

    def __init__(
        self,
        process: Process,
        process_kind: ProcessKind,
        resource: Attributes,
        state_file: StateFile,
        folder: Path | None,
        cap: float,
        provider: Any,
        wake_writer: Callable[[], None],
    ) -> None:
        self.state_file = state_file
        self.selection = Selection(process)
        self._is_rank = process_kind is not ProcessKind.HELPER
        # The seconds for which spans may wait for more to go with them. A worker may be ended at any moment.
        self.longest_wait = _PROMPTLY if process_kind is ProcessKind.WORKER else math.inf
        self._wake_writer = wake_writer
        self._resource = resource
        self._announced: deque[Batch] = deque()
        self.local: LocalRecord | None = None
        if folder is not None:
            self.local = LocalRecord(folder, layout.stem(process), cap, state_file if self._is_rank else None)
        self._dropped = {"limit": 0, "backlog": 0}

        remedy = f"`otel-train push {folder}` delivers the run later." if folder else "OTEL_TRAIN_DIR is off."
        traces = bool(variables.endpoint(variables.TRACES)) and not provider
        metrics = bool(variables.endpoint(variables.METRICS))
        self._sender: Sender | None = None
        self._span_queue: SendQueue | None = None
        if traces or metrics:
            self._sender = Sender(
                min(LINGER, self.longest_wait), traces=traces, metrics=metrics, remedy=remedy, on_change=self._count
            )
        if provider:
            self._span_queue = ProviderQueue(provider, remedy, self._count)
        elif traces:
            self._span_queue = self._sender
        self._send_queues = list(dict.fromkeys(filter(None, (self._span_queue, self._sender))))
        self._metrics = Metrics(resource) if metrics else None

    def in_words(self) -> str:
        places = [str(self.local.folder)] if self.local else []
        places += [send_queue.address for send_queue in self._send_queues[:1]]
        return " and ".join(places) or "nowhere: OTEL_TRAIN_DIR is off and OTEL_EXPORTER_OTLP_ENDPOINT is not set"

    @property
    def cpu_seconds(self) -> float:
        return sum(send_queue.cpu_seconds for send_queue in self._send_queues)

    @property
    def lost_spans(self) -> int:
        losses = self._losses()
        return losses.unrecorded + losses.unsent

    def open(self) -> None:
        if self.local:
            self.local.open()

    def deliver(self, finished: list[Finished]) -> None:
        """Record these traces, send the chosen spans, and update the metrics. The traces must share one resource."""
        self._dropped["limit"] += sum(item.dropped for item in finished)
        whole = Batch(finished[0].resource, [span for item in finished for span in item.spans])
        pieces = chunks(whole) if self.local else []
        if self._send_queues:
            chosen = []
            for item in finished:
                spans = self.selection.choose(item)
                chosen += spans
                if self._metrics:
                    self._metrics.observe(item, is_example=bool(spans) and self.selection.is_worth_an_exemplar)
            if self._span_queue:
                self._send(pieces if pieces and chosen == whole.spans else chunks(Batch(whole.resource, chosen)))
        self._write(pieces)
        if self.local:
            self.local.remember(finished)

    def deliver_startup(self, batch: Batch) -> None:
        """Record this process's spans of the start-up, and send the chosen ones."""
        if self._span_queue:
            self._send(chunks(Batch(batch.resource, self.selection.of_startup(batch.spans))))
        self._write(chunks(batch))

    def announce(self, span: SpanData) -> None:
        """Send the span now, and leave it for `write_announced`. Any thread may call this: it touches no disk."""
        batch = Batch(self._resource, [span])
        self._send(chunks(batch))
        self._announced.append(batch)
        self._wake_writer()

    def write_announced(self) -> None:
        while self._announced:
            self._write(chunks(self._announced.popleft()))

    def _write(self, pieces: list[Chunk]) -> None:
        if self.local:
            self.local.write(pieces)
            self._count()

    def _send(self, pieces: list[Chunk]) -> None:
        if self._span_queue:
            self._span_queue.send(pieces)
            self._count()

    def send_metrics(self, cost: float, *, at_once: bool) -> None:
        if self._metrics and self._sender and (at_once or self._metrics.due()):
            lost = self._dropped | {"disk": self.local.lost if self.local else 0, "export": self._losses().unsent}
            self._metrics.account(lost, cost, self.state_file.state() if self._is_rank else None)
            self._sender.send_metrics(self._metrics.collect())

    def count_dropped(self, spans: int) -> None:
        """Count spans for which the tape had no room."""
        self._dropped["backlog"] += spans
        self._count()

    def tend(self) -> None:
        """Show in the state file that the process is alive, repair the record's files, and note any losses."""
        self.state_file.update({SEEN: clock.nanoseconds()})
        if self.local:
            self.local.mend()
            self.local.note_losses(self._count())

    def flush(self, deadline: float) -> bool:
        emptied = [send_queue.flush(deadline) for send_queue in self._send_queues]
        return all(emptied)

    def close(self, last_words: str) -> None:
        if self.local:
            self.local.write_file(layout.STACK, last_words.encode(errors="replace"))
            self.local.close()

    def stop(self, *, is_disk_responding: bool) -> None:
        for send_queue in self._send_queues:
            send_queue.stop()
        losses = self._count()
        losses.unsent += self._span_queue.queued if self._span_queue else 0
        if self.local and losses.unrecorded:
            say(f"{losses.unrecorded:,} spans were not written to {self.local.folder}.")
        if self.local and is_disk_responding:
            self.local.note_losses(losses)

    def _losses(self) -> Losses:
        return Losses(
            unrecorded=self._dropped["backlog"] + (self.local.lost if self.local else 0),
            unsent=self._span_queue.lost if self._span_queue else 0,
            unsent_points=self._sender.lost_points if self._sender else 0,
        )

    def _count(self) -> Losses:
        """Bring the state file's counts up to date."""
        losses, queued = self._losses(), self._span_queue.queued if self._span_queue else 0
        self.state_file.update(
            {UNRECORDED: losses.unrecorded, UNSENT: losses.unsent, UNSENT_POINTS: losses.unsent_points, QUEUED: queued}
        )
        return losses
