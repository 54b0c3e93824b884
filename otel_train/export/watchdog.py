"""Notices that this rank has stopped making progress, and says so while it is still stuck."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from otel_train import names
from otel_train.export.finished import Finished
from otel_train.export.local import LocalRecord
from otel_train.faults import say
from otel_train.record import beacon as beacons
from otel_train.record import layout
from otel_train.record.beacon import PROGRESS, THRESHOLD, Beacon, RankState
from otel_train.record.blame import find_hang, open_part
from otel_train.record.spans import Attributes, SpanData

DEFAULT_SECONDS = 300.0


class Watchdog:
    def __init__(
        self,
        beacon: Beacon,
        seconds: float | None,
        local: LocalRecord | None,
        resource: Attributes,
        deliver: Callable[[list[Finished]], None],
    ) -> None:
        self._beacon = beacon
        self._fixed = seconds
        self._local = local
        self._resource = resource
        self._deliver = deliver
        self._armed = False
        self._step = (0, 0, 0, 0)
        self._progress = 0
        self._gap = self._longest_gap = 0.0
        self._exported = self._logged = False
        self._next_look = 0.0

    def step_began(self, trace_id: int, span_id: int, epoch: int) -> None:
        self._step = trace_id, span_id, epoch, threading.get_ident()
        if not self._armed:
            self.arm(True)

    def arm(self, armed: bool) -> None:
        self._armed = armed
        seconds = self._fixed or max(DEFAULT_SECONDS, 3 * self._longest_gap)
        self._beacon.words[THRESHOLD] = int(min(seconds, 1e9) * 1e9) if armed else 0

    def check(self) -> None:
        progress = self._beacon.words[PROGRESS]
        if progress != self._progress:
            if self._exported and self._local:
                self._local.write_file(layout.STACK, b"")
            self._progress, self._exported, self._logged = progress, False, False
            if self._gap > self._longest_gap:
                self._longest_gap = self._gap
                self.arm(self._armed)
        self._gap = (time.perf_counter_ns() - progress) / 1e9 if self._armed else 0.0
        if self._armed and self._gap > self._beacon.words[THRESHOLD] / 1e9:
            state = self._beacon.state()
            if not self._exported:
                self._exported = True
                self._export(state)
            if not self._logged and time.monotonic() >= self._next_look:
                self._log(state)

    def _export(self, state: RankState) -> None:
        trace_id, parent_id, epoch, thread = self._step
        stack = _stack(thread)
        if self._local:
            self._local.write_file(layout.STACK, stack.encode(errors="replace"))
        part = open_part(state.open)
        attributes = {
            names.PHASE: names.HANG,
            **({names.TARGET: part.name} if part else {}),
            names.STEP: state.step,
            names.TIMING: "host",
            names.COLLECTIVES: state.collectives,
            names.OPEN_SPANS: state.open,
            names.STACK: stack.encode(errors="replace").decode(),
        }
        span_id = int.from_bytes(os.urandom(8), "big")
        name = names.span_name(names.HANG, part and part.name)
        start, end = self._progress + epoch, time.perf_counter_ns() + epoch
        span = SpanData(trace_id, span_id, parent_id, name, start, end, attributes, "no progress")
        self._deliver([Finished(self._resource, [span])])

    def _log(self, own: RankState) -> None:
        """Every stuck rank comes here, and the first to claim this hang speaks for the job."""
        states = self._peers(own)
        # Each rank reads every rank's file, so a large job looks less often.
        self._next_look = time.monotonic() + len(states) / 16
        if (hang := find_hang(states)) is None:
            return
        self._logged = True
        if self._local:
            ordinal, collectives = min((state.ordinal, state.collectives) for state in states)
            ended = hang.culprit is not None and hang.culprit.alive is False
            claim = self._local.folder / layout.claim(own.launch, f"{ordinal}-{collectives}", ended=ended)
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                return
            except OSError:
                pass
        more = " `otel-train report` has its stack." if self._local else ""
        say(f"possible hang: {hang.summary}{more}")

    def _peers(self, own: RankState) -> list[RankState]:
        states = {}
        for path in self._local.folder.glob(f"*{layout.BEACON}") if self._local else ():
            with contextlib.suppress(OSError, ValueError):
                state = beacons.read(path)
                if state.launch == own.launch:
                    states[state.rank] = state
        return list((states | {own.rank: own}).values())


def _stack(thread: int) -> str:
    """Frames without their source lines, which can hold a prompt or a secret."""
    frame = sys._current_frames().get(thread)
    lines = [
        f'  File "{f.f_code.co_filename}", line {line}, in {f.f_code.co_name}'
        for f, line in (traceback.walk_stack(frame) if frame else ())
        if f"{os.sep}otel_train{os.sep}integrations" not in f.f_code.co_filename
    ]
    return "\n".join(reversed(lines[:40]))
