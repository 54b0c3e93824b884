"""Samples this process's Python stacks. Taking one only notes it; they are made sense of in batches."""

import asyncio
import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_train.clock import clock
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.activity import is_blocking, without_tensors
from otel_train.monitor.stacks.cpu import BUSY, NativeThread, Usage, program_threads
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.rate import Rate
from otel_train.monitor.stacks.sites import Site, Sites
from otel_train.monitor.stacks.sources import source_of
from otel_train.monitor.stacks.workers import Workers
from otel_train.record import stacks
from otel_train.record.samples import Activity
from otel_train.record.state_file import StateFile
from otel_train.tape.trace import StampedTrace

_BATCH = 2.0  # Seconds. While steps are short, the export thread gets there first.
_LATE = 1_000_000
_STARTS_BACKWARD = "torch.autograd.graph"
_WAITS = (Activity.BLOCKED, Activity.SLEEP, Activity.SYNC)
_MAX_KEPT = 200_000  # Samples of a step that has not ended.
_MAX_ELSEWHERE = 8  # Spans on other threads or in tasks, in one sample.
_MAX_THREADS = 16  # Besides the training thread, in one sample. The newest are taken.


class Sample(NamedTuple):
    """One sample, whose site stands for the `seconds` before `time`."""

    time: int
    seconds: float
    site: Site
    span_id: int = 0  # Where the span is on another thread or in a task. Otherwise the time tells which was open.
    kind: str = ""  # Set for what is not the span's own time: stacks.WORKER or stacks.THREAD.
    thread: str = ""
    waiter: Site | None = None  # The training thread's own site, where `site` is that of a thread that it waits for.
    is_late: bool = False  # Whether the training thread had kept the GIL when the sample was due.


class _Taken(NamedTuple):
    time: int
    seconds: float
    had_to_wait: bool  # For the GIL, or for a core.
    held: float  # The seconds of that wait which were surely for the GIL.
    own: RawStack  # The training thread's.
    others: dict[int, RawStack]
    elsewhere: list[tuple[int, RawStack]]  # With a span's id.


class _Other(NamedTuple):
    name: str
    is_pooled: bool
    busy: float
    site: Site


