"""Explains a job that was ended before the hang threshold, after much longer than usual in one place."""

import signal
from dataclasses import replace

import numpy as np

from otel_train.analysis.diagnosis.checks import hangs, kills
from otel_train.analysis.diagnosis.checks.standstills import NOTABLE, LastStep, before_the_end
from otel_train.analysis.diagnosis.finding import Finding, duration
from otel_train.analysis.model.run import Launch, RecordedRun
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.phases import phase_named
from otel_train.record.blame import Hang, at_fault
from otel_train.record.breakdown import UNEXPLAINED, Part
from otel_train.record.history import FAILED, SECONDS, SET_APART, START
from otel_train.record.state import INTERRUPTED, RankState

_TIMES_THE_LONGEST = 3  # That the same place has taken before.
_TIMES_A_STEP = 2  # A host that runs ahead of its device may wait out a whole step at any line.
_LONG_OUTSIDE_STEPS = 10.0  # Seconds with no sign of progress, where nothing says what is usual.
_BY_A_HANDLER = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # The exit statuses that stand for these signals.


def find(run: RecordedRun, launch: Launch, states: list[RankState], last_step: LastStep) -> Finding | None:
    """Return the finding for the processes of one attempt, if the one that held them up stood still."""
    if any(state.alive for state in states):
        return None
    then = [before_the_end(run, state, last_step(state.process)) for state in states]
    culprit = at_fault(then)
    suspects = [culprit] if culprit else then
    if not any(state.was_killed or state.exit == INTERRUPTED or state.status in _BY_A_HANDLER for state in suspects):
        return None
    histories = {(history.process, history.process.pid): history for history in launch.histories}
    usual = ""
    for state in suspects:
        history = histories.get((state.process, state.process.pid))
        if state.is_outside_steps:
            if state.idle_seconds < _LONG_OUTSIDE_STEPS:
                return None
        elif history is None or not (rows := _usual_rows(history)).size or not _is_unusual(state, history, rows):
            return None
        else:
            usual = f" A step usually takes {duration(float(np.median(history[SECONDS][rows])))}."
    from_keyboard = any(state.exit == INTERRUPTED for state in states)
    how = "interrupted from the keyboard" if from_keyboard else "ended by a signal"
    ending = f"Then the job was {how}.{usual}"
    finding = hangs.describe("interrupted", Hang(culprit, then, over=True), ending)
    if not from_keyboard and (advice := kills.memory_advice(launch, suspects)):
        return replace(finding, advice=advice)
    return finding


def _usual_rows(history: StepHistory) -> Array:
    """Return the indexes of the finished steps. The first is warm-up, and counts only if it is alone."""
    rows = np.flatnonzero(history[SET_APART] != FAILED)
    return rows[1:] if len(rows) > 1 else rows


def _is_unusual(state: RankState, history: StepHistory, rows: Array) -> bool:
    """Return True if it stood still for far longer than a step takes, and than that place had ever taken."""
    parts = [Part.named(name) for name in state.open] or [UNEXPLAINED]
    longest = max((float(history.parts[part][rows].max()) for part in parts if part in history.parts), default=0.0)
    if not longest and any(phase_named(part.phase).is_non_training for part in parts):
        return False  # Nothing says how long a first save, evaluation or compilation should take.
    between_steps = np.diff(history[START]) - history.totals[SECONDS][:-1]
    longest = max(longest, float(between_steps.max(initial=0.0)))
    step = float(np.median(history[SECONDS][rows]))
    return state.idle_seconds >= max(NOTABLE, _TIMES_THE_LONGEST * longest, _TIMES_A_STEP * step)
