"""Keeps what is left of a ledger as findings claim its entries, and holds the one gate that every finding passes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis import price
from otel_train.analysis.diagnosis.finding import MAX_STEPS, Finding, cost, count, duration
from otel_train.analysis.model.causes import Cause
from otel_train.analysis.model.ledger import CHANGE, LEVEL, Entry, Ledger, by_step
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.model.shapes import heavy
from otel_train.analysis.model.stack_profile import StackProfile
from otel_train.analysis.model.step_history import Array
from otel_train.phases import phase_named
from otel_train.record.breakdown import WAITING, Part
from otel_train.record.process import Process
from otel_train.record.stacks import Code

_LEAST_SECONDS = 0.2  # Over the whole training.
LEAST_SHARE = 0.03
CHANGE_SHARE = 0.05
_STALL = 10  # Usual steps.
_MAX_COMPARED = 200  # Usual steps, whose stacks a slow step's are set against.


def _may_be_at_fault(part: Part) -> bool:
    """Return False for tracing, which is ours, for resuming, which is start-up, and for a wait for another role."""
    is_for_a_role = part.phase == names.WAIT and part != WAITING
    return not (is_for_a_role or phase_named(part.phase).is_ours or part.phase == names.RESUME)


class Books:
    """One role's ledger. A finding claims its entries, so no second is in two findings."""

    def __init__(self, whole: RecordedRun, ledger: Ledger) -> None:
        self.whole, self.ledger, self.table = whole, ledger, ledger.table
        self.run = ledger.run  # The role's view of the whole run, or that run itself if it has one role.
        self.level, self.change, self.late = ledger.level.copy(), ledger.change.copy(), ledger.late.copy()
        self.wall = self.table.wall
        self.step_seconds = self.table.mean(self.wall)
        self.usual_step = float(np.median(self.wall - ledger.change.sum(axis=1)))
        self.is_on_cpu = self.run.launch.device_type == "cpu"
        self.judged_parts = [part for part in self.table.parts if _may_be_at_fault(part)]
        self.explained = np.zeros(len(self.wall))  # The change that has been claimed, by row.
        self.for_more_work = np.zeros(len(self.wall))  # The change that goes with a step's having more work, by row.
        self.blamed: set[Process] = set()
        self.named_classes: set[tuple[str, str | None]] = set()  # Of modules, each with the class around it.
        self._named: dict[Code, float] = {}  # The seconds a step of the findings so far, by their place in the code.

    def parts_of(self, *phases: str) -> list[Part]:
        return [part for part in self.table.parts if part.phase in phases]

    def left(self, *parts: Part, patterns: Collection[str] = (LEVEL, CHANGE)) -> list[Entry]:
        """Return what is still unclaimed of the typical rank's time in these parts."""
        return [
            Entry(pattern, part, seconds[:, self.table.parts.index(part)].copy())
            for part in parts
            for pattern, seconds in ((LEVEL, self.level), (CHANGE, self.change))
            if pattern in patterns and part in self.table.parts
        ]

    def claimed_in(self, part: Part) -> float:
        """Return the mean seconds a step that findings have claimed so far of the typical rank's time in a part."""
        column, ledger = self.table.parts.index(part), self.ledger
        return self.table.mean((ledger.level + ledger.change - self.level - self.change)[:, column])

    def up_to(self, seconds: Array, *parts: Part) -> list[Entry]:
        """Return entries for as much of these seconds as the parts still hold in each row, the level first."""
        entries = []
        for entry in self.left(*parts):
            entries.append(entry.with_seconds(np.minimum(entry.seconds, seconds)))
            seconds = seconds - entries[-1].seconds
        return entries

    def share_of(self, share: float, *parts: Part) -> list[Entry]:
        return [entry.with_seconds(entry.seconds * min(share, 1.0)) for entry in self.left(*parts)]

    def by_row(self, figure: Callable[[JobStep], float]) -> Array:
        """Return a figure that only spans give, for each row. A row without them gets the mean of the others."""
        has_spans = self.table.has_detail & self.table.steps.astype(bool)
        known = [figure(step) for step in self.table.steps[has_spans]]
        figures = np.full(len(has_spans), np.mean(known))
        figures[has_spans] = known
        return figures

    def profile(self, rows: Array, processes: Collection[Process] | None = None) -> StackProfile:
        """Return the stacks of these rows' steps, on these processes or else on all that have not been blamed."""
        ranks = (rank for step in self.table.steps[rows] if step is not None for rank in step.ranks.values())
        if processes is None:
            return self.run.stack_profile_of_ranks(rank for rank in ranks if rank.process not in self.blamed)
        return self.run.stack_profile_of_ranks(rank for rank in ranks if rank.process in processes)

    def profile_of_some(self, rows: Array) -> StackProfile:
        return self.profile(np.flatnonzero(rows)[:: rows.sum() // _MAX_COMPARED + 1])

    def seconds(self, entries: Sequence[Entry]) -> float:
        """Return the entries' mean seconds a step."""
        return self.table.mean(by_step(entries)) if entries else 0.0

    def largest_first(self, entries: Sequence[Entry]) -> list[Entry]:
        return sorted((entry for entry in entries if entry.seconds.any()), key=lambda entry: -self.seconds([entry]))

    def admits(self, entries: Sequence[Entry], share: float) -> bool:
        """Return whether the entries are large enough for a finding that needs this share of the steps' time."""
        is_level = any(entry.pattern == LEVEL for entry in entries)  # Then warm-up has it too.
        seconds, steps = self.seconds(entries), self.run.measured.step_count if is_level else self.table.weights.sum()
        return seconds * steps >= _LEAST_SECONDS and seconds >= max(share, LEAST_SHARE) * self.step_seconds

    def has_a_stall(self, entries: Sequence[Entry]) -> bool:
        """Return whether one step loses so much to the entries that they are a finding, whatever their share."""
        return bool(by_step(entries).max() >= max(_LEAST_SECONDS, _STALL * self.usual_step))

    def rows_of(self, entries: Sequence[Entry]) -> Array:
        """Return the rows that the entries fall in. That is all of them, unless half or fewer hold most of the time."""
        seconds = by_step(entries)
        rows = heavy(seconds)
        is_in_few = self.table.mean(rows) <= 0.5 and self.table.total(seconds * rows) >= 0.8 * self.table.total(seconds)
        return rows if is_in_few else np.ones_like(rows)

    def steps_in(self, rows: Array) -> str:
        """Return words such as "4 of 20 steps"."""
        return f"{round(self.table.total(rows)):,} of {count(round(self.table.weights.sum()), 'step')}"

    def in_words(self, entries: Sequence[Entry]) -> str:
        """Return words such as "1.9 s (31%) a step", or "3.1 s in 2 of 40 steps (20% of the time)"."""
        if (rows := self.rows_of(entries)).all():
            return f"{cost(self.seconds(entries), self.step_seconds)} a step"
        held = self.table.total(by_step(entries) * rows)
        return f"{duration(held)} in {self.steps_in(rows)} ({held / self.table.total(self.wall):.0%} of the time)"

    def is_said(self, cause: Cause | None, entries: Sequence[Entry]) -> bool:
        """Return whether a finding of a like size has named this cause, so that these entries would add little."""
        return cause is not None and self._named.get(cause.code, 0.0) > self.seconds(entries) / 2

    def claim(self, entries: Sequence[Entry]) -> None:
        """Take the entries out of the books. They hold no excess that is not one rank's."""
        for entry in (entry for entry in entries if entry.process is not None or entry.pattern in (LEVEL, CHANGE)):
            column = self.table.parts.index(entry.part)
            if entry.process is not None:
                held = self.late[:, self.table.processes.index(entry.process), column]
            else:
                held = (self.level if entry.pattern == LEVEL else self.change)[:, column]
            held -= np.minimum(entry.seconds, held)

    def finding(
        self,
        kind: str,
        entries: Sequence[Entry],
        summary: str,
        advice: str,
        cause: Cause | None = None,
        *,
        gain: price.Gain = price.Gain.KNOWN,
        rows: Array | None = None,
        **fields: Any,
    ) -> Finding:
        """Claim the entries, price them, and return their finding. `fields` replace those that the entries give."""
        self.claim(entries)
        if cause is not None and kind != "slow_step":
            self._named[cause.code] = self.seconds(entries)
        totals: dict[Part, float] = {}
        for entry in entries:
            totals[entry.part] = totals.get(entry.part, 0.0) + self.table.total(entry.seconds)
        part, process = max(totals, key=totals.__getitem__), entries[0].process
        steps = self.table.numbers[self.rows_of(entries) if rows is None else rows]
        given = {
            "seconds": self.seconds(entries),
            "rank": process and process.rank,
            "phase": part.phase or None,
            "target": part.target,
            "code": cause and cause.code,
            "steps": steps[:MAX_STEPS].tolist(),
            "role": self.run.role,
        }
        prices = price.of_entries(self.whole, self.ledger, entries, gain)
        return Finding(kind, summary, advice, **given | prices | fields)