class Sampler:
    """Takes and keeps samples. The monitor calls `sample`, and the export thread takes a step's with `between`."""

    def __init__(self, rate: Rate, state_file: StateFile) -> None:
        self.sites = Sites()
        self.workers = Workers(rate)
        self.training_task: Any = None  # The loop's own, in a notebook for one.
        self._rate = rate
        self._step: StampedTrace | None = None  # It is None while sampling is paused.
        self._steps = 0
        self._age = 0.0  # The seconds that have been sampled.
        self._state_file = state_file
        self._thread = 0
        self._reader = frames.ThreadReader(0)
        self._autograd: frames.ThreadReader | None = None
        self._without_a_core = 0.0  # The seconds for which the sampling thread has had none.
        self._chance = random.Random()
        self._last = self._due = self._reduced_at = clock.nanoseconds()
        self._elsewhere: dict[int, tuple[int, Any]] = {}
        self._taken: deque[_Taken] = deque()
        self._samples: deque[Sample] = deque(maxlen=_MAX_KEPT)
        self._usage = Usage()
        self._lock = threading.Lock()  # For our own threads.

    def step_began(self, step: StampedTrace) -> None:
        """Start or go on sampling the calling thread, which has begun this step."""
        if self._step is None:
            self._last, self._steps = clock.nanoseconds(), 0
        if self._thread != step.thread:
            self._thread, self._reader = step.thread, frames.ThreadReader(step.thread)
        self._step, self._steps = step, self._steps + 1
        is_in_task = not step.serves_remote_calls and asyncio._get_running_loop() is not None
        self.training_task = asyncio.current_task() if is_in_task else None
        if self._steps < 4 or self._steps % 32 == 0:  # The loop is seldom another.
            self.sites.steps_begin_on(self._reader.read())

    def autograd_runs_here(self) -> None:
        """Sample the calling thread whenever the training thread is in backward. An accelerator has one of its own."""
        if (ident := threading.get_ident()) not in (self._thread, self._usage.autograd.ident):
            self._usage.autograd, self._autograd = (
                NativeThread(ident, threading.get_native_id()),
                frames.ThreadReader(ident),
            )

    def pause(self) -> None:
        """Take no samples until the next step begins."""
        self._step = None

    @property
    def usual_interval(self) -> float:
        """Return the mean seconds between two samples by now, in a step that is not running late."""
        return self._rate.interval(self._age)

    def follow(self, span_id: int, task: Any) -> None:
        """Also sample this asyncio task, or else the calling thread, for a span that has opened there."""
        self._elsewhere[span_id] = threading.get_ident(), task

    def unfollow(self, span_id: int) -> None:
        """Stop sampling the thread or the task of a span that has ended."""
        self._elsewhere.pop(span_id, None)

    def sample(self) -> float:
        """Take a sample, and return the seconds until the next. They vary, so as not to fall in step with the loop."""
        now, step = clock.nanoseconds(), self._step
        if step is not None:
            # A thread that holds the GIL makes us late, so a sample stands for all the time since the last.
            seconds, self._last = (now - self._last) / 1e9, now
            self._age += seconds
            own, position = self.sites.trimmed(self._own_stack())
            had_to_wait = now - self._due >= _LATE
            held = self._waited_for_gil(now) if had_to_wait else 0.0
            elsewhere = list(self._stacks_elsewhere(own)) if self._elsewhere else []
            others = self._other_stacks(own, had_to_wait) if not elsewhere or had_to_wait else {}
            self._taken.append(_Taken(now, seconds, had_to_wait, held, own, others, elsewhere))
            # If the training thread takes the GIL and never gives it back, this is the last that is known of it.
            if position is not None:
                self._state_file.note_position(position)
            if not self._usage.busy:  # No rival for the GIL is sampled until it is known to be busy.
                with self._lock:
                    self._usage.measure(self._thread)
        if now - self._reduced_at > _BATCH * 1e9:
            self._reduce()
        is_late = step is not None and now > step.late_at
        delay = (self._rate.interval() if is_late else self.usual_interval) * (0.5 + self._chance.random())
        self._due = clock.nanoseconds() + int(delay * 1e9)
        return delay

    def _own_stack(self) -> RawStack:
        """Return the training thread's stack. While it is blocked in backward, autograd's frames go on top of it."""
        own = self._reader.read()
        if self._autograd is None or not own or source_of(own[0][0].co_filename).module != _STARTS_BACKWARD:
            return own
        return self._autograd.read() + own

    def _waited_for_gil(self, now: int) -> float:
        """Return the seconds by which this sample is late, less all the time without a core since the last late one."""
        before, self._without_a_core = self._without_a_core, clock.seconds_without_a_core(threading.current_thread())
        return (now - self._due) / 1e9 - (self._without_a_core - before)

    def _other_stacks(self, own: RawStack, had_to_wait: bool) -> dict[int, RawStack]:
        """Return other threads' stacks, if the training thread may be waiting for their work or for the GIL."""
        if own and is_blocking(own[0][0]):
            wanted = list(program_threads())
        elif had_to_wait:
            wanted = [ident for ident, busy in self._usage.busy.items() if busy >= BUSY]
        else:
            return {}
        return {ident: frames.of_thread(ident) for ident in wanted[-_MAX_THREADS:] if ident != self._thread}

    def _stacks_elsewhere(self, own: RawStack) -> Iterator[tuple[int, RawStack]]:
        innermost = {place: span_id for span_id, place in self._elsewhere.copy().items()}
        places = list(innermost)
        if len(places) > _MAX_ELSEWHERE:
            places = self._chance.sample(places, _MAX_ELSEWHERE)
        for thread, task in places:
            stack = None if task is None else frames.of_task(task)
            if stack and stack[0][0].co_name == "to_thread":
                stack = self._only_pooled_work() or stack
            if stack is None:
                stack = own if thread == self._thread else frames.of_thread(thread)
            yield innermost[thread, task], stack

    def _only_pooled_work(self) -> RawStack | None:
        """Return a pool thread's stack if all that work are in one function. A task does not say which one it uses."""
        pooled = filter(_is_pool_thread, map(frames.of_thread, list(program_threads())[-_MAX_THREADS:]))
        working = {code.function: stack for stack in pooled if (code := self.sites.innermost_users(stack))}
        return next(iter(working.values())) if len(working) == 1 else None

    def between(self, start: int, end: int) -> list[Sample]:
        """Return the samples from `start` up to `end`, and drop all earlier ones."""
        if self._reduced_at < end:
            self._reduce()
        with self._lock:
            while self._samples and self._samples[0].time < start:
                self._samples.popleft()
            found = []
            for sample in self._samples:
                if sample.time >= end:
                    break
                found.append(sample)
            return found

    def latest_site(self) -> Site | None:
        """Return where the step's time is going now. That may be a task or a thread that the training thread awaits."""
        self._reduce()
        with self._lock:
            return next((sample.site for sample in reversed(self._samples) if not sample.kind), None)

    def _reduce(self) -> None:
        with self._lock:
            self._reduced_at = clock.nanoseconds()
            batch = [self._taken.popleft() for _ in range(len(self._taken))]
            if batch:
                self._usage.measure(self._thread)
            found = [sample for taken in batch for sample in self._make_sense_of(taken)]
            found += self._contention(batch)
            found += [Sample(*heard, kind=stacks.WORKER) for heard in self.workers.receive()]
            self._samples.extend(sorted(found, key=lambda sample: sample.time))

    def _make_sense_of(self, taken: _Taken) -> Iterator[Sample]:
        time, seconds, own = taken.time, taken.seconds, taken.own
        for span_id, stack in taken.elsewhere:
            if (found := self.sites.of(stack, is_training_thread=stack is own)) is not None:
                yield Sample(time, seconds, found, span_id)
        site = self.sites.of(own, is_training_thread=True)
        if site is None or any(stack is own for _, stack in taken.elsewhere):
            return
        if site.activity is not Activity.BLOCKED:
            held = 0.0 if self._usage.has_rival else taken.held
            if held >= 0.8 * sys.getswitchinterval():
                site = site._replace(seen=without_tensors(site.seen))
            yield Sample(time, seconds, site, is_late=held * 1e9 >= _LATE)
        elif not taken.elsewhere:
            awaited = self._awaited(taken) or [site]
            yield from (Sample(time, seconds / len(awaited), other, waiter=site) for other in awaited)

    def _awaited(self, taken: _Taken) -> list[Site]:
        """Return the sites of the threads that the blocked training thread is most likely waiting for."""
        working = [other for other in self._others(taken) if other.site.is_users]
        pooled = [other for other in working if other.is_pooled]
        return [other.site for other in pooled or [other for other in working if other.busy >= BUSY]]

    def _contention(self, batch: list[_Taken]) -> Iterator[Sample]:
        """Yield samples of the time that the training thread lost to a thread which held the GIL.

        That takes three signs: we waited for the GIL, another thread is busy, and the training thread is blocked.
        """
        late = [taken for taken in batch if taken.had_to_wait]
        if not late or not self._usage.has_rival:
            return
        late_share = sum(taken.seconds for taken in late) / sum(taken.seconds for taken in batch)
        for taken in late:
            own = self.sites.of(taken.own, is_training_thread=True)
            rivals = [other for other in self._others(taken) if other.site.activity is not Activity.SLEEP]
            rival = max(rivals, key=lambda other: other.busy, default=None)
            if own and own.activity not in _WAITS and rival is not None and rival.busy >= BUSY:
                # A short hold of the GIL does not make us late, so a late sample stands for up to twice its time.
                lost = min(min(rival.busy, self._usage.training_blocked) / late_share, 2)
                site = rival.site._replace(seen=without_tensors(rival.site.seen))
                yield Sample(taken.time, taken.seconds * lost, site, kind=stacks.THREAD, thread=rival.name)

    def _others(self, taken: _Taken) -> Iterator[_Other]:
        """Yield the program's other threads, except those that have nothing to do."""
        for ident, stack in taken.others.items():
            name, is_pooled = self._usage.names.get(ident, ""), _is_pool_thread(stack)
            site = self.sites.of(stack) if name or is_pooled else None
            if site is not None and site.activity is not Activity.BLOCKED:
                yield _Other(name, is_pooled, self._usage.busy.get(ident, 0.0), site)


def _is_pool_thread(stack: RawStack) -> bool:
    """Return whether the stack is a pool thread's. The thread itself may be gone by the time that this is asked."""
    return any(code.co_filename.endswith(("futures/thread.py", "multiprocessing/pool.py")) for code, _ in stack[-4:])
