"""Explains a job that is stuck, or was when it was ended."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from otel_train import names
from otel_train.analysis.diagnosis.checks.standstills import LastStep, at_state, before_the_end
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.run import RecordedRun
from otel_train.record.blame import (
    Hang,
    absent_ranks,
    at_fault,
    counts_in_words,
    find_hang,
    ranks_in_words,
    whereabouts,
)
from otel_train.record.out_of_step import Reason
from otel_train.record.spans import SpanData
from otel_train.record.stacks import Code
from otel_train.record.state import FINISHED, RUNNING, Counts, RankState, WaitsOn
from otel_train.record.summary import RankStep
from otel_train.text import printable

_MAX_GROUPS = 8
_TO_REPORT = 3.0  # Seconds that a process needs to leave its stack, if it is recorded only once it is stuck.


def find(run: RecordedRun, states: list[RankState], last_step: LastStep) -> Finding | None:
    """Return the finding for the processes of one attempt, if they hang now or did when they were ended."""
    if any(state.alive for state in states):
        said = {(process, span.start): span for process, span in run.hangs}
        hang = find_hang([_with_line(s, said.get((s.process, s.progress_time))) for s in states])
        is_a_crash = hang is not None and hang.culprit is not None and hang.culprit.alive is False
    else:
        hang = _past_hang(run, states, last_step)
        is_a_crash = states[0].process.attempt in run.stuck_on_the_dead
    return None if hang is None or is_a_crash else describe("hang", hang)


def _past_hang(run: RecordedRun, states: list[RankState], last_step: LastStep) -> Hang | None:
    """Return the hang of a job that is over, if a rank had stood still past the threshold and never got further.

    A rank says so in a span. One whose stuck code held the GIL could not, and the time of its end shows it.
    """
    then = {state.process: before_the_end(run, state, last_step(state.process)) for state in states}
    stuck = {process: state for process, state in then.items() if 0 < state.hang_limit < state.idle_seconds}
    by_process = {(state.process, state.process.pid): state for state in states}
    for process, span in sorted(run.hangs, key=lambda hang: hang[1].end):
        state = by_process.get((process, process.pid))
        if state is not None and not _got_past(span, state, last_step(process)):
            stack = span.attributes.get(names.STACK)
            stuck[process] = replace(
                _with_line(state, span),
                ran_out=span.attributes.get(names.RAN_OUT) is True,
                counts=_counts_in(span),
                waits_on=next((k for k in WaitsOn if k.value == span.attributes.get(names.WAITS_ON)), state.waits_on),
                open=list(span.attributes[names.OPEN_SPANS]),
                collectives=int(span.number(names.COLLECTIVES) or 0),
                idle_seconds=max(span.seconds, then[process].idle_seconds),
                stack=stack if isinstance(stack, str) else None,
            )
    if not stuck:
        return None
    idle = max(state.idle_seconds for state in stuck.values())
    for process, state in then.items():
        # A rank whose end is not timed may have been silent for as long as the others waited.
        then[process] = stuck.get(process) or (state if state.is_end_timed else replace(state, idle_seconds=idle))
    ranks = list(then.values())
    culprit = at_fault(ranks)
    if culprit is not None and culprit.is_end_timed and culprit.idle_seconds < min(idle, culprit.hang_limit) / 2:
        return None  # The others waited for a rank that was still at work, or was dead.
    return Hang(culprit, ranks, over=True)


def _counts_in(hang: SpanData) -> Counts | None:
    numbers = [int(number) for name in names.HANG_COUNTS if (number := hang.number(name)) is not None]
    return Counts(*numbers) if len(numbers) == len(Counts._fields) else None


def _with_line(state: RankState, hang: SpanData | None) -> RankState:
    """Return the state with the line from the rank's own `hang` span, which knows more than its last sample does."""
    if hang is None or (code := Code.of(hang.attributes)) is None:
        return state
    call, in_worker = str(hang.attributes.get(names.CALL, "")), hang.attributes.get(names.IN_WORKER) is True
    return replace(state, code=code, call=call, in_worker=in_worker, is_code_current=True)


