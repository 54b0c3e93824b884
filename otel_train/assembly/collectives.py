"""Sums up a step's collectives by name. It must see the waits before any are merged."""

from collections.abc import Iterable

from otel_train import names
from otel_train.record.spans import SpanData
from otel_train.record.tables import Collective, rounded
from otel_train.tape.collectives import CollectiveCall


def totals(calls: Iterable[CollectiveCall], spans: Iterable[SpanData]) -> list[Collective]:
    """Return a row for each collective, and for each kind of wait for those that had returned at once."""
    waits = {span.span_id: span for span in spans if span.phase == names.WAIT and names.FOR_CALL not in span.attributes}
    rows: dict[str, Collective] = {}

    def add(name: str, size: int | None, bus_bytes: float | None, wait: SpanData | None) -> None:
        row = rows.setdefault(name, Collective(name))
        row.calls += 1
        row.seconds = rounded(row.seconds + (wait.seconds if wait else 0.0))
        row.bytes = None if row.bytes is None or size is None else row.bytes + size
        row.bus_bytes = None if row.bus_bytes is None or bus_bytes is None or not wait else row.bus_bytes + bus_bytes

    for call in calls:
        add(call.name, call.bytes, call.bus_bytes, waits.pop(call.span_id, None))
    for wait in waits.values():
        add(str(wait.attributes.get(names.TARGET, names.WAIT)), None, None, wait)
    return list(rows.values())
