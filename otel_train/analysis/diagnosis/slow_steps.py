"""The finding for time that only a few steps lost, on one rank or on all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis import advice, levels
from otel_train.analysis.diagnosis.books import CHANGE_SHARE, Books
from otel_train.analysis.diagnosis.finding import Finding, count, duration
from otel_train.analysis.diagnosis.locate import cause_of_excess, mostly_in
from otel_train.analysis.diagnosis.price import Gain
from otel_train.analysis.model.causes import Cause, leading_cause
from otel_train.analysis.model.ledger import Entry, by_step
from otel_train.analysis.model.shapes import heavy
from otel_train.analysis.model.step_history import Array
from otel_train.phases import phase_named
from otel_train.record.blame import in_words
from otel_train.record.pace import is_slow

_AROUND = 10  # Steps to each side.
_MOVE_IT = "Look at what sets that off in this step. If training need not wait for it, run it in the background."
_LOOK_AROUND = "No one function stands out. Look at that step's batch, and at what else the host or its disk did then."


def slow_step(books: Books, group: Sequence[Entry]) -> Iterator[Finding]:
    """Claim the entries, and yield a finding that describes the worst of their steps if they are large enough."""
    books.claim(group)
    without = np.maximum(books.wall - by_step(group), books.usual_step)
    group = [entry.with_seconds(entry.seconds * is_slow(without + by_step(group), without)) for entry in group]
    is_large, is_long = books.admits(group, CHANGE_SHARE), books.has_a_stall(group)
    # A save or an evaluation was asked for, so it must be both.
    if (is_large and is_long) if phase_named(group[0].part.phase).is_periodic else (is_large or is_long):
        books.explained += by_step(group)
        yield levels.finding_of(books, group) if group[0].part.phase == names.GC else _finding(books, group)


def _finding(books: Books, group: Sequence[Entry]) -> Finding:
    table, seconds = books.table, by_step(group)
    row, rows = int(seconds.argmax()), heavy(seconds)
    entry, number, step = max(group, key=lambda entry: entry.seconds[row]), int(table.numbers[row]), table.steps[row]
    rank, growth, only = entry.process.rank if entry.process else None, float(entry.seconds[row]), np.array([row])
    took = table.seconds[row].sum(axis=1).max()
    grown = books.ledger.change.sum(axis=1) - books.for_more_work
    around = np.median(grown[max(row - _AROUND, 0) : row + _AROUND + 1])  # What a drift has added is usual by now.
    usual = max(took - max(seconds[row], grown[row] - around), 0.0)
    summary = f"Step {number} took {duration(took)} against the usual {duration(usual)}"
    summary += " for its amount of work" if books.for_more_work[row] > usual / 2 else ""
    if entry.part.phase:
        slow = books.profile(only, [entry.process] if entry.process else table.processes)
        cause = cause_of_excess(slow, books.profile_of_some(~rows), entry.part, growth)
        summary += f": {in_words(entry.part)} grew by {duration(growth)}"
        remedy = advice.for_cause(books.run, cause, _MOVE_IT if cause else _LOOK_AROUND)
        if step is None:
            remedy = "Its spans and stacks are gone. Raise OTEL_TRAIN_RECORD_MB to keep them for longer."
    else:
        rank, cause = _cause_without_detail(books, only, growth)
        remedy = advice.for_cause(books.run, cause, "It had no detail. Raise OTEL_TRAIN_BUDGET to see its phases.")
    summary += "" if rank is None else f" on rank {rank}"
    summary += f", as in {count(others, 'other step')}" if (others := round(table.total(rows)) - 1) else ""
    summary += mostly_in(cause)
    found = books.finding("slow_step", group, summary, remedy, cause, gain=Gain.ONCE, rows=rows, step=number, rank=rank)
    return found if step is None else replace(found, trace_id=f"{step.trace_id:032x}")


def _cause_without_detail(books: Books, row: Array, excess: float) -> tuple[int | None, Cause | None]:
    """Return the function that holds the step, with its rank if that is alone in it.

    Such a step has no `wait` spans, so a rank that is inside torch may only be waiting for another.
    """
    causes = {
        process.rank: cause
        for process in books.table.processes
        if (cause := leading_cause(books.profile(row, [process]).split(), at_least=excess / 2))
        and not cause.call.startswith(("torch.", "accelerate.", ".wait"))
    }
    rank, cause = max(causes.items(), key=lambda item: item[1].seconds, default=(None, None))
    return rank if len(causes) == 1 and len(books.table.processes) > 1 else None, cause
