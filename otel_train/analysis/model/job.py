"""Joins the launches that resume one another, and accounts for their wall clock."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from otel_train import names
from otel_train.analysis.model.step_history import Array, StepHistory
from otel_train.phases import NON_TRAINING, phase_named
from otel_train.record import history
from otel_train.record.breakdown import Part
from otel_train.record.history import SECONDS, SET_APART, START, STEP, TRAINING
from otel_train.record.state import FINISHED

USEFUL, STARTUP, REDONE, BETWEEN, OTHER = "useful", "startup", "redone", "between_launches", "other"
_ACCOUNT_OF = {name: phase_named(name).activity for name in NON_TRAINING}
ACCOUNTS = (USEFUL, STARTUP, *_ACCOUNT_OF.values(), REDONE, BETWEEN, OTHER)
_MAX_UNRECORDED = 100_000
_SKIPPING = Part(names.RESUME, "skip")


def first_step(attempt: StepHistory) -> int | None:
    """Return the number of the first step of the attempt's last training, or None if it took no step."""
    if len(attempt):
        return int(attempt[STEP][np.argmax(attempt[TRAINING] == attempt[TRAINING][-1])])
    state = attempt.state
    return state.step - state.ordinal + 1 if state and state.step is not None else None


def _last_step(attempt: StepHistory) -> int:
    """Return the number of the last step that the attempt began."""
    state = attempt.state
    return int(state.step if state and state.step is not None else max(attempt[STEP][-1:], default=0))


def _continues(later: StepHistory, earlier: StepHistory) -> bool:
    start, before = first_step(later), first_step(earlier)
    if start is None or before is None or later.output is None or later.output != earlier.output:
        return False
    return start > 1 and before <= start <= _last_step(earlier) + 1


def chain(own: Sequence[StepHistory], others: Sequence[StepHistory]) -> list[StepHistory]:
    """Return a run's own attempts, oldest first, with those of other runs that lead up to them or go on from them."""
    attempts = sorted(own, key=lambda attempt: attempt.began)
    stepping = sorted((other for other in others if first_step(other) is not None), key=lambda other: other.began)
    for attempt in reversed(stepping) if attempts else ():
        if attempt.began < attempts[0].began and _continues(attempts[0], attempt):
            attempts.insert(0, attempt)
    for attempt in stepping if attempts else ():
        if attempt.began > attempts[-1].began and attempt.output == attempts[-1].output:
            if not _continues(attempt, attempts[-1]):
                break  # The folder was used afresh.
            attempts.append(attempt)
    return attempts


class Job:
    """A job's wall clock, split into accounts.

    Each of its attempts is the lead rank of one launch or of one elastic restart, and is timed by its own clock.
    """

    def __init__(self, attempts: Sequence[StepHistory]) -> None:
        times = np.concatenate([[], *(attempt[SECONDS] for attempt in attempts)])
        self.usual_step = float(np.median(times)) if len(times) else 0.0
        self.attempts = [_with_unrecorded_steps(attempt, self.usual_step) for attempt in attempts]
        self.between_steps = dict.fromkeys(ACCOUNTS, 0.0)  # The time that is part of no recorded step.
        self.steps_redone = 0
        self.skipping = 0.0  # The part of resuming that went to reading batches and throwing them away.
        for attempt in self.attempts:
            self._count_gaps(attempt)
        for earlier, later in pairwise(self.attempts):
            self.between_steps[BETWEEN] += max(later.began - _end_of(earlier), 0.0)

        self.seconds = dict(self.between_steps)
        for index, attempt in enumerate(self.attempts):
            for account, seconds in self.accounts_of_steps(index):
                self.seconds[account] += float(seconds.sum())
            is_redone = _redone(attempt, self.attempts[index + 1 :])
            self.steps_redone += int(attempt.counts @ (is_redone & (attempt[SET_APART] != history.FAILED)))
            self.skipping += float(np.sum(attempt.parts.get(_SKIPPING, 0.0))) + _skipped_by_hand(attempt)

    @property
    def wall_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def launches(self) -> int:
        return len({(attempt.process.run, attempt.process.launch) for attempt in self.attempts})

    @property
    def has_start(self) -> bool:
        """Return whether the record says when the processes started."""
        return all(attempt.process.born for attempt in self.attempts)

    def accounts_of_steps(self, index: int) -> Iterator[tuple[str, Array]]:
        """Yield each account with its seconds in each step of the attempt at this index. They add up to the steps."""
        attempt = self.attempts[index]
        left = attempt.totals[SECONDS].copy()
        for phase, account in _ACCOUNT_OF.items():
            seconds = attempt.seconds_in(phase)
            if phase == names.RESUME:
                seconds[:1] += _skipped_by_hand(attempt)
            left -= seconds
            yield account, seconds
        # A plain loop's last step lasts until the next training's first, and so holds its set-up.
        setting_up = np.where(ends_in_set_up(attempt), attempt.seconds_in(names.UNEXPLAINED), 0.0)
        if attempt.process.role == names.DRIVER and len(attempt) > 2:  # Its first step waits for the actors to start.
            setting_up[0] = max(left[0] - left[1:].max(), 0.0)
        left -= setting_up
        has_failed, is_redone = attempt[SET_APART] == history.FAILED, _redone(attempt, self.attempts[index + 1 :])
        yield STARTUP, setting_up
        yield OTHER, left * has_failed
        yield REDONE, left * (is_redone & ~has_failed)
        yield USEFUL, left * (~is_redone & ~has_failed)

    def _count_gaps(self, attempt: StepHistory) -> None:
        """Book the time before the attempt's first step, between two of its steps, and after its last."""
        accounts = self.between_steps
        starts = np.concatenate([[attempt.began], attempt[START] + attempt.totals[SECONDS]])
        ends = np.concatenate([attempt[START], [_end_of(attempt)]])
        gaps, covered = np.maximum(ends - starts, 0.0), 0.0
        for span in attempt.outside_spans:
            index = max(int(np.searchsorted(starts, span.start + 1e-5)) - 1, 0)
            seconds = max(min(span.end, ends[index]) - max(span.start, covered), 0.0)
            gaps[index] -= seconds
            accounts[_ACCOUNT_OF[span.phase]] += seconds
            covered = max(covered, span.end)
        is_new_training = np.diff(attempt[TRAINING]) != 0
        # A sampler may keep steps from a Collector's file, and an actor's steps have other roles' work between them.
        hides_work = ((np.diff(attempt[STEP]) > attempt.counts[:-1]) | bool(attempt.process.group)) & ~is_new_training
        accounts[STARTUP if _has_its_first_step(attempt) else OTHER] += float(gaps[0])
        accounts[STARTUP] += float(gaps[1:-1][is_new_training].sum())
        accounts[USEFUL] += float(gaps[1:-1][hides_work].sum())
        accounts[OTHER] += float(gaps[1:-1][~is_new_training & ~hides_work].sum() + gaps[1:][-1:].sum())


