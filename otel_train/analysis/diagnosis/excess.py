"""Findings about the ranks that hold the others up. They compare self time, and never two ranks' timestamps."""

from collections.abc import Iterator

import numpy as np

from otel_train.analysis.diagnosis import advice
from otel_train.analysis.diagnosis.books import CHANGE_SHARE, Books
from otel_train.analysis.diagnosis.explainers import more_work, throttling
from otel_train.analysis.diagnosis.finding import Finding, cost, duration
from otel_train.analysis.diagnosis.locate import cause_of_excess, mostly_in
from otel_train.analysis.diagnosis.slow_steps import slow_step
from otel_train.analysis.model.causes import Cause
from otel_train.analysis.model.lateness import habitually_late
from otel_train.analysis.model.ledger import EXCESS, Entry, typical_of
from otel_train.analysis.model.shapes import heavy
from otel_train.analysis.model.step_history import Array
from otel_train.phases import phase_named
from otel_train.record.blame import in_words
from otel_train.record.pace import is_slow
from otel_train.record.process import Process

_IMBALANCE_SHARE = 0.15
_CPU_JITTER_SHARE = 0.3  # Ranks that do the same work on shared cores drift this far apart by chance.
_FEWEST_STEPS = 4  # In which some rank is late, for an imbalance.
_MAX_PEERS = 16  # Whose stacks a straggler's are set against.
_WHY_THAT_RANK = "See why that rank runs it, or is slower at it, and the others are not."
_UNKNOWN_WORK = "Its tokens and FLOPs are not known, so first see whether it gets larger inputs than the others."
_DEVICE = (
    "Check that rank's device and node for throttling and other jobs; `otel-train profile --rank {}` shows its kernels."
)


def find(books: Books) -> Iterator[Finding]:
    """Yield a finding for each rank that is late beyond chance, even behind a slower one, and then for what is left."""
    if not books.late.any():
        return
    loaded = more_work.of_ranks(books)
    books.late -= loaded
    habits = habitually_late(books.table, books.late, CHANGE_SHARE)
    books.blamed.update(habits)
    for process, found in habits.items():
        entries = books.largest_first(found)
        serial = [entry for entry in entries if _is_done_for_all(books, entry)]
        yield from (_serial(books, process, entry) for entry in serial if books.admits([entry], CHANGE_SHARE))
        if books.admits(own := [entry for entry in entries if entry not in serial], CHANGE_SHARE):
            yield _straggler(books, process, own)
    yield from _imbalance(books, loaded)
    yield from _lone_delays(books)


def _is_done_for_all(books: Books, entry: Entry) -> bool:
    is_shared = phase_named(entry.part.phase).is_done_for_all or entry.part in books.run.measured.facts.remote
    return is_shared and entry.process is not None and entry.process.rank == 0


def _serial(books: Books, process: Process, entry: Entry) -> Finding:
    rows, cause, (steps, size) = heavy(entry.seconds), _cause(books, process, entry), _extent(books, entry)
    summary = f"Rank 0 does {in_words(entry.part)} for all the ranks, which adds {size} to {steps}{mostly_in(cause)}"
    remedy = "That is usual. To save the time, do it less often or in the background."
    remedy = advice.with_switches(books.run, entry.part.phase, remedy)
    return books.finding("serial", [entry], summary, remedy, cause, rows=rows)


def _straggler(books: Books, process: Process, entries: list[Entry]) -> Finding:
    first, in_part = entries[0], books.table.of(entries[0].part)
    rows, cause, (steps, size) = heavy(first.seconds), _cause(books, process, first), _extent(books, first)
    own, peers = np.median(in_part[rows, books.table.processes.index(process)]), np.median(typical_of(in_part[rows]))
    summary = (
        f"Rank {process.rank} holds up {steps} by {size} in {in_words(first.part)}: it takes {duration(own)} there, "
        f"and the others {duration(peers)}."
    )
    remedy = phase_named(first.part.phase).straggler_advice or _DEVICE.format(process.rank)
    if phase_named(first.part.phase).runs_model and not more_work.is_measured(books):
        remedy = f"{_UNKNOWN_WORK} {remedy}"
    if cause is not None:
        summary += f" The difference is{mostly_in(cause).removeprefix(',')}"
        remedy = advice.for_cause(books.run, cause, _WHY_THAT_RANK)
    elif phase_named(first.part.phase).is_model_work and (
        throttled := throttling.of_straggler(books.run, process, set(books.table.numbers[rows].tolist()))
    ):
        summary, remedy = f"{summary} {throttled}", throttling.ADVICE
    for entry in entries[1:4]:
        if (seconds := books.seconds([entry])) >= 0.1 * books.seconds(entries):
            where = in_words(entry.part) + mostly_in(_cause(books, process, entry))
            summary += f" Another {duration(seconds)} a step is lost in {where}"
    step = None if rows.sum() >= 0.8 * in_part.any(axis=1).sum() else int(books.table.numbers[rows][0])
    return books.finding("straggler", entries, summary, remedy, cause, rows=rows, step=step)


