"""Finds the process group that stopped a job of several, as on Ray, and then the rank at fault as in any job."""

import math
from collections import defaultdict
from dataclasses import replace

from otel_train import names
from otel_train.analysis.diagnosis.checks import crashes, hangs, interruptions
from otel_train.analysis.diagnosis.checks.standstills import LastStep
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.run import Launch, RecordedRun
from otel_train.record.blame import is_waiting, likeliest_stuck, of_role
from otel_train.record.state import FAILED, FINISHED, INTERRUPTED, RUNNING, RankState

_TEARDOWN = 3e9  # Nanoseconds. A worker that dies this close to the driver's end is ended with it.
_LOST_WORKER = ("ActorDiedError", "RayActorError", "WorkerCrashedError", "OutOfMemoryError", "ActorUnavailableError")


def find(run: RecordedRun, launch: Launch, states: list[RankState], last_step: LastStep) -> Finding | None:
    def error_of(state: RankState) -> str:
        return crashes.crash_of(state, last_step(state.process)).type

    def ending(culprit: RankState) -> Finding | None:
        group = [state for state in states if state.process.process_group == culprit.process.process_group]
        peers = [state for state in group if state.process != culprit.process and state.exit != FINISHED]
        found = crashes.Ending(run, launch, [culprit, *peers], last_step, 0)
        return _with_role(found.raised() or found.stopped(), culprit, states)

    failed = [state for state in states if state.exit == FAILED]
    # Ray passes a callee's end on to its callers, as errors of its own types.
    relayed = [state for state in failed if error_of(state).startswith("ray.")]
    dead = sorted((state for state in states if state.was_killed), key=lambda state: state.seen_time)
    own = [state for state in failed if not any(state is other for other in relayed)]
    drivers = [state for state in states if not state.process.group]
    if dead and any(error_of(state).endswith(_LOST_WORKER) for state in relayed):
        return ending(dead[0])
    if own:
        return ending(min(own, key=lambda state: state.seen_time))
    if hang := _hang(run, states, last_step):
        return hang
    for state in states if relayed else ():
        if (step := last_step(state.process)) and step.remote_calls is not None and step.crash:
            return ending(replace(state, exit=FAILED))
    if relayed:
        return ending(min(relayed, key=lambda state: state.seen_time))
    end = max((state.seen_time for state in drivers), default=0)
    if early := [state for state in dead if state.seen_time < end - _TEARDOWN]:
        return ending(early[0])
    if interrupted := _interruption(run, launch, states, last_step):
        return interrupted
    if any(state.was_killed for state in drivers):
        return ending(max((state for state in dead if not state.is_serving), key=lambda state: state.ordinal))
    return None


def _hang(run: RecordedRun, states: list[RankState], last_step: LastStep) -> Finding | None:
    if any(state.alive for state in states):
        group = likeliest_stuck(states)
    elif any(state.exit == FINISHED and not state.process.group for state in states):
        return None  # The driver got to its end.
    else:
        stuck = {process for process, _ in run.hangs}
        states, last_step = _before_teardown(run, states, last_step)
        end = max(state.seen_time for state in states)
        then = [_as_it_was(state, end, is_stuck=state.process in stuck) for state in states]
        chosen = {state.process for state in likeliest_stuck(then)}
        group = [state for state in states if state.process in chosen]
    return _with_role(hangs.find(run, group, last_step), group[0], states) if group else None


def _interruption(run: RecordedRun, launch: Launch, states: list[RankState], last_step: LastStep) -> Finding | None:
    """Return the finding of the process group that the others waited for, if the one that leads stood still too."""
    if any(state.alive or (state.exit == FINISHED and not state.process.group) for state in states):
        return None
    groups = defaultdict(list)
    for state in states:
        if state.exit != FINISHED:
            groups[state.process.process_group].append(state)
    found = [(group, one) for group in groups.values() if (one := interruptions.find(run, launch, group, last_step))]
    if all(group[0].is_serving for group, _ in found):
        return None  # A remote call may rightly last for the whole run, as a server's does.
    group, finding = min(found, key=lambda pair: (not pair[0][0].is_serving, all(map(is_waiting, pair[0]))))
    return _with_role(finding, group[0], states)


def _before_teardown(
    run: RecordedRun, states: list[RankState], last_step: LastStep
) -> tuple[list[RankState], LastStep]:
    """Return the states and last steps as they were before the driver's end broke the stuck remote calls off."""
    gave_up = max((state.progress_time for state in states if not state.process.group), default=math.inf)
    hung = {process: span for process, span in run.hangs if process.group and span.end < gave_up}

    def rewound(state: RankState) -> RankState | None:
        span = hung.get(state.process)
        if span is None or state.progress_time < gave_up or state.step != span.number(names.STEP):
            return None
        opened = list(span.attributes[names.OPEN_SPANS])
        return replace(state, exit=RUNNING, open=opened, threshold=span.seconds, progress_time=span.start)

    then = {state.process: found for state in states if (found := rewound(state))}
    return [then.get(s.process, s) for s in states], lambda process: None if process in then else last_step(process)


def _as_it_was(state: RankState, end: int, *, is_stuck: bool) -> RankState:
    """Return the state as it was just before the job was ended."""
    idle = (end - state.progress_time) / 1e9
    if is_stuck and state.exit in (FAILED, INTERRUPTED):  # A driver that gave up waiting.
        return replace(state, alive=None, exit=RUNNING, open=[names.WAIT], threshold=1e-9, idle_seconds=1e9)
    return replace(state, alive=None, idle_seconds=idle if state.exit in (RUNNING, FINISHED) else 1e9)


def _with_role(finding: Finding | None, culprit: RankState, states: list[RankState]) -> Finding | None:
    role, prefix = culprit.process.role or None, of_role(culprit.process, states)
    return finding and replace(finding, role=role, summary=prefix + finding.summary)
