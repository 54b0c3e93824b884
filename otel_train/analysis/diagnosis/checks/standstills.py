"""Finds where each rank was just before its job was ended, and for how long it had made no progress."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.causes import Cause, leading_cause
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.stack_profile import PROGRAMS_OWN
from otel_train.record import stacks
from otel_train.record.blame import open_part
from otel_train.record.breakdown import UNEXPLAINED
from otel_train.record.process import Process
from otel_train.record.stacks import Code
from otel_train.record.state import FINISHED, RUNNING, RankState
from otel_train.record.summary import RankStep

NOTABLE = 3.0  # Seconds. A shorter standstill says nothing of why a job was ended.

LastStep = Callable[[Process], RankStep | None]

_UNDER_ANY_OPERATOR = ("__torch_dispatch__", "__torch_function__")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.t]*/|/otel_train/|^<frozen ")


def at_state(kind: str, summary: str, advice: str, state: RankState, stack: str | None, *, named: bool) -> Finding:
    """Return a finding at the place where a rank stopped. Unless that rank is `named`, only its step is given."""
    rank, (phase, target) = state.rank if named else None, (named and open_part(state.open)) or (None, None)
    return Finding(kind, summary, advice, rank=rank, step=state.step, phase=phase, target=target, stack=stack)


def before_the_end(run: RecordedRun, state: RankState, last: RankStep | None) -> RankState:
    """Return the state of a process that has ended, with `idle_seconds` as they were at its end.

    They are 0 where no progress was expected of it, as after its training.
    """
    if state.exit == FINISHED:
        return replace(state, idle_seconds=0.0)
    key = state.process, state.process.pid
    is_watched = state.watched_until >= state.progress_time
    then = replace(state, idle_seconds=(state.watched_until - state.progress_time) / 1e9 if is_watched else 0.0)
    in_step = run.unwound_steps[key].standstill if key in run.unwound_steps else None
    if (
        last
        and last.crash
        and not state.ending
        and in_step
        and in_step.step == state.step
        and in_step.seconds >= then.idle_seconds
    ):
        then = replace(state, open=in_step.open, idle_seconds=in_step.seconds, stack=_text(last.crash.stack))
        then.waits_on = state.waited_on_at(min(span.end for span in run.unwound_steps[key].failed))
        return with_line(then, _sampled(last, in_step.open))
    if state.exit == RUNNING:
        return then
    then.stack = (state.stack or "").rpartition("\n")[0] or None  # Its last line is the error.
    outside = run.unwound_outside.get(key)
    if (
        outside
        and not state.is_outside_steps
        and (standstill := outside.standstill)
        and outside.progress >= (last.start if last else 0)
    ):
        then.open, then.idle_seconds = standstill.open, standstill.seconds if is_watched else 0.0
    return with_line(then, None)


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _sampled(step: RankStep, opened: list[str]) -> Cause | None:
    """Return the function with the most samples in the part that was open. For data, that may be a worker's."""
    part = open_part(opened) or UNEXPLAINED
    found: defaultdict[stacks.Stack, float] = defaultdict(float)
    for stack, seconds in stacks.unfold(step.stacks):
        if stack.part == part and stack.frames:
            found[stack] += seconds
    for kinds in ((stacks.WORKER,), (*PROGRAMS_OWN, stacks.MODEL)):
        if cause := leading_cause({s: t for s, t in found.items() if s.kind in kinds}, at_least=NOTABLE / 2):
            return cause
    return None


def with_line(state: RankState, sampled: Cause | None) -> RankState:
    """Return the state with the user's line. Samples come first, since a traceback may end in a signal's handler."""
    if sampled is not None:
        in_worker = any(stack.kind == stacks.WORKER for stack in sampled.stacks)
        return replace(state, code=sampled.code, call=sampled.call, in_worker=in_worker, is_code_current=True)
    frames = [Code(name, file, int(line)) for file, line, name in _FRAME.findall(state.stack or "")]
    frames = list(takewhile(lambda frame: frame.function not in _UNDER_ANY_OPERATOR, frames))
    own = [frame for frame in frames if not _LIBRARY.search(frame.file)]
    if not own:
        return state
    is_there = state.code and any((f.file, f.line) == (state.code.file, state.code.line) for f in own[-2:])
    return replace(state, code=state.code if is_there else own[-1], is_code_current=True)