def _extent(books: Books, entry: Entry) -> tuple[str, str]:
    """Return the words for the steps in which a rank is late, and for how much it is late in them."""
    rows, seconds = heavy(entry.seconds), books.seconds([entry])
    if rows.all():
        return "every step", cost(seconds, books.step_seconds)
    size = f"{duration(entry.seconds[rows].mean())} ({seconds / books.step_seconds:.0%} of the time)"
    return books.steps_in(rows), size


def _cause(books: Books, process: Process, entry: Entry) -> Cause | None:
    """Return what the process runs in the steps in which it is late, and its peers do not."""
    rows, peers = heavy(entry.seconds), [other for other in books.table.processes if other != process][:_MAX_PEERS]
    own, excess = books.profile(rows, [process]), float(entry.seconds[rows].mean())
    return cause_of_excess(own, books.profile(rows, set(peers)), entry.part, excess) if own.sampled else None


def _imbalance(books: Books, loaded: Array) -> Iterator[Finding]:
    """Yield a finding if the ranks' work is uneven. It costs what sharing the work out evenly would save."""
    table, by_rank = books.table, books.table.weights @ loaded.sum(axis=2)
    rank = table.processes[int(by_rank.argmax())].rank if by_rank.max() >= 0.8 * by_rank.sum() > 0 else None
    if rank is not None and by_rank.max() < CHANGE_SHARE * table.total(books.wall):
        rank = None
    late = loaded if rank is not None else books.late + loaded
    part, sums = table.parts[int((table.weights @ late.max(axis=1)).argmax())], late.sum(axis=2)
    lag = Entry(EXCESS, part, np.minimum(sums.max(axis=1), books.ledger.lag()))
    rows = heavy(lag.seconds)
    has_more_work, runs_model = loaded.sum() >= late.sum() / 2, phase_named(part.phase).runs_model
    share = _CPU_JITTER_SHARE if books.is_on_cpu and runs_model and not has_more_work else _IMBALANCE_SHARE
    if rows.sum() < _FEWEST_STEPS or not books.admits([lag], share if rank is None else CHANGE_SHARE):
        return
    entries = [lag.with_seconds(lag.seconds * (1 - sums.mean(axis=1) / sums.max(axis=1).clip(min=1e-12)))]
    words, where = cost(books.seconds(entries), books.step_seconds), in_words(part)
    summary = f"The slowest rank changes from step to step, mostly for its time in {where}. "
    summary += f"Waiting for it costs {words} a step."
    remedy = "Balance the work across the ranks: pack sequences, group them by length, or cap the longest."
    if has_more_work:
        who = "Whichever rank has the most work" if rank is None else f"Rank {rank}"
        summary = f"{who} adds {words} a step, mostly in {where}, with {more_work.against_peers(books, loaded, part)}."
    elif not runs_model:
        remedy = "Look for what makes that phase's time vary, since each step waits for the worst case."
    if rank is None:
        books.late[:] = 0.0
    yield books.finding("imbalance", entries, summary, remedy, rows=rows, rank=rank)


def _lone_delays(books: Books) -> Iterator[Finding]:
    """Yield the steps that were slow because one rank was late in them, with one finding for each part."""
    table, late = books.table, books.late
    late[-1][:, table.parts_where(lambda phase: phase.is_periodic)] = 0.0  # A final save is no fault.
    worst = late.max(axis=(1, 2), keepdims=True)
    lone = late * ((late == worst) & is_slow(books.usual_step + worst, books.usual_step))
    for column in np.flatnonzero(lone.any(axis=(0, 1))):
        ranks, part = np.flatnonzero(lone[:, :, column].any(axis=0)), table.parts[column]
        if not phase_named(part.phase).is_periodic or np.count_nonzero(lone[:, :, column]) <= 2:
            yield from slow_step(books, [Entry(EXCESS, part, lone[:, at, column], table.processes[at]) for at in ranks])