def ends_in_set_up(attempt: StepHistory) -> Array:
    """Return, for each step, whether another training's first begins at the instant that it ends."""
    training = attempt[TRAINING]
    follows_at_once = np.diff(attempt[START], append=np.inf) - attempt[SECONDS] < 1e-4
    is_last_of_several = (np.diff(training, append=np.nan) > 0) & (np.diff(training, prepend=np.nan) == 0)
    found: Array = follows_at_once & is_last_of_several
    return found


def _end_of(attempt: StepHistory) -> float:
    ends = [
        attempt.began,
        attempt.hung_at,
        attempt.startup.end / 1e9 if attempt.startup else 0.0,
        *(attempt[START] + attempt[SECONDS])[-1:],
        *(span.end for span in attempt.outside_spans[-1:]),
    ]
    return float(max(*ends, attempt.state.seen_time / 1e9 if attempt.state else 0.0))


def _has_its_first_step(attempt: StepHistory) -> bool:
    if not len(attempt) or attempt[STEP][0] <= 1 or attempt.startup_stacks:
        return True
    return attempt.state.ordinal <= attempt.step_count + 1 if attempt.state else attempt.output is not None


def _with_unrecorded_steps(attempt: StepHistory, usual: float) -> StepHistory:
    """Return the attempt with the last second of steps that a kill took with it, as far as its state file shows."""
    state, first = attempt.state, first_step(attempt)
    if state is None or state.step is None or first is None or not state.was_killed:
        return attempt
    start = int(attempt[STEP][-1]) + 1 if len(attempt) else first
    if not 0 < (missing := state.step - start) <= _MAX_UNRECORDED:
        return attempt
    since = attempt[START][-1] + attempt[SECONDS][-1] if len(attempt) else attempt.began
    each = min(usual, max(state.progress_time / 1e9 - since, 0.0) / missing)
    since = since if len(attempt) else state.progress_time / 1e9 - each * missing
    rest = {
        STEP: np.arange(start, state.step, dtype=float),
        START: since + each * np.arange(missing),
        SECONDS: np.full(missing, each),
        TRAINING: np.full(missing, attempt[TRAINING][-1] if len(attempt) else 1),
        SET_APART: np.zeros(missing),
    }
    return replace(attempt, columns=history.joined([attempt.columns, rest] if len(attempt) else [rest]))


def _redone(attempt: StepHistory, later: Sequence[StepHistory]) -> Array:
    """Return, for each step, whether a later attempt went back to before it."""
    starts = [start for other in later if (start := first_step(other)) is not None]
    has_finished = attempt.state is None or attempt.state.exit == FINISHED
    # A loop of the user's that resumes from its own checkpoint may count from 1 again.
    if has_finished or (attempt.output is None and attempt.seconds_in(names.CHECKPOINT).any()):
        starts = [start for start in starts if start > 1]
    if not starts or not len(attempt):
        return np.zeros(len(attempt), bool)
    is_redone: Array = (attempt[STEP] >= min(starts)) & (attempt[TRAINING] == attempt[TRAINING][-1])
    return is_redone


def _skipped_by_hand(attempt: StepHistory) -> float:
    """Return the seconds in which a resumed loop read its way past earlier batches, which show as one long fetch."""
    data = attempt.seconds_in(names.DATA)
    if len(attempt) < 3 or attempt[STEP][0] <= 1 or not _has_its_first_step(attempt):
        return 0.0
    usual = float(data[1:].mean())
    to_read_them = usual * attempt[STEP][0]
    is_a_skip = data[0] >= max(1.0, 5 * usual) and to_read_them / 3 <= data[0] <= 3 * to_read_them
    return float(data[0] - usual) if is_a_skip else 0.0
