"""The ledger's entries in words."""

from otel_train import names
from otel_train.analysis.diagnosis.finding import duration
from otel_train.analysis.model.job_ledger import WARM_UP, Line
from otel_train.analysis.model.ledger import CHANGE, EXCESS, OUTSIDE
from otel_train.analysis.side_by_side import LedgerPair
from otel_train.phases import phase_named
from otel_train.views.tables import Table, percent

ACCOUNTS = {
    "useful": "useful steps",
    "startup": "start-up",
    "redone": "steps redone",
    "between_launches": "between launches",
}
_OUTSIDE = ACCOUNTS | {WARM_UP: "warm-up", "other": "the ending, or a failed step"}
MAX_ROWS = 10
LEAST_SHARE = 0.005


def name_of(entry: Line | LedgerPair) -> str:
    if entry.pattern == OUTSIDE and entry.phase is not None:
        return _OUTSIDE.get(entry.phase) or phase_named(entry.phase).activity or entry.phase
    part = "steps without detail" if entry.phase is None else names.span_name(entry.phase, entry.target)
    if entry.pattern == EXCESS:
        return f"{part}, late{'' if entry.rank is None else f' on rank {entry.rank}'}"
    return f"{part}, above its baseline" if entry.pattern == CHANGE else part


def largest(lines: list[Line]) -> list[Line]:
    """Return the entries that get a row of their own."""
    whole = sum(line.seconds for line in lines)
    return [line for line in lines[:MAX_ROWS] if line.seconds >= LEAST_SHARE * whole]


def table(lines: list[Line]) -> Table:
    """Return the largest entries, and one row for all the others. They add up to the job's wall clock."""
    whole, shown = sum(line.seconds for line in lines), largest(lines)
    named = [(name_of(line), line.seconds) for line in shown]
    if rest := lines[len(shown) :]:
        named.append((f"({len(rest):,} smaller)", sum(line.seconds for line in rest)))
    rows = [[name, percent(seconds / whole), duration(seconds)] for name, seconds in named]
    return Table(f"The ledger: {duration(whole)}", ["entry", "share", "time"], rows, key="ledger")
