"""Notices that this rank has stopped making progress, and says so while it is still stuck."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from otel_train import names, threads
from otel_train.clock import clock
from otel_train.export.local import LocalRecord
from otel_train.faults import contained, say
from otel_train.monitor.blocking import WaitProbe, lock_polled_in
from otel_train.monitor.signs import Signs
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.sampler import Sampler
from otel_train.monitor.stacks.sites import Sites
from otel_train.record import layout, state
from otel_train.record.blame import find_hang, is_waiting, likeliest_stuck, of_role, open_part, still_at_work, who_works
from otel_train.record.process import Process
from otel_train.record.samples import Activity
from otel_train.record.spans import Attributes, SpanData
from otel_train.record.state import ORDINAL, PROGRESS, SEEN, THRESHOLD, RankState, WaitsOn
from otel_train.record.state_file import StateFile
from otel_train.signal_safe import Bell
from otel_train.tape.trace import StampedTrace

T = TypeVar("T")

_INTERVAL = 0.5
_PROBE_AFTER = 2.0  # Seconds without progress, or a quarter of the threshold if that is less.
_NEVER = 2**63
DEFAULT_SECONDS = 300.0


class Watchdog:
    """Exports a `hang` span and logs one line, once the state file shows no progress for longer than the threshold."""

    def __init__(
        self,
        process: Process,
        state_file: StateFile,
        seconds: float | None,
        epoch: int,
        local: LocalRecord | None,
        announce: Callable[[SpanData], None],
        sampler: Sampler | None,
    ) -> None:
        self._state_file = state_file
        self._fixed = seconds
        self._epoch = epoch
        self._local = local
        self._announce = announce
        self._sampler = sampler
        self.is_armed = False
        self.watched: StampedTrace | None = None  # A hang's span belongs to this trace, or else to the start-up's.
        self.signs: Signs | None = None  # They stand in for spans, before the first step and after the last.
        self._startup_ids = 0, 0
        self._world_size = process.world_size
        self._sites = sampler.sites if sampler else Sites()
        self._own_progress = self._borrowed_progress = 0
        self._next_visit = self._quiet_until = 0.0
        self._probe = WaitProbe()
        self._progress = 0
        self._gap = self._longest_gap = 0.0
        self._exported = self._logged = self._is_gap_of_a_step = False
        self._next_look = 0.0
        self._disk_calls = self._disk_answers = 0
        self._disk_patience = 2 + process.world_size / 16  # Seconds, in which it reads a file of each rank's.

    @property
    def thread(self) -> int:
        """Return the thread whose stack a hang shows."""
        signs, watched = self.signs, self.watched
        return (signs.thread.ident or 0) if signs else watched.thread if watched else 0

    @property
    def _limit(self) -> float:
        return min(self._fixed or max(DEFAULT_SECONDS, 3 * self._longest_gap), 1e9)

    def arm(self, armed: bool) -> None:
        if self.is_armed and not armed:
            self._state_file.note_disarmed()
        self.is_armed, limit = armed, int(self._limit * 1e9)
        self._state_file.note_hang_limit(limit)
        self._state_file.update({THRESHOLD: limit if armed else 0})

    def watch_startup(self, signs: Signs | None, ids: tuple[int, int]) -> None:
        """Watch the start-up, which has these ids. It may be stuck already, so the probe is given time to read it."""
        self.signs, self._startup_ids, self._quiet_until = signs, ids, clock.seconds() + 2 * _INTERVAL
        self.arm(True)

    def outlive_the_export(self, signs: Signs) -> None:
        """Go on watching when no span can be exported any more. A hang is still logged, and leaves its stack."""
        self.signs, self._sampler, self._announce = signs, None, lambda span: None
        self.arm(True)

    def note_position(self, stack: RawStack) -> None:
        if (code := self._sites.innermost_users(stack)) is not None:
            self._state_file.note_position(code)

    def check(self) -> float:
        if (signs := self.signs) is not None:
            if signs.has_moved(self._limit, is_waiting=is_waiting(self._state_file.state())):
                self._state_file.update({PROGRESS: clock.nanoseconds()})
            self.note_position(signs.stack)
        may_wait_out_work = self._world_size > 1 and (signs is not None or self._state_file.words[ORDINAL] == 1)
        if may_wait_out_work and self._gap + _INTERVAL > self._limit / 2 and clock.seconds() >= self._next_visit:
            self._borrow_progress()
        progress = self._state_file.words[PROGRESS]
        if progress != self._progress:
            self._moved_on(progress)
        self._gap = (clock.nanoseconds() - progress) / 1e9 if self.is_armed else 0.0
        self._is_gap_of_a_step = signs is None
        threshold = self._state_file.words[THRESHOLD] / 1e9
        if self._gap > min(_PROBE_AFTER, threshold / 4):
            self._state_file.note_wait(self._what_it_waits_on())
        if self.is_armed and self._gap > threshold and clock.seconds() >= self._quiet_until:
            own = self._state_file.state()
            if not self._exported:
                self._exported = True
                self._export(own)
            if not self._logged and clock.seconds() >= self._next_look:
                self._log(own)
        return _INTERVAL

    def _what_it_waits_on(self) -> WaitsOn | None:
        kind = self._probe.look(self.thread)
        if kind not in (WaitsOn.SLEEP, None) or frames.why_unsafe():
            return kind
        return lock_polled_in(frames.of_thread(self.thread)) or kind

    def _borrow_progress(self) -> None:
        """If this rank waits for one that is getting on with its start or its end, take that one's progress as ours."""
        own = self._state_file.state()
        if not is_waiting(own):
            return
        states = self._on_disk(lambda local: _with_peers(own, local), [own])
        self._next_visit = clock.seconds() + len(states) / 16
        if (working := still_at_work(states)) is None or working.idle_seconds > own.idle_seconds - _INTERVAL:
            return
        now = clock.nanoseconds()
        self._borrowed_progress = now - int(max(working.idle_seconds, 0.0) * 1e9)
        self._state_file.update({PROGRESS: self._borrowed_progress})
        if now - self._own_progress > self._limit * 1e9 and working.idle_seconds < self._limit / 2:
            self._own_progress = _NEVER
            place = f"working-{working.ordinal}"
            if self._on_disk(lambda local: _claim(own, local, place, ended=False), False):
                say(f"not hung: {who_works(working, states)}")

    def _moved_on(self, progress: int) -> None:
        if self._exported and self.is_armed:
            self._on_disk(lambda local: local.write_file(layout.STACK, b""), None)
        self._progress, self._exported, self._logged = progress, False, False
        self._probe.forget()
        if progress != self._borrowed_progress:
            self._own_progress = progress
        if self._gap > self._longest_gap and self._is_gap_of_a_step:
            self._longest_gap = self._gap
            self.arm(self.is_armed)

    def _export(self, own: RankState) -> None:
        part = open_part(own.open)
        attributes = {
            **self._whereabouts(in_data=part is not None and part.phase == names.DATA),
            names.PHASE: names.HANG,
            names.STEP: own.step or 0,
            names.TIMING: "host",
            names.COLLECTIVES: own.collectives,
            names.OPEN_SPANS: own.open,
            names.RAN_OUT: own.ran_out,
            **dict(zip(names.HANG_COUNTS, own.counts or (), strict=False)),
        }
        if own.waits_on is not None:
            attributes[names.WAITS_ON] = own.waits_on.value
        if part is not None:
            attributes[names.TARGET] = part.name
        span_id = int.from_bytes(os.urandom(8), "big")
        name = names.span_name(names.HANG, part and part.name)
        start, end = self._progress + self._epoch, clock.nanoseconds() + self._epoch
        trace_id, parent_id = (self.watched.ids[0], self.watched.root.span_id) if self.watched else self._startup_ids
        span = SpanData(trace_id, span_id, parent_id, name, start, end, attributes, "no progress")
        self._announce(span)
        self._state_file.update({SEEN: clock.nanoseconds()})
        self._on_disk(lambda local: local.write_file(layout.STACK, attributes.get(names.STACK, "").encode()), None)

    def _whereabouts(self, *, in_data: bool) -> Attributes:
        """Return the training thread's stack and its line, or the line of the DataLoader worker that it waits for."""
        if frames.why_unsafe():
            return {}
        sites, stack = self._sites, frames.of_thread(self.thread)
        found: Attributes = {names.STACK: sites.in_words(stack)}
        site = sites.of(stack, is_training_thread=self.signs is None)
        if self._sampler and self.signs is None and site and site.activity is Activity.BLOCKED:
            worker = self._sampler.workers.at_work() if in_data else None
            site = worker or self._sampler.latest_site() or site
            found[names.IN_WORKER] = worker is not None
        if site is not None and site.is_users:
            found |= site.frames[-1].attributes() | {names.CALL: site.call}
        elif (code := sites.innermost_users(stack)) is not None:
            found |= code.attributes()
        return {key: v.encode(errors="replace").decode() if isinstance(v, str) else v for key, v in found.items()}

    def _log(self, own: RankState) -> None:
        """Log the hang, unless another rank has claimed it. Every stuck rank tries, and the first logs for the job."""
        states = self._on_disk(lambda local: _with_peers(own, local), [own])
        # Each rank reads every rank's file, so a large job looks less often.
        self._next_look = clock.seconds() + len(states) / 16
        if (hang := find_hang(likeliest_stuck(states))) is None:
            return
        self._logged = True
        place = "-".join(map(str, min((peer.ordinal, peer.collectives) for peer in hang.states)))
        ended = hang.culprit is not None and hang.culprit.alive is False
        if self._on_disk(lambda local: _claim(own, local, place, ended=ended), True):
            more = " `otel-train report` has its stack." if self._local else ""
            say(f"possible hang: {of_role(hang.states[0].process, states)}{hang.summary}{more}")

    def _on_disk(self, work: Callable[[LocalRecord], T], default: T) -> T:
        """Return the work's result, or the default if there is no record or its disk hangs, as it may with the job."""
        local, results, done = self._local, [default], Bell()
        if local is None or self._disk_answers < self._disk_calls:
            return default

        def call() -> None:
            with contained("Recording a hang"):
                results.append(work(local))
            self._disk_answers += 1
            done.ring()

        threads.start("disk", call)
        self._disk_calls += 1
        done.wait(self._disk_patience)
        return results[-1]


def _with_peers(own: RankState, local: LocalRecord) -> list[RankState]:
    states = {}
    for path in local.folder.glob(f"*{layout.STATE}"):
        with contextlib.suppress(OSError, ValueError):
            peer = state.read(path)
            if peer.process.attempt == own.process.attempt:
                states[peer.process] = peer
    return list((states | {own.process: own}).values())


def _claim(own: RankState, local: LocalRecord, place: str, *, ended: bool) -> bool:
    """Claim the right to log what holds the job up at this place, and return False if another rank has done so."""
    try:
        (local.folder / layout.claim(own.process, place, ended=ended)).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
