"""Finds memory that grows steadily: a rank's on the host, its workers', or its device's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from otel_train.analysis.diagnosis.checks.stops import Stop
from otel_train.analysis.diagnosis.finding import Finding, duration
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.record.blame import ranks_in_words
from otel_train.record.history import DEVICE_MEMORY, HOST_MEMORY, SECONDS, TOKENS, WORKER_MEMORY
from otel_train.record.memory import Growth
from otel_train.record.memory_words import in_units, on_keeping, tensors_in_words

_FEWEST = 6  # Readings.
_MIN_BYTES = 64e6
_OF_DEVICE = 0.1  # On a small device, this share of it is enough.
_MIN_GROWTH = 0.05
_EXPLAINED = 0.5  # The share of the growth that tensors must come to, to be named as its cause.
_KEPT_TENSORS = "Look for tensors that are kept from step to step, as when a loss is summed without detach() or item()."
_KINDS = {
    HOST_MEMORY: ("The host memory of {}", f"{_KEPT_TENSORS} Or for a list or a cache that only grows."),
    DEVICE_MEMORY: ("The device memory of {}", _KEPT_TENSORS),
    WORKER_MEMORY: (
        "The memory of the DataLoader workers of {}",
        "Look for a cache in the data set. A worker also copies each Python object that it reads, so keep large "
        "lists in NumPy or Arrow arrays.",
    ),
}


class _Leak(NamedTuple):
    rate: float  # Bytes a step.
    first: float
    last: float
    history: StepHistory


def find(run: RecordedRun, stops: list[Stop]) -> tuple[list[Finding], list[Finding]]:
    """Return the findings of the stops, with each that follows from a leak put down to it, and those of the leaks."""
    stops = list(stops)
    found = [finding for view in run.views for finding in _of_role(view, stops)]
    return [stop.finding for stop in stops], found


def _of_role(run: RecordedRun, stops: list[Stop]) -> Iterator[Finding]:
    """Yield one role's leaks, and replace each of the `stops` that one of them explains."""
    for column, (subject, remedy) in _KINDS.items():
        least = min(_MIN_BYTES, _OF_DEVICE * _device_limit(run)) if column == DEVICE_MEMORY else _MIN_BYTES
        leaks = [leak for history in run.measured.histories if (leak := _leak_in(history, column, least))]
        if not (leaks := [leak for leak in leaks if not _follows_the_batch(run, column, leak)]):
            continue
        worst = max(leaks, key=lambda leak: leak.rate)
        ranks = {leak.history.process.rank for leak in leaks}
        grows = (
            f"{subject.format(ranks_in_words(ranks))} grows by {'up to ' if len(ranks) > 1 else ''}"
            f"{in_units(worst.rate)} a step, from {in_units(worst.first)} to {in_units(worst.last)}"
        )
        holders, remedy = _holders(run, column, worst) or ("", remedy)
        limit, steps_left = _room(run, column, worst, leaks)
        outlook = ""
        if limit is not None:
            time_left = duration(steps_left * float(np.median(worst.history[SECONDS])))
            outlook = (
                f" At that rate the limit of {in_units(limit)} is reached in {steps_left:,.0f} steps ({time_left})."
            )
        is_much = worst.last >= 1.5 * worst.first or steps_left * worst.rate < worst.last / 4
        for index, stop in enumerate(stops):
            crash, may_follow = stop.finding, stop.ran_out_of_memory or (stop.was_killed and column != DEVICE_MEMORY)
            if not (may_follow and crash.launch == run.launch.id and crash.rank in (*ranks, None)):
                continue
            if stop.error is not None:  # Its account says what held the memory.
                outlook = ""
            elif is_much:
                summary = f"{crash.summary} Most likely a leak is the cause: {grows[0].lower()}{grows[1:]}."
                stops[index], outlook = stop._replace(finding=replace(crash, summary=summary, advice=remedy)), ""
        rank = next(iter(ranks)) if len(ranks) == 1 else None
        yield Finding("leak", f"{grows}.{holders}{outlook}", remedy, rank=rank, role=run.role)


def _device_limit(run: RecordedRun) -> float:
    return min((rank.memory.device_limit or np.inf for rank in run.rank_steps[-1:]), default=np.inf)


