"""All that runs behind the training thread once a run has started."""

from collections.abc import Callable, Sequence
from pathlib import Path
from threading import get_ident
from typing import Any

from otel_train import names
from otel_train.export import otlp
from otel_train.export.destinations import Destinations
from otel_train.export.pipeline import Pipeline
from otel_train.monitor import frames, memory, watchdog
from otel_train.monitor.sampler import Sampler
from otel_train.monitor.thread import Monitor
from otel_train.record.beacon import Beacon
from otel_train.record.process import Duty, Process
from otel_train.record.spans import Batch, SpanData
from otel_train.settings import Settings
from otel_train.tracing import identity
from otel_train.tracing.brief import BriefSteps
from otel_train.tracing.finish import BriefShipment, Origin, Shipment
from otel_train.tracing.span import Span
from otel_train.tracing.stalls import Stalls
from otel_train.tracing.trace import Trace

_WORKERS = 16  # A worker does not know how many there are, and takes a share of the size cap as if there were these.


class Machinery:
    """Builds the export pipeline and the monitor for one process, and joins them up."""

    def __init__(
        self,
        process: Process,
        duty: Duty,
        settings: Settings,
        folder: Path | None,
        beacon: Beacon,
        provider: Any,
        epoch: int,
        links: Sequence[tuple[int, int]],
        own_nanoseconds: Callable[[], int],
        stalls: Stalls,
    ) -> None:
        resource = otlp.resource(process, identity.surroundings() | {names.HOST_MEMORY_LIMIT: memory.host_limit()})
        if settings.budget is not None:
            resource[names.BUDGET] = settings.budget / 100
        self.sampler: Sampler | None = None
        if settings.stacks_hz and (why_off := frames.why_unsafe()):
            resource[names.STACKS_OFF] = why_off
        elif settings.stacks_hz and duty is not Duty.HELPER:
            self.sampler = Sampler(settings.stacks_hz, beacon)
        self._origin = Origin(process, resource, epoch, [*links, *otlp.launcher_links()], self.sampler, stalls)
        self._origin.pauses.listen()
        beacon.describe(process, epoch)
        cap = settings.record_mb * 2**20 / max(process.world_size, _WORKERS if duty is Duty.WORKER else 1)
        destinations = Destinations(process, duty, self._origin.resource(), beacon, folder, cap, provider)
        self.pipeline = Pipeline(destinations, lambda: own_nanoseconds() / 1e9, stalls.add_round)
        self.pipeline.add_chore(self._origin.pauses.gather)

        self.watchdog = watchdog.Watchdog(
            process, beacon, settings.hang_seconds, epoch, destinations.local, self._announce, self.sampler
        )
        self.monitor = Monitor()
        if duty is not Duty.HELPER:
            self.monitor.watch("Watching for a hang", self.watchdog.check)
        if self.sampler is not None:
            self.monitor.watch("Sampling stacks", self.sampler.sample)
        self.monitor.start()

    def submit(self, trace: Trace, spans: Sequence[Span]) -> None:
        self.pipeline.submit(Shipment(trace, spans, self._origin))

    def submit_brief(self, steps: BriefSteps) -> None:
        self.pipeline.submit(BriefShipment(steps, self._origin))

    def watch(self, trace: Trace) -> None:
        self.watchdog.step_began(watchdog.OpenStep(trace.trace_id, trace.root.span_id, get_ident()))

    def step_began(self, trace: Trace) -> None:
        self.watch(trace)
        if self.sampler is not None:
            self.sampler.step_began(in_task=not trace.is_visit, is_brief=trace.is_brief)

    def expect_progress(self, expected: bool) -> None:
        self.watchdog.arm(expected)
        if self.sampler is not None and not expected:
            self.sampler.pause()

    def _announce(self, span: SpanData) -> None:
        self.pipeline.announce(Batch(self._origin.resource(), [span]))

    def stop(self, deadline: float, last_words: str) -> bool:
        """Whether the record was closed in time."""
        self.expect_progress(False)
        self.monitor.stop()
        self._origin.pauses.stop()
        closed = self.pipeline.stop(deadline, last_words)
        if self.sampler is not None:
            self.sampler.workers.close()
        return closed

    def abandon(self) -> None:
        """In a forked child, which has none of the threads."""
        self._origin.pauses.stop()
