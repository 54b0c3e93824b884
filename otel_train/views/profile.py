"""The words and the tables of a device profile's report."""

import re
from collections.abc import Iterator

from otel_train.analysis.diagnosis.finding import count, duration
from otel_train.analysis.profile import ProfileReport, TimeRow
from otel_train.views.tables import Table, percent

_MAX_ROWS = 8
_MAX_NAME = 74
_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def headline(report: ProfileReport) -> str:
    device, steps = report.device, f"{count(report.steps, 'step')}, " if report.steps else ""
    return f"{steps}{count(device.kernels, 'kernel')}" + f" in {duration(device.window_seconds)}" * bool(device.kernels)


def lines(report: ProfileReport) -> Iterator[str]:
    device = report.device
    if device.idle_share is not None:
        line = f"The device is idle for {percent(device.idle_share)} of the time from its first activity to its last"
        of_steps = device.idle_share_of_steps
        yield f"{line}." if of_steps is None else f"{line}, and {percent(of_steps)} of the steps."
    if device.exposed_communication_share:
        yield f"Communication runs with no other kernel beside it for {percent(device.exposed_communication_share)}."


def tables(report: ProfileReport) -> Iterator[Table]:
    if report.host_while_idle:
        yield _table("What the host does while the device is idle", "activity", report.host_while_idle)
    if report.top_kernels:
        yield _table("Top kernels, as shares of all the kernels' time", "kernel", report.top_kernels)
    if report.top_operators:
        yield _table("Top operators, with all that they call", "operator", report.top_operators)


def _table(title: str, what: str, rows: list[TimeRow]) -> Table:
    shown = [
        [_short(row.name), percent(row.share), duration(row.seconds), f"{row.calls:,}" if row.calls else ""]
        for row in rows[:_MAX_ROWS]
    ]
    return Table(title, [what, "share", "in all", "calls"], shown).without_empty_columns()


def _short(name: str) -> str:
    """Return a kernel's name without the words that most of torch's have, and cut to a length that can be read."""
    name = _NOISE.sub("", name)
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 3]}..."
