"""The device waits for the host, and no function of the program's is to blame: the launches themselves are."""

from collections.abc import Iterator, Sequence

import numpy as np

from otel_train.analysis.diagnosis import advice, price
from otel_train.analysis.diagnosis.books import Books
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.causes import Cause, leading_cause
from otel_train.analysis.model.ledger import Entry
from otel_train.analysis.model.stack_profile import StackProfile
from otel_train.phases import TRAINING, phase_named
from otel_train.record import stacks
from otel_train.record.blame import in_words
from otel_train.record.breakdown import Part

_READ_SHARE, _LAUNCH_SHARE = 0.15, 0.3
_LEAST_EVIDENCE = 0.2  # Sampled seconds.
_LEAST_WAIT = 0.25  # Of the idle time. A read at which the host waits less has held it back from little.


def find(books: Books) -> Iterator[Finding]:
    profile = books.profile(books.table.has_detail)
    if not profile.host_bound.steps:
        return
    parts = [part for part in books.judged_parts if not phase_named(part.phase).is_non_training]
    reads = {stack: s for stack, s in profile.split(kinds=(stacks.READ,)).items() if stack.part in parts}
    if (read := leading_cause(reads)) is not None and profile.evidence(read.stacks) >= _LEAST_EVIDENCE:
        entries = _idle_in(books, profile, list({stack.part for stack in read.stacks}))
        if books.admits(entries, _READ_SHARE) and read.seconds >= _LEAST_WAIT * books.seconds(entries):
            yield _stopped_by_a_read(books, entries, read)
    entries = _idle_in(books, profile, [part for part in parts if _launches_set_the_pace(profile, part)])
    if books.admits(entries, _LAUNCH_SHARE):
        yield _small_kernels(books, entries)


def _launches_set_the_pace(profile: StackProfile, part: Part) -> bool:
    """Return whether the host launched the model's work in this part, and the device waited for those launches.

    Generation is left out. It reads each token, and an engine's kernels may be where our marks do not see them.
    """
    phase = phase_named(part.phase)
    return (phase.is_forward_pass or phase.stage == TRAINING) and profile.host_bound.is_bound_by_launches(part)


def _idle_in(books: Books, profile: StackProfile, parts: Sequence[Part]) -> list[Entry]:
    """Return entries for the device's idle time in these parts, less what other findings have claimed there."""
    entries = []
    for part in parts:
        idle = profile.host_bound.parts[part].likely / profile.host_bound.steps - books.claimed_in(part)
        entries += books.up_to(np.full(len(books.wall), max(idle, 0.0)), part)
    return books.largest_first(entries)


def _where(entries: Sequence[Entry]) -> str:
    *others, last = dict.fromkeys(in_words(entry.part) for entry in entries)
    return f"{', '.join(others)} and {last}" if others else last


def _stopped_by_a_read(books: Books, entries: list[Entry], read: Cause) -> Finding:
    summary = (
        f"The device waits for the host for about {books.in_words(entries)}, in {_where(entries)}. The host keeps "
        f"stopping to read a value in {read}, so it cannot launch ahead."
    )
    # With the read gone, the host can also use the lead that it had in the phases before.
    most = books.step_seconds * (books.run.stack_profile.host_bound.share or 0.0)
    ceiling = price.of_a_step(books.whole, most, books.step_seconds, price.Gain.CEILING)
    return books.finding("host_bound", entries, summary, advice.READ_ON_DEVICE, read, gain=price.Gain.NONE, **ceiling)


def _small_kernels(books: Books, entries: list[Entry]) -> Finding:
    summary = (
        f"The device waits for the host for up to {books.in_words(entries)}, in {_where(entries)}. "
        f"{advice.SMALL_KERNELS}"
    )
    rows = [row for row in books.run.modules if row.kind == "module" and row.code]
    worst = max(rows, key=lambda row: row.idle, default=None)
    if worst is not None and len(rows) > 1 and worst.idle > books.seconds(entries) / 2:
        summary += f" Most of that is in `{worst.name}`."
    is_compiled = any(row.is_compiled for row in books.run.modules)
    remedy = advice.LAUNCH_LESS_COMPILED if is_compiled else advice.LAUNCH_LESS
    return books.finding("host_bound", entries, summary, remedy, gain=price.Gain.CEILING, target=None)