def _latest_census(run: RecordedRun, column: str, leak: _Leak) -> tuple[int, Growth | None]:
    ranks = (rank for step in reversed(run.measured.steps) for rank in step.everyone)
    own = ((rank.number, rank.memory.growth) for rank in ranks if rank.process == leak.history.process)
    found = ((step, growth) for step, growth in own if growth and growth.is_host == (column == HOST_MEMORY))
    return (0, None) if column == WORKER_MEMORY else next(found, (0, None))


def _follows_the_batch(run: RecordedRun, column: str, leak: _Leak) -> bool:
    """Return whether what grows is only the latest batch's result, in a job whose batches grow."""
    tokens, growth = leak.history[TOKENS][~np.isnan(leak.history[TOKENS])], _latest_census(run, column, leak)[1]
    if growth is None or not growth.tensors or len(tokens) < _FEWEST:
        return False
    first, *_, last = map(np.median, np.array_split(tokens, 3))
    return bool(last >= 1.2 * first) and all(tensors.count <= 2 for tensors in growth.tensors)


def _holders(run: RecordedRun, column: str, leak: _Leak) -> tuple[str, str] | None:
    """Return the sentence on what the latest census found to grow, and the advice for that. Otherwise return None."""
    step, growth = _latest_census(run, column, leak)
    if growth is None:
        return None
    if sum(tensors.bytes for tensors in growth.tensors) < _EXPLAINED * growth.bytes:
        where = "Look for a list or a cache of other objects that only grows, or for a leak in native code."
        return " The tensors that Python can reach explain little of it.", where if growth.is_host else _KEPT_TENSORS
    named = [tensors for tensors in growth.tensors[:2] if tensors.bytes >= growth.tensors[0].bytes / 4]
    return f" By step {step:,} it kept {'; and '.join(map(tensors_in_words, named))}.", on_keeping(named[0])


def _leak_in(history: StepHistory, column: str, least: float) -> _Leak | None:
    is_read = ~np.isnan(history[column]) & (np.arange(len(history)) > 0)
    steps, held = (history.counts.cumsum() - history.counts)[is_read], history[column][is_read]
    if len(held) > 1 and held[-1] < held[-2]:  # The last step is read at exit, when the program may have freed it all.
        steps, held = steps[:-1], held[:-1]
    for skipped in (len(held) // 8, len(held) // 2):  # It may begin late.
        if (rate := _steady_rise(steps[skipped:], held[skipped:], least)) is not None:
            return _Leak(rate, float(held[0]), float(held[-1]), history)
    return None


def _steady_rise(steps: Array, held: Array, least: float) -> float | None:
    """Return the bytes gained a step if they still rise at the end, going by the lowest reading of each stretch."""
    if len(held) < _FEWEST:
        return None
    stretches = np.array_split(np.arange(len(held)), min(len(held) // 2, 8))
    lowest = [stretch[held[stretch].argmin()] for stretch in stretches]
    rates = np.diff(held[lowest]) / np.diff(steps[lowest])
    growth = held[lowest[-1]] - held[lowest[0]]
    rate = growth / (steps[lowest[-1]] - steps[lowest[0]])
    is_rising = rates >= rate / 3
    last = held[stretches[-1]]
    goes_on = is_rising[-1] and last[len(last) // 2 :].min() > last.min()
    is_large = growth >= max(least, _MIN_GROWTH * held[lowest[0]])
    return float(rate) if is_large and goes_on and is_rising.mean() >= 0.7 else None


def _room(run: RecordedRun, column: str, worst: _Leak, leaks: list[_Leak]) -> tuple[float | None, float]:
    """Return the limit, or None if it is not known, and the steps until it is reached."""
    process = worst.history.process
    if column == DEVICE_MEMORY:
        memory = next((rank.memory for rank in reversed(run.rank_steps) if rank.process == process), None)
        limit, used, rate = memory and memory.device_limit, (memory and memory.peak) or worst.last, worst.rate
    else:
        neighbours = [history for history in run.measured.histories if history.process.host == process.host]
        latest = {history.process: history for history in neighbours}.values()
        limit = run.launch.memory_limits.get(process.host)
        used = sum(_latest(history[kind]) for history in latest for kind in (HOST_MEMORY, WORKER_MEMORY))
        rate = sum(leak.rate for leak in leaks if leak.history.process.host == process.host)
    return (limit, max(limit - used, 0) / rate) if limit else (None, np.inf)


def _latest(readings: Array) -> float:
    return float(readings[~np.isnan(readings)][-1:].sum())
