"""What a run says of its devices' memory: the account at an error, the account of a typical step, and the headroom."""

from dataclasses import dataclass
from itertools import pairwise

from otel_train import names
from otel_train.analysis.model.run import OutOfMemory, RecordedRun
from otel_train.record import tables
from otel_train.record.memory import Account
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.summary import Crash, RankStep

_MESSAGE_LENGTH = 900  # A state file keeps only so much of one.


def note_error(run: RecordedRun, process: Process, span: SpanData) -> None:
    """Keep the account on a span that has failed. Each span that the error passed through has a copy."""
    account = tables.decode(span.attributes, names.MEMORY_ACCOUNT, Account)
    if account is not None and account.at == "error":
        details = next((event.attributes for event in span.events if event.name == names.EXCEPTION), {})
        step, key = span.number(names.STEP), _key_of(process, details.get(names.EXCEPTION_MESSAGE))
        run.out_of_memory[key] = OutOfMemory(process, None if step is None else int(step), account)


def error_of(run: RecordedRun, process: Process, crash: Crash) -> OutOfMemory | None:
    """Return the error that this crash was, if it has an account. The process may have caught others before it."""
    return run.out_of_memory.get(_key_of(process, crash.message))


def _key_of(process: Process, message: object) -> tuple[Process, int, str]:
    return process, process.pid, " ".join(str(message or "").split())[:_MESSAGE_LENGTH]


@dataclass
class Usage:
    """How much of its device one process uses in the measured training."""

    process: Process
    typical: Account | None  # At the peak of a step.
    step: int | None  # Which step that was.
    highest: float
    usable: float | None
    retries: int  # Of the allocator, after the first step.
    steps_with_retries: list[int]
    rise: float  # In what stays allocated between steps, after the first.
    errors: int  # Of running out of memory, after the first step.

    @property
    def share(self) -> float:
        return self.highest / self.usable if self.usable else 0.0


def usages(run: RecordedRun) -> list[Usage]:
    """Return the usage of each process that has an accelerator, fullest first."""
    by_process: dict[Process, list[RankStep]] = {}
    for step in run.measured.steps:
        for rank in step.everyone:
            if rank.memory.device is not None:
                by_process.setdefault(rank.process, []).append(rank)
    failed = {(error.process, error.step) for error in run.out_of_memory.values()}
    found = [
        _usage(steps, {step for process, step in failed if process == steps[0].process})
        for steps in by_process.values()
    ]
    return sorted(found, key=lambda usage: (-usage.share, -usage.highest, usage.process))


def _usage(steps: list[RankStep], failed: set[int | None]) -> Usage:
    """Leave out what a caught error has done to the peak and the retries, and what came before the first step."""
    watched = [(step.number, account) for step in steps if (account := step.memory.account) and account.at == "peak"]
    settled = sorted(watched[1:] or watched, key=lambda pair: pair[1].allocated)  # The first has no optimizer's state.
    number, typical = settled[len(settled) // 2] if settled else (None, None)
    levels: list[float] = [account.allocated for _, account in watched] or [
        0.0 if failed else steps[0].memory.peak or 0.0
    ]
    retries = {}
    for before, step in pairwise(steps):
        has_error = (step.memory.errors or 0) > (before.memory.errors or 0)
        if not (step.crash or has_error or any(before.number < (number or 0) <= step.number for number in failed)):
            levels.append(step.memory.peak or 0.0 if step.memory.peak != before.memory.peak else 0.0)
            retries[step.number] = max(int((step.memory.retries or 0) - (before.memory.retries or 0)), 0)
    errors = int((steps[-1].memory.errors or 0) - (steps[0].memory.errors or 0))
    usable = watched[-1][1].usable if watched else None
    with_retries = [number for number, count in retries.items() if count]
    limit = usable or steps[-1].memory.device_limit
    between = [step.memory.device or 0.0 for step in steps[1:] or steps]
    rise = max(between[-2:]) - between[0]
    return Usage(
        steps[0].process, typical, number, max(levels), limit, sum(retries.values()), with_retries, rise, errors
    )
