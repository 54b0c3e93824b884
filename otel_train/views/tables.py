"""A table as the terminal and the page both show it, and the words for the figures in one. A blank is unknown."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The first column is a name, and the others are figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    bars: Sequence[float] = ()  # Shares to draw beside the first rows.
    key: str = ""  # What it is about, by which the page places it and a finding links to it.

    def without_empty_columns(self) -> "Table":
        keep = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return self._replace(header=[self.header[i] for i in keep], rows=[[row[i] for i in keep] for row in self.rows])


def amount(value: float | None) -> str:
    if value is None:
        return ""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * (10 if suffix == "k" else 0.9995):
            return f"{value / size:.3g}{suffix}" if value < size * 999.5 else f"{value / size:.0f}{suffix}"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def teraflops(rate: float | None) -> str:
    if rate is None:
        return ""
    if rate >= 1e14:
        return f"{rate / 1e12:,.0f}"
    return f"{rate / 1e12:.3g}" if rate >= 1e9 else f"{rate / 1e12:.5f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
