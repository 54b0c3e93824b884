"""Joins the launches that resume one another, and accounts for their wall clock."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from otel_train import names
from otel_train.analysis.reading.course import Array, Course
from otel_train.phases import CHORES, phase_named
from otel_train.record import history
from otel_train.record.history import SECONDS, SET_APART, START, STEP, TRAINING
from otel_train.record.state import FINISHED

USEFUL, STARTUP, REDONE, BETWEEN, OTHER = "useful", "startup", "redone", "between_launches", "other"
_OF_CHORE = {name: phase_named(name).activity for name in CHORES}
ACCOUNTS = (USEFUL, STARTUP, *_OF_CHORE.values(), REDONE, BETWEEN, OTHER)
_MAX_UNRECORDED = 100_000


def first_step(life: Course) -> int | None:
    """Of its last training."""
    if len(life):
        return int(life[STEP][np.argmax(life[TRAINING] == life[TRAINING][-1])])
    return life.state.step - life.state.ordinal + 1 if life.state and life.state.step is not None else None


def _last_step(life: Course) -> int:
    """The last that it began."""
    return int(life.state.step if life.state and life.state.step is not None else max(life[STEP][-1:], default=0))


def _continues(later: Course, earlier: Course) -> bool:
    start, before = first_step(later), first_step(earlier)
    if start is None or before is None or later.output is None or later.output != earlier.output:
        return False
    return start > 1 and before <= start <= _last_step(earlier) + 1


def chain(own: Sequence[Course], others: Sequence[Course]) -> list[Course]:
    """A run's own lives, with those of other runs that lead up to them or go on from them. Oldest first."""
    lives = sorted(own, key=lambda life: life.began)
    stepping = sorted((life for life in others if first_step(life) is not None), key=lambda life: life.began)
    for life in reversed(stepping) if lives else ():
        if life.began < lives[0].began and _continues(lives[0], life):
            lives.insert(0, life)
    for life in stepping if lives else ():
        if life.began > lives[-1].began and life.output == lives[-1].output:
            if not _continues(life, lives[-1]):
                break  # The folder was used afresh.
            lives.append(life)
    return lives


class Job:
    """Each of its `lives` is the first rank of one launch, or of one elastic restart. One clock times each."""

    def __init__(self, lives: Sequence[Course]) -> None:
        times = np.concatenate([[], *(life[SECONDS] for life in lives)])
        self.usual_step = float(np.median(times)) if len(times) else 0.0
        self.lives = [_with_unrecorded_steps(life, self.usual_step) for life in lives]
        self.seconds = dict.fromkeys(ACCOUNTS, 0.0)
        self.steps_redone = 0
        self.skipping = 0.0  # The part of resuming that went to reading batches and throwing them away.
        for index, life in enumerate(self.lives):
            self._count_steps(life, _redone(life, self.lives[index + 1 :]))
            self._count_gaps(life)
        for earlier, later in pairwise(self.lives):
            self.seconds[BETWEEN] += max(later.began - _end_of(earlier), 0.0)

    @property
    def wall_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def launches(self) -> int:
        return len({(life.process.run, life.process.launch) for life in self.lives})

    @property
    def has_start(self) -> bool:
        """Whether the record says when the processes started."""
        return all(life.process.born for life in self.lives)

    def _count_steps(self, life: Course, is_redone: Array) -> None:
        left = life[SECONDS].copy()
        for phase, account in _OF_CHORE.items():
            left -= life.seconds_in(phase)
            self.seconds[account] += float(life.seconds_in(phase).sum())
        self.skipping += sum(float(s.sum()) for part, s in life.parts.items() if part == (names.RESUME, "skip"))
        if skipped := _skipped_by_hand(life):
            left[0] -= skipped
            self.seconds[_OF_CHORE[names.RESUME]] += skipped
            self.skipping += skipped
        # A plain loop's last step lasts until the next training's first, and so holds its set-up.
        setting_up = np.where(ends_in_set_up(life), life.seconds_in(names.UNEXPLAINED), 0.0)
        if life.process.role == names.DRIVER and len(life) > 2:  # Its first step waits for the actors to start.
            setting_up[0] = max(left[0] - left[1:].max(), 0.0)
        left -= setting_up
        has_failed = life[SET_APART] == history.FAILED
        self.seconds[STARTUP] += float(setting_up.sum())
        self.seconds[OTHER] += float(left[has_failed].sum())
        self.seconds[REDONE] += float(left[is_redone & ~has_failed].sum())
        self.seconds[USEFUL] += float(left[~is_redone & ~has_failed].sum())
        self.steps_redone += int((is_redone & ~has_failed).sum())

    def _count_gaps(self, life: Course) -> None:
        """Before the first step, between two, and after the last."""
        starts = np.concatenate([[life.began], life[START] + life[SECONDS]])
        ends = np.concatenate([life[START], [_end_of(life)]])
        gaps, covered = np.maximum(ends - starts, 0.0), 0.0
        for chore in life.chores:
            index = max(int(np.searchsorted(starts, chore.start + 1e-5)) - 1, 0)
            seconds = max(min(chore.end, ends[index]) - max(chore.start, covered), 0.0)
            gaps[index] -= seconds
            self.seconds[_OF_CHORE[chore.phase]] += seconds
            covered = max(covered, chore.end)
        is_new_training = np.diff(life[TRAINING]) != 0
        hides_steps = (np.diff(life[STEP]) > 1) & ~is_new_training  # A sampler kept them from a Collector's file.
        hides_steps |= bool(life.process.group) & ~is_new_training  # An actor's steps have other roles' work between.
        self.seconds[STARTUP if _has_its_first_step(life) else OTHER] += float(gaps[0])
        self.seconds[STARTUP] += float(gaps[1:-1][is_new_training].sum())
        self.seconds[USEFUL] += float(gaps[1:-1][hides_steps].sum())
        self.seconds[OTHER] += float(gaps[1:-1][~is_new_training & ~hides_steps].sum() + gaps[1:][-1:].sum())