def _got_past(hang: SpanData, state: RankState, last: RankStep | None) -> bool:
    if state.exit == FINISHED:
        return True
    if last is not None and last.crash is None and last.start + last.seconds * 1e9 > hang.end:
        return True
    if names.STARTUP in hang.attributes[names.OPEN_SPANS] and not hang.number(names.STEP):
        has_moved = state.exit == RUNNING or state.open != hang.attributes[names.OPEN_SPANS]
        return state.ordinal > 0 or (has_moved and state.progress_time > hang.end)
    if state.path is None:
        return False  # The state was made up from spans, and knows no more than they do.
    was_unwound = last is not None and last.crash is not None and last.number == state.step
    killed_elsewhere = state.was_killed and not was_unwound and state.open != list(hang.attributes[names.OPEN_SPANS])
    return (state.step or 0) != hang.number(names.STEP) or killed_elsewhere


def describe(kind: str, hang: Hang, ending: str = "") -> Finding:
    """Return a finding that says where each rank stood still. `ending` goes after its first sentence."""
    if hang.over:  # That its ranks have died since is no part of the story.
        ranks = {state.process: replace(state, alive=None) for state in hang.states}
        hang = Hang(hang.culprit and ranks[hang.culprit.process], list(ranks.values()), over=True)
    state = hang.culprit or min(hang.states, key=lambda state: (state.ordinal, state.collectives))
    lines = [f"{hang.summary} {ending}".rstrip(), *_positions(hang.states)]
    is_silent = kind == "hang" or not state.is_code_current  # Before the threshold, no rank leaves a stack.
    is_silent &= hang.over or not state.is_starting or state.idle_seconds > state.hang_limit + _TO_REPORT
    if hang.culprit is not None and not state.stack and state.code is not None and is_silent:
        when = "" if state.is_code_current else ", from before its last span opened"
        lines.append(f"Rank {state.rank} left no stack, so {state.code} is only its last sampled position{when}.")
    summary, advice = "\n".join(map(printable, lines)), _advice(hang, state, is_silent=is_silent)
    finding = at_state(kind, summary, advice, state, state.stack, named=hang.culprit is not None)
    if (absent := absent_ranks(hang.states))[1]:
        rank = absent[0][0] if absent[1] == 1 else None
        return replace(finding, stuck_seconds=hang.seconds, rank=rank, phase=names.STARTUP, stack=None)
    if (found := hang.out_of_step) is not None and found.reason is not Reason.SHORT:  # Its present line is innocent.
        return replace(finding, stuck_seconds=hang.seconds, phase=found.phase, target=None)
    return replace(
        finding, stuck_seconds=hang.seconds, code=state.code if hang.culprit and state.is_code_current else None
    )


def _positions(states: Sequence[RankState]) -> list[str]:
    """Return a line for each place where ranks are, with the counts in which ranks differ. Small groups come first."""
    known = [state.counts for state in states if state.counts]
    differing = [field for field in Counts._fields if len({getattr(counts, field) for counts in known}) > 1]
    groups = defaultdict(list)
    for state in sorted(states, key=lambda state: state.rank) if len(states) > 1 else ():
        so_far = f". So far: {counts_in_words(state.counts, differing)}" if state.counts and differing else ""
        groups[("finished" if state.exit == FINISHED else whereabouts(state)) + so_far].append(state.rank)
    lines = [f"{_ranges(ranks)}: {where}." for where, ranks in sorted(groups.items(), key=lambda item: len(item[1]))]
    if len(lines) > _MAX_GROUPS:
        lines[_MAX_GROUPS - 1 : -1] = [f"Others are in {len(lines) - _MAX_GROUPS} more places."]
    return lines


def _ranges(ranks: list[int]) -> str:
    """Return the words for these ranks, such as "Ranks 0-4, 6"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    if len(ranks) == 1 or len(runs) > 6:
        return ranks_in_words(ranks).capitalize()
    return "Ranks " + ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _advice(hang: Hang, state: RankState, *, is_silent: bool) -> str:
    """Return the advice that follows from the evidence. Where there is none, it only says where to look."""
    if hang.remedy is not None:
        return hang.remedy
    if hang.culprit is None and len(hang.states) < state.process.world_size:
        return "Some ranks are not in this record, and the cause may be on one of those."
    if hang.culprit is None or state.stack or not is_silent:
        return "The record shows where it stopped, and not why."
    if state.code is None and not state.alive and state.idle_seconds < state.hang_limit:
        return "Set OTEL_TRAIN_HANG_SECONDS below that time, and the next such stop will leave its stack."
    dump = (
        f" `py-spy dump --pid {state.process.pid}` on {state.process.host} can show its stack." if state.alive else ""
    )
    return f"Its watchdog did not report, as when native code holds the GIL or the process is suspended.{dump}"
