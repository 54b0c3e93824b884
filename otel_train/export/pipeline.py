"""The export thread: builds finished traces, writes them, and passes them on to be sent."""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from otel_train import names
from otel_train.export import otlp
from otel_train.export.chunks import chunks
from otel_train.export.finished import Finished, Pending
from otel_train.export.local import LocalRecord
from otel_train.export.metrics import Metrics
from otel_train.export.provider import ProviderSink
from otel_train.export.selection import Selection
from otel_train.export.sender import Sender
from otel_train.export.watchdog import Watchdog
from otel_train.faults import contained, warn_once
from otel_train.record import layout
from otel_train.record.beacon import UNRECORDED, UNSENT, Beacon
from otel_train.record.spans import Attributes, Batch
from otel_train.settings import Settings

_TICK = 0.5
_PAUSE = 1.0  # After a round that wrote, so that short steps go in batches: most of its cost is a cold start.
_BATCH = 1_000  # Spans in a round.
_DEVICE_PATIENCE = 60.0  # Then a trace goes out with the host's times.
_SLOW_DOWN_AT = 5_000  # Spans waiting for this thread.
_DROP_AT = 60_000


class Pipeline:
    def __init__(
        self,
        *,
        settings: Settings,
        folder: Path | None,
        resource: Attributes,
        beacon: Beacon | None,
        provider: Any,
        cost: Callable[[], float],
    ) -> None:
        rank, world_size = resource[names.RANK], resource[names.WORLD_SIZE]
        self.stem = layout.stem(rank, f"{os.getpid()}-{secrets.token_hex(2)}")
        self.selection = Selection(rank, world_size)
        cap = settings.record_mb * 2**20 / world_size
        self._local = LocalRecord(folder, self.stem, cap, beacon) if folder else None
        self._provider = ProviderSink(provider) if provider else None
        self._sender = Sender.from_environment(traces=provider is None, folder=folder)
        self._metrics = Metrics(resource) if self._sender and self._sender.takes_metrics else None
        self._beacon = beacon
        self.chores: list[Callable[[], object]] = [self._count_losses]
        self.watchdog = None
        if beacon:
            self.watchdog = Watchdog(beacon, settings.hang_seconds, self._local, resource, self._deliver)
            self.chores.append(self.watchdog.check)
        places = [folder, otlp.endpoint_in_words() if self._sender and not provider else None]
        places.append("the application's tracer provider" if provider else None)
        self.destinations = " and ".join(str(place) for place in places if place) or (
            "nowhere: OTEL_TRAIN_DIR is off and OTEL_EXPORTER_OTLP_ENDPOINT is not set"
        )

        self._inbox: deque[tuple[Pending, float] | threading.Event] = deque()
        self._waiting: deque[tuple[Pending, float]] = deque()  # For the device.
        self._saved: list[Pending] = []
        # Each counter has one writer in practice, so there is no lock; a lost update only shifts a limit.
        self._submitted = self._taken = self._dropped = self._cut = 0
        self._progress = time.monotonic()
        self._hooks_cost = cost
        self._charged = 0.0
        self._wake = threading.Event()
        self._hurry = threading.Event()
        self._stopping = False
        self._last_words: str | None = None
        self._thread = threading.Thread(target=self._run, name="otel-train-export", daemon=True)
        self._thread.start()

    def submit(self, pending: Pending) -> None:
        # Only a loop that makes spans faster than it works gets here. It yields to a thread that is getting
        # on, and never to one that a disk has stalled.
        patience = time.monotonic() + _TICK
        while self._inbox and self._submitted - self._taken > _SLOW_DOWN_AT and time.monotonic() < patience:
            if time.monotonic() - self._progress > 4 * _TICK:
                break
            self._hurry.set()
            time.sleep(0.001)
        if self._inbox and self._submitted - self._taken > _DROP_AT:
            self._dropped += pending.size
            warn_once(
                "backlog", "The export thread cannot keep up, so steps are dropped and counted. Is the disk stalled?"
            )
            return
        self._submitted += pending.size
        self._inbox.append((pending, time.monotonic()))
        self.wake()

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def flush(self, deadline: float) -> bool:
        done = threading.Event()
        self._inbox.append(done)
        self._hurry.set()
        self._wake.set()
        written = done.wait(max(deadline - time.monotonic(), 0))
        return written and (self._sender is None or self._sender.flush(deadline))

    def stop(self, deadline: float, last_words: str | None) -> None:
        self._last_words, self._stopping = last_words, True
        self.flush(deadline)
        if self._sender:
            self._sender.stop()
        self._count_losses()

    def _run(self) -> None:
        checked = time.monotonic()
        while True:
            self._wake.wait(_TICK)
            self._wake.clear()
            self._hurry.clear()
            flushes: list[threading.Event] = []
            may_rest = False
            with contained("Exporting"):
                may_rest = self._round(flushes)
            if flushes or time.monotonic() - checked >= _TICK:
                checked = time.monotonic()
                for chore in self.chores:
                    with contained("Watching the run"):
                        chore()
            if self._metrics and self._sender and (flushes or self._metrics.due()):
                with contained("Collecting metrics"):
                    self._send_metrics(self._metrics, self._sender)
            if self._stopping and flushes:
                break
            for done in flushes:
                done.set()
            if may_rest:
                self._hurry.wait(_PAUSE)
        with contained("Closing the record"):
            if self._local:
                self._local.write_file(layout.STACK, (self._last_words or "").encode(errors="replace"))
                self._local.close()
        for done in flushes:
            done.set()

    def _round(self, flushes: list[threading.Event]) -> bool:
        """True if it wrote something, and left nothing behind that is urgent."""
        now = self._progress = time.monotonic()
        taken = 0
        while self._inbox and taken < _BATCH and not flushes:
            item = self._inbox.popleft()
            if isinstance(item, threading.Event):
                flushes.append(item)
            else:
                taken += item[0].size
                self._waiting.append(item)
        self._taken += taken
        if self._inbox:
            self._wake.set()

        finished = []
        while self._waiting:
            pending, since = self._waiting[0]
            give_up = now - since > _DEVICE_PATIENCE or len(self._waiting) > 2000
            if not (pending.ready() or flushes or give_up):
                break
            self._waiting.popleft()
            with contained("Finishing a trace"):
                finished.append(pending.finish())
        self._deliver(finished)

        # Should the process die before the device answers, these host times are all that will be left.
        overdue = [pending for pending, since in self._waiting if now - since >= _TICK]
        if self._local and overdue != self._saved:
            self._saved = overdue
            drafts = [pending.finish(provisional=True) for pending in overdue]
            self._local.write_pending([Batch(draft.resource, draft.spans) for draft in drafts])
        return bool(finished) and taken < _BATCH and not flushes

    def _deliver(self, finished: list[Finished]) -> None:
        self._cut += sum(item.dropped for item in finished)
        if steps := [item.rank for item in finished if item.rank is not None]:
            charged, self._charged = self._charged, self._threads_cost()
            for rank in steps:
                in_hooks = rank.number(names.OVERHEAD_SECONDS) or 0.0
                rank.attributes[names.OVERHEAD_SECONDS] = in_hooks + (self._charged - charged) / len(steps)
        for _, group in groupby(finished, lambda item: id(item.resource)):
            items = list(group)
            whole = Batch(items[0].resource, [span for item in items for span in item.spans])
            pieces = chunks(whole) if self._local else None
            if self._local and pieces:
                self._local.write(pieces)
            if self._sender is None and self._provider is None:
                continue
            chosen = []
            for item in items:
                spans = self.selection.choose(item)
                chosen += spans
                if self._metrics:
                    self._metrics.observe(item, sent=bool(spans))
            if self._provider:
                self._provider.send(Batch(whole.resource, chosen))
            elif self._sender:
                self._sender.send(pieces if pieces and chosen == whole.spans else chunks(Batch(whole.resource, chosen)))

    def _threads_cost(self) -> float:
        """Seconds of CPU on our threads so far. Call it on the export thread."""
        return time.thread_time() + (self._sender.cpu_seconds if self._sender else 0.0)

    def _count_losses(self) -> dict[str, int]:
        lost = {
            "limit": self._cut,
            "backlog": self._dropped,
            "disk": self._local.dropped if self._local else 0,
            "export": self._sender.dropped if self._sender else 0,
        }
        if self._beacon:
            self._beacon.words[UNRECORDED] = lost["backlog"] + lost["disk"]
            self._beacon.words[UNSENT] = lost["export"]
        return lost

    def _send_metrics(self, metrics: Metrics, sender: Sender) -> None:
        cost = self._threads_cost() + self._hooks_cost()
        metrics.account(self._count_losses(), cost, self._beacon.state() if self._beacon else None)
        sender.send_metrics(metrics.collect())
