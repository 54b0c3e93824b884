"""A list of runs as lines of text. A table of Rich's would take a second for a thousand of them."""

from collections.abc import Iterator
from datetime import datetime

from rich.cells import cell_len

from otel_train.analysis.diagnosis.finding import duration, size
from otel_train.analysis.listing import Entry
from otel_train.text import printable
from otel_train.views.tables import Table

_ENDINGS = {"crash": "crashed", "hang": "hung", "keyboard": "Ctrl-C", "unknown": "not known"}
_FIGURES = ("steps", "a step", "size")  # These columns are set to the right.
_LONGEST = 40  # Characters of a name or a model.


def lines(entries: list[Entry], *, with_findings: bool = True) -> Iterator[str]:
    header = ["run", "started", "name", "model", "steps", "a step", "ended", "first finding", "size"]
    rows = [
        [
            entry.run_id,
            datetime.fromtimestamp(entry.started).strftime("%Y-%m-%d %H:%M"),
            _shortened(entry.name or ""),
            _shortened((entry.model or "").rpartition("/")[2]),
            "" if entry.steps is None else f"{entry.steps:,}",
            duration(entry.step_median_seconds) if entry.step_median_seconds else "",
            _ENDINGS.get(entry.ending, entry.ending),
            _finding(entry) if with_findings else "",
            size(entry.bytes),
        ]
        for entry in entries
    ]
    table = Table("", header, [list(map(printable, row)) for row in rows]).without_empty_columns()
    widths = [max(map(cell_len, column)) for column in zip(table.header, *table.rows, strict=True)]
    for row in (table.header, *table.rows):
        paddings = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = zip(table.header, row, paddings, strict=True)
        yield "  ".join(pad + cell if title in _FIGURES else cell + pad for title, cell, pad in cells).rstrip()


def _finding(entry: Entry) -> str:
    return "(unreadable)" if entry.error else entry.finding or ("none" if entry.is_read else "(not read)")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
