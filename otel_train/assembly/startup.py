"""Builds one process's spans in the job's start-up trace."""

from typing import Protocol

from otel_train import names
from otel_train.assembly.finish import Origin, mark_as_failed
from otel_train.clock import clock
from otel_train.export.destinations import Destinations
from otel_train.record import layout
from otel_train.record.spans import Attributes, Batch, SpanData, encode
from otel_train.tape.startup import Stage, StampedStartup

_LONGEST_PAUSE = 10.0  # Seconds, between two drafts.
_SHORTEST_IMPORT = 100_000_000  # Nanoseconds. Imports are known from samples, so a shorter one gets no span.


class Following(Protocol):
    """A start-up that is being followed."""

    stamped: StampedStartup
    span_id: int

    @property
    def stacks(self) -> str: ...


class StartupWriter:
    """Keeps the start-up's spans in a file of their own while it goes on, and delivers them once it has ended.

    The file stays, since the size cap would take these spans first.
    """

    def __init__(self, startup: Following, origin: Origin, destinations: Destinations) -> None:
        self._startup, self._origin, self._destinations = startup, origin, destinations
        self._began = self._due = clock.seconds()
        self._is_done = False

    def write(self) -> None:
        """Do what is due. Drafts become rarer as a start-up goes on."""
        startup, now, local = self._startup, clock.seconds(), self._destinations.local
        has_ended = startup.stamped.ended > 0
        if self._is_done or (now < self._due and not has_ended):
            return
        self._is_done, self._due = has_ended, now + min((now - self._began) / 20, _LONGEST_PAUSE)
        spans = spans_of(startup.stamped, startup.stacks, startup.span_id, self._origin)
        batch = Batch(self._origin.resource(), spans)
        if has_ended:
            self._destinations.deliver_startup(batch)
        if local is not None and local.folder.is_dir():
            local.write_file(layout.STARTUP, encode(batch))


def spans_of(startup: StampedStartup, stacks: str, span_id: int, origin: Origin) -> list[SpanData]:
    """Return the process's own span, which has this id, and those of its stages. Rank 0 adds the trace's root.

    If the start-up has not ended, they are drafts that end now.
    """
    process, end = origin.process, startup.ended or clock.nanoseconds()
    trace_id, root_id = process.startup_ids

    def span(own_id: int, parent_id: int, target: str | None, stage: Stage, more: Attributes) -> SpanData:
        attributes = {names.PHASE: names.STARTUP, names.OF_STARTUP: True, names.TIMING: "host", **more}
        if not stage.ended:
            attributes[names.UNFINISHED] = True
        times = stage.started + origin.epoch, min(stage.ended or end, end) + origin.epoch
        built = SpanData(trace_id, own_id, parent_id, names.span_name(names.STARTUP, target), *times, attributes)
        if stage.failure is not None:
            mark_as_failed(built, stage.failure)
        return built

    whole = Stage(names.STARTUP, startup.began, startup.ended, failure=startup.failure)
    totals: Attributes = {names.PHASE_SECONDS_PREFIX + name: time for name, time in startup.seconds(end).items()}
    totals |= {names.STARTUP_STACKS: stacks} if stacks else {}
    spans = [span(span_id, root_id, f"{process.role or names.RANK_SPAN} {process.rank}", whole, totals)]
    if process.rank == 0:
        spans.append(span(root_id, 0, None, whole, {}))
        spans[-1].links = origin.links
    imports = [stage for stage in list(startup.imports) if stage.ended - stage.started >= _SHORTEST_IMPORT]
    stages = [stage for stage in (*startup.stages, *imports) if stage.started < end]
    ids: dict[Stage | None, int] = {stage: span_id + number for number, stage in enumerate(stages, 1)}
    for stage in stages:
        about = {names.TARGET: stage.name} | ({names.STARTUP_CALL: stage.call} if stage.call else {})
        spans.append(span(ids[stage], ids.get(stage.parent, span_id), stage.name, stage, about))
    return spans