def ends_in_set_up(life: Course) -> Array:
    """For each step, whether another training's first begins at the instant that it ends."""
    training = life[TRAINING]
    follows_at_once = np.diff(life[START], append=np.inf) - life[SECONDS] < 1e-4
    is_last_of_several = (np.diff(training, append=np.nan) > 0) & (np.diff(training, prepend=np.nan) == 0)
    found: Array = follows_at_once & is_last_of_several
    return found


def _end_of(life: Course) -> float:
    ends = [life.began, life.hung_at, *(life[START] + life[SECONDS])[-1:], *(chore.end for chore in life.chores[-1:])]
    return float(max(*ends, life.state.seen_time / 1e9 if life.state else 0.0))


def _has_its_first_step(life: Course) -> bool:
    if not len(life) or life[STEP][0] <= 1 or life.startup_stacks:
        return True
    return life.state.ordinal <= len(life) + 1 if life.state else life.output is not None


def _with_unrecorded_steps(life: Course, usual: float) -> Course:
    """A killed process takes its last second of steps with it. Its state file says how far it had got."""
    state, first = life.state, first_step(life)
    if state is None or state.step is None or first is None or not state.was_killed:
        return life
    start = int(life[STEP][-1]) + 1 if len(life) else first
    if not 0 < (missing := state.step - start) <= _MAX_UNRECORDED:
        return life
    since = life[START][-1] + life[SECONDS][-1] if len(life) else life.began
    each = min(usual, max(state.progress_time / 1e9 - since, 0.0) / missing)
    since = since if len(life) else state.progress_time / 1e9 - each * missing
    rest = {
        STEP: np.arange(start, state.step, dtype=float),
        START: since + each * np.arange(missing),
        SECONDS: np.full(missing, each),
        TRAINING: np.full(missing, life[TRAINING][-1] if len(life) else 1),
        SET_APART: np.zeros(missing),
    }
    return replace(life, columns=history.joined([life.columns, rest] if len(life) else [rest]))


def _redone(life: Course, later: Sequence[Course]) -> Array:
    """For each step, whether a later life went back to before it."""
    starts = [start for other in later if (start := first_step(other)) is not None]
    has_finished = life.state is None or life.state.exit == FINISHED
    # A loop of the user's that resumes from its own checkpoint may count from 1 again.
    if has_finished or (life.output is None and life.seconds_in(names.CHECKPOINT).any()):
        starts = [start for start in starts if start > 1]
    if not starts or not len(life):
        return np.zeros(len(life), bool)
    is_redone: Array = (life[STEP] >= min(starts)) & (life[TRAINING] == life[TRAINING][-1])
    return is_redone


def _skipped_by_hand(life: Course) -> float:
    """A loop that resumes may read its way through the batches that it has had, which shows as one long fetch."""
    data = life.seconds_in(names.DATA)
    if len(life) < 3 or life[STEP][0] <= 1 or not _has_its_first_step(life):
        return 0.0
    usual = float(data[1:].mean())
    to_read_them = usual * life[STEP][0]
    is_a_skip = data[0] >= max(1.0, 5 * usual) and to_read_them / 3 <= data[0] <= 3 * to_read_them
    return float(data[0] - usual) if is_a_skip else 0.0
