"""The report on a terminal, in 100 columns at most."""

import shutil
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from otel_train.analysis.diagnosis.finding import FAULTS, STANDSTILLS, Finding
from otel_train.analysis.profile import ProfileReport
from otel_train.analysis.report import Report
from otel_train.text import printable
from otel_train.views import figures, profile
from otel_train.views.tables import Table
from otel_train.views.unpadded import Unpadded

WIDTH = 100
AS_TEXT: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
_BAR = 14
_STACK_LINES = 6


def console(*, stderr: bool = False, width: int = WIDTH) -> Console:
    width = min(shutil.get_terminal_size((width, 24)).columns, width)
    out = Console(width=width, stderr=stderr, **AS_TEXT)
    if not out.is_terminal:
        out.push_render_hook(Unpadded())
    return out


def plain(text: str, style: str = "") -> Text:
    """Return one line. Names come from the traced program, and must not steer the terminal or start a line."""
    return Text(printable(text), style)


def _lines(lines: Iterable[str], style: str = "") -> Text:
    return Text("\n".join(map(printable, lines)), style)


def summary_lines(finding: Finding) -> list[str]:
    """Return the lines of a summary. Only one that lists where the ranks stood has several, and its names are safe."""
    return finding.summary.split("\n") if finding.kind in STANDSTILLS else [finding.summary]


def print_report(report: Report, out: Console) -> None:
    out.print(plain(f"Run {report.run_id}", "bold"), plain(figures.headline(report)), sep=": ")
    for line in figures.job_lines(report):
        out.print(plain(line))
    out.print()
    if len(report.trainings) > 1:
        print_table(figures.training_table(report), out)
    for finding in report.findings:
        _print_finding(finding, out)
    if all_clear := figures.all_clear(report):
        out.print(f"{all_clear}\n", style="green")
    for table in (*figures.phase_tables(report), *figures.other_tables(report)):
        print_table(table, out)
    for fact in figures.facts(report):
        out.print(plain(fact), soft_wrap=fact.startswith("Profile"))
    for note in report.notes:
        out.print(plain(note, "dim"))
    for entry in report.profiles:
        if entry.report is not None and entry.report.device.kernels:
            out.print()
            print_profile(entry.report, out, f"Profile of step {entry.step}, rank {entry.rank}")


def print_profile(report: ProfileReport, out: Console, title: str) -> None:
    out.print(plain(title, "bold"), plain(profile.headline(report)), sep=": ")
    for line in profile.lines(report):
        out.print(plain(line))
    out.print()
    for finding in report.findings:
        _print_finding(finding, out)
    for table in profile.tables(report):
        print_table(table, out)
    for note in report.notes:
        out.print(plain(note, "dim"))


def _print_finding(finding: Finding, out: Console) -> None:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, min_width=9)
    grid.add_column(overflow="fold")
    kind = Text(finding.kind, "bold red" if finding.kind in FAULTS else "bold yellow")
    grid.add_row(kind, _lines(summary_lines(finding)))
    grid.add_row("", plain(f"{figures.price(finding)} {finding.advice}".lstrip(), "dim"))
    if finding.kind == "slow_step" and finding.trace_id:
        see = f"See it with `otel-train report --html --step {finding.step}`, or trace {finding.trace_id} in Jaeger."
        grid.add_row("", plain(see, "dim"))
    if finding.stack:
        grid.add_row("", _lines(str(finding.stack).rstrip("\n").split("\n")[-_STACK_LINES:], "dim"))
    out.print(Padding(grid, (0, 0, 1, 0), expand=False))


def print_table(table: Table, out: Console) -> None:
    out.print(plain(table.title, "bold"))
    if table.bars:
        block = "█" if out.encoding.startswith("utf") else "#"
        bars = [block * round(share * _BAR) for share in table.bars] + [""] * 2
        rows = [[*row[:2], bar, *row[2:]] for row, bar in zip(table.rows, bars, strict=False)]
        table = Table(table.title, [*table.header[:2], "", *table.header[2:]], rows)
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    shown.add_column(table.header[0], overflow="fold")
    for title in table.header[1:]:
        shown.add_column(title, justify="right" if title else "left", no_wrap=True, style="" if title else "cyan")
    for row in table.rows:
        shown.add_row(*map(plain, row))
    out.print(shown)
    out.print()
