"""Another thread holds the GIL while the training thread needs it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from otel_train.analysis.diagnosis.books import Books
from otel_train.analysis.diagnosis.finding import Finding, cost
from otel_train.analysis.diagnosis.price import Gain
from otel_train.analysis.model.causes import leading_cause
from otel_train.analysis.model.ledger import EXCESS, Entry
from otel_train.record import stacks
from otel_train.record.breakdown import Part

_SHARE = 0.15
_LEAST_EVIDENCE = 0.3  # Sampled seconds.
_UNSEEN = 1.5  # Each wait is short and there are many, so a part is slowed by more than the samples show.


def find(books: Books) -> Iterator[Finding]:
    table = books.table
    if not any(stack.kind == stacks.THREAD for stack in books.run.stack_profile.sampled):
        return
    profiles = {process: books.profile(table.has_detail, [process]) for process in table.processes}
    lost = {process: profile.seconds(kinds=(stacks.THREAD,)) for process, profile in profiles.items()}
    worst = max(lost, key=lambda process: sum(lost[process].values()))
    seconds, cause = sum(lost[worst].values()), leading_cause(lost[worst])
    if cause is None or min(seconds * profiles[worst].steps, profiles[worst].evidence(lost[worst])) < _LEAST_EVIDENCE:
        return
    is_alone = len(lost) > 1 and sum(sum(own.values()) >= seconds / 2 for own in lost.values()) == 1
    by_part: defaultdict[Part, float] = defaultdict(float)
    for stack in (stack for stack in lost[worst] if stack.part in table.parts):
        by_part[stack.part] += lost[worst][stack]

    def entries(times: float) -> list[Entry]:
        if not is_alone:
            return [e for part, s in by_part.items() for e in books.up_to(np.full(len(books.wall), times * s), part)]
        late = books.late[:, table.processes.index(worst)]
        return [Entry(EXCESS, p, late[:, table.parts.index(p)].clip(max=times * s), worst) for p, s in by_part.items()]

    if books.admits(seen := entries(1.0), _SHARE):
        thread = max(cause.stacks, key=cause.stacks.__getitem__).thread
        # Each launch lets the GIL go, so on a device some of each wait runs beside the kernel that was just launched.
        is_ceiling = not books.is_on_cpu
        lost_time = f"{'up to ' * is_ceiling}{cost(books.seconds(seen), books.step_seconds)}"
        summary = (
            f"Thread `{thread}`{f' of rank {worst.rank}' if is_alone else ''} holds the GIL in {cause}, and the "
            f"training thread waits for it for {lost_time} a step on average."
        )
        remedy = "Move that work to another process, or have the thread sleep or block when it has nothing to do."
        gain = Gain.CEILING if is_ceiling else Gain.KNOWN
        yield books.finding("contention", seen, summary, remedy, cause, gain=gain, phase=None, target=None)
        books.claim(entries(_UNSEEN - 1))
