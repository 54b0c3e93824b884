"""Two runs side by side on a terminal."""

from collections.abc import Iterator

from rich.console import Console

from otel_train.analysis.compare import Change, Comparison
from otel_train.analysis.diagnosis.finding import duration
from otel_train.analysis.side_by_side import LedgerPair, MemoryPair, ModulePair
from otel_train.record.blame import in_words
from otel_train.record.breakdown import Part
from otel_train.record.memory_words import KIND_NAMES, in_units
from otel_train.views import ledger
from otel_train.views.device import class_in_words
from otel_train.views.tables import Table, percent
from otel_train.views.text import plain, print_table

_MANY_TIMES = 9  # From this growth on, a percentage is hard to read.
_WIDE_NOISE = 0.1
_MAX_MODULES = 8
_PEAKS = {"device_peak": "highest on the device", "host_peak": "highest on the host"}
_MEMORY_NAMES = {str(kind): name for kind, name in KIND_NAMES.items()} | _PEAKS


def print_comparison(comparison: Comparison, out: Console) -> None:
    out.print(plain(f"A: {comparison.before}", "bold"))
    out.print(plain(f"B: {comparison.after}", "bold"))
    for sentence in _verdict(comparison):
        out.print(plain(sentence))
    for name, stops in (("A", comparison.before_stops), ("B", comparison.after_stops)):
        for stop in stops:
            out.print(plain(f"{name} crashed or hung: {stop}".replace("\n", " "), "bold red"))
    out.print()
    differences = [[found.name, str(found.before), str(found.after)] for found in comparison.differences]
    for table in (
        Table("What differs", ["", "A", "B"], differences),
        _phase_table(comparison),
        _ledger_table(comparison.ledger),
        _module_table(comparison.modules),
        _memory_table(comparison.memory),
    ):
        if table.rows:
            print_table(table, out)


def _verdict(comparison: Comparison) -> Iterator[str]:
    verdict, unit = comparison.verdict, "token" if comparison.step.per_token else "step"
    if verdict.significant and verdict.change:
        yield f"B takes {abs(verdict.change):.0%} {'more' if verdict.change > 0 else 'less'} time a {unit}."
    else:
        noise = verdict.noise / verdict.before if verdict.before else 0.0
        more = " Longer runs would narrow that." if noise > _WIDE_NOISE else ""
        yield f"Any change in the time a {unit} is within the noise, which is {noise:.0%}.{more}"
    if comparison.moved_alike:
        yield (
            "Every phase moved alike, as on another host or on one whose load has changed. So no change to the job "
            "need be the cause. To be sure, run both again on one quiet host."
        )
    for growth in comparison.functions:
        call = f", calling `{growth.call}`" if growth.call else ""
        where = in_words(Part(growth.phase, growth.target))
        yield f"B spends {duration(growth.seconds)} more a step in {growth.code}{call}, under {where}."


def _in_words(change: Change | None) -> str:
    if change is None:
        return ""
    if change.change is None:
        size = "new" if change.after else "+0%"
    elif change.change >= _MANY_TIMES:
        size = f"{change.change + 1:,.0f} times"
    else:
        size = f"{change.change:+.0%}"
    return size if change.significant else f"({size})"


def _phase_table(comparison: Comparison) -> Table:
    rows = [
        [
            row.name,
            duration(row.per_step.before),
            duration(row.per_step.after),
            f"±{duration(row.per_step.noise)}",
            _in_words(row.per_step),
            _in_words(row.per_token),
        ]
        for row in (*comparison.phases, comparison.step)
    ]
    header = ["phase", "A", "B", "noise", "by the step", "by the token"]
    return Table("A step. A change in brackets is within the noise", header, rows).without_empty_columns()


def _ledger_table(pairs: list[LedgerPair]) -> Table:
    wholes = sum(pair.before for pair in pairs), sum(pair.after for pair in pairs)
    if not all(wholes):
        return Table("", [], [])

    def share(pair: LedgerPair) -> float:
        return max(pair.before / wholes[0], pair.after / wholes[1])

    def row(name: str, before: float, after: float) -> list[str]:
        return [name, duration(before), percent(before / wholes[0]), duration(after), percent(after / wholes[1])]

    pairs = sorted(pairs, key=share, reverse=True)
    shown = [pair for pair in pairs[: ledger.MAX_ROWS] if share(pair) >= ledger.LEAST_SHARE]
    rows = [row(ledger.name_of(pair), pair.before, pair.after) for pair in shown]
    if rest := pairs[len(shown) :]:
        rows.append(row(f"({len(rest):,} smaller)", sum(p.before for p in rest), sum(p.after for p in rest)))
    return Table(
        "The ledgers of the whole jobs", ["entry", "A", "share", "B", "share"], [*rows, row("whole job", *wholes)]
    )


def _module_table(pairs: list[ModulePair]) -> Table:
    rows = [
        [
            class_in_words(pair.name, pair.inside),
            *("" if seconds is None else duration(seconds) for seconds in (pair.before, pair.after)),
        ]
        for pair in pairs[:_MAX_MODULES]
    ]
    return Table("Inside the model: each class's self time in a step", ["class", "A", "B"], rows)


def _memory_table(pairs: list[MemoryPair]) -> Table:
    rows = [
        [_MEMORY_NAMES[pair.name], *("" if size is None else in_units(size) for size in (pair.before, pair.after))]
        for pair in pairs
    ]
    has_kinds = any(pair.name not in _PEAKS for pair in pairs)
    return Table("Memory at a typical step's peak, and at its highest" if has_kinds else "Memory", ["", "A", "B"], rows)
