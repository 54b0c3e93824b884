"""Finds how each launch of a job ended, and for a crash, a hang or an interruption, which rank is at fault."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from otel_train import names
from otel_train.analysis.diagnosis.checks import crashes, group_stops, hangs, interruptions
from otel_train.analysis.diagnosis.checks.standstills import NOTABLE, LastStep, before_the_end
from otel_train.analysis.diagnosis.finding import Finding, duration
from otel_train.analysis.model import memory
from otel_train.analysis.model.run import Launch, OutOfMemory, RecordedRun
from otel_train.record.blame import at_fault, open_part
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.state import FAILED, FINISHED, INTERRUPTED, RUNNING, RankState
from otel_train.record.summary import RankStep


@dataclass
class LaunchEnding:
    """Says how and where one launch, or one elastic restart of it, ended. Its fields are keys of `report --json`."""

    number: int  # Of the launch in the job, counted from 1.
    run_id: str
    launch: str
    restart: int
    how: str  # docs/report.md lists the values.
    step: int | None = None
    rank: int | None = None
    phase: str | None = None
    target: str | None = None
    stuck_seconds: float | None = None


class Stop(NamedTuple):
    """Holds a finding about why a job stopped, with the facts about it that other checks need."""

    finding: Finding
    ran_out_of_memory: bool
    was_killed: bool  # The rank or its DataLoader worker was, or no rank that left a record explains the end.
    error: OutOfMemory | None = None  # The one that it was, if that has an account.


class _Attempt(NamedTuple):
    """Holds the processes of a launch that were alive together, as they were at their end, and what stopped them."""

    states: list[RankState]
    stop: Stop | None


def of_job(run: RecordedRun) -> tuple[list[LaunchEnding], list[Finding]]:
    """Return how each launch ended, oldest first, and the findings of those that were stopped by a fault.

    The launches of other runs count if they lead up to this one or go on from it.
    """
    endings, stops = with_causes(run)
    return endings, [stop.finding for stop in stops]


def with_causes(run: RecordedRun) -> tuple[list[LaunchEnding], list[Stop]]:
    """Return what `of_job` does, with the facts about each finding."""
    endings, stops, launches = [], [], run.job_launches
    for number, (owner, launch) in enumerate(launches, 1):
        attempts = _attempts(owner, launch)
        for restart, attempt in attempts.items():
            endings.append(_ending(LaunchEnding(number, owner.id, launch.id, restart, "unknown"), attempt))
            if (stop := attempt.stop) is None:
                continue
            when = [f"launch {number} of {len(launches)}"] if len(launches) > 1 else []
            if len(attempts) > 1:
                when.append(f"after restart {restart}" if restart else "before any restart")
            summary = stop.finding.summary + (f" That was {', '.join(when)}." if when else "")
            stops.append(stop._replace(finding=replace(stop.finding, launch=launch.id, summary=summary)))
        if not attempts:
            endings.append(LaunchEnding(number, owner.id, launch.id, 0, "unknown"))
    return endings, stops


def of_launch(run: RecordedRun, launch: Launch) -> Iterator[Finding]:
    """Yield one finding at most for the launch, and one for each of its restarts."""
    yield from (attempt.stop.finding for attempt in _attempts(run, launch).values() if attempt.stop)


def _attempts(run: RecordedRun, launch: Launch) -> dict[int, _Attempt]:
    """Return the launch's attempts by their restart count, in order."""
    # A restart's process equals the one before it, so its id is part of the key.
    last_steps = {(rank.process, rank.process.pid): rank for step in launch.steps for rank in step.everyone}

    def last_step(process: Process) -> RankStep | None:
        return last_steps.get((process, process.pid))

    by_restart = defaultdict(list)
    for state in [s for s in run.states if s.process.launch == launch.id] or _states_from_spans(run, launch):
        by_restart[state.process.restart].append(state)
    attempts = {}
    for restart, states in sorted(by_restart.items()):
        finding = _stop(run, launch, states, last_step)
        stop = _with_facts(run, finding, states, last_step) if finding else None
        attempts[restart] = _Attempt([before_the_end(run, s, last_step(s.process)) for s in states], stop)
    return attempts


def _with_facts(run: RecordedRun, finding: Finding, states: list[RankState], last_step: LastStep) -> Stop:
    if finding.kind != "crash":
        return Stop(finding, ran_out_of_memory=False, was_killed=False)
    blamed = [state for state in states if state.rank == finding.rank and finding.role in (None, state.process.role)]
    errors = {
        state.process: crashes.crash_of(state, last_step(state.process)) for state in blamed if state.exit == FAILED
    }
    was_killed = (
        not blamed or any(state.was_killed for state in blamed) or any(map(crashes.worker_signal, errors.values()))
    )
    accounted = next(filter(None, (memory.error_of(run, process, crash) for process, crash in errors.items())), None)
    return Stop(finding, any(map(crashes.is_out_of_memory, errors.values())), was_killed, accounted)


def _stop(run: RecordedRun, launch: Launch, states: list[RankState], last_step: LastStep) -> Finding | None:
    if len({state.process.process_group for state in states}) > 1:
        return group_stops.find(run, launch, states, last_step)
    ending = crashes.Ending(run, launch, states, last_step, launch.world_size)
    found = ending.raised() or hangs.find(run, states, last_step) or interruptions.find(run, launch, states, last_step)
    if found is None and (found := ending.stopped()) is not None:
        for state in (state for state in states if state.rank == found.rank):
            found = _with_standstill(found, before_the_end(run, state, last_step(state.process)))
    return found


def _with_standstill(crash: Finding, state: RankState) -> Finding:
    """Return the crash with how long the rank had been where it ended, if that was a while, however usual."""
    if state.idle_seconds < NOTABLE:
        return crash
    code = state.code if state.is_code_current and crash.code is None else None
    summary = f"{crash.summary} It had been there for {duration(state.idle_seconds)}{f', in {code}' if code else ''}."
    return replace(crash, summary=summary, code=crash.code or code, stuck_seconds=state.idle_seconds)


def _ending(unknown: LaunchEnding, attempt: _Attempt) -> LaunchEnding:
    """Return the ending with what the attempt's finding or its states say of it."""
    states, finding = attempt.states, attempt.stop and attempt.stop.finding
    if finding is not None:
        blamed = [state for state in states if finding.rank in (None, state.rank) and state.exit != FINISHED]
        was_killed = finding.kind == "crash" and bool(blamed) and all(state.was_killed for state in blamed)
        place = {key: getattr(finding, key) for key in ("step", "rank", "phase", "target", "stuck_seconds")}
        return replace(unknown, how="killed" if was_killed else finding.kind, **place)
    if any(state.alive for state in states):
        return replace(unknown, how="running", step=_furthest_step(states))
    if interrupted := [state for state in states if state.exit == INTERRUPTED]:
        state = at_fault(interrupted) or min(interrupted, key=lambda state: state.rank)
        phase, target = open_part(state.open) or (None, None)
        seconds = state.idle_seconds if state.idle_seconds >= NOTABLE else None
        return replace(unknown, how="keyboard", step=state.step, phase=phase, target=target, stuck_seconds=seconds)
    # Ray may kill a job's workers once its driver has finished.
    leaders = [state for state in states if not state.process.group] or states
    if all(state.exit == FINISHED and state.path for state in leaders):
        return replace(unknown, how="finished", step=_furthest_step(states))
    # A state that was made up from spans is at the step after the last that it finished.
    known = [replace(s, step=s.step - 1) if s.path is None and s.exit == RUNNING and s.step else s for s in states]
    return replace(unknown, step=_furthest_step(known))


def _furthest_step(states: list[RankState]) -> int | None:
    return max((state.step for state in states if state.step is not None), default=None)


def _states_from_spans(run: RecordedRun, launch: Launch) -> list[RankState]:
    """Return states for a Collector's file, which has none. It shows errors and hangs, but no kill."""
    states = {}
    for step in launch.steps:
        for rank in step.everyone:
            if rank.remote_calls is not None:
                state = RankState(rank.process, step.number, step.number, exit=FINISHED)
            elif rank.crash is None:
                state = RankState(rank.process, step.number + 1, step.number + 1)
            else:
                ended = INTERRUPTED if rank.crash.type == "KeyboardInterrupt" else FAILED
                state = RankState(rank.process, step.number, step.number, rank.collectives, exit=ended)
            states[_key_of(rank.process)] = state
    for history in launch.histories:
        if history.startup is not None and history.startup.error:
            states.setdefault(_key_of(history.process), _failed_in(history.process, history.startup))
    for process, span in run.hangs:
        if process.launch == launch.id and names.STARTUP in span.attributes[names.OPEN_SPANS]:
            states.setdefault(_key_of(process), RankState(process, open=span.attributes[names.OPEN_SPANS]))
        elif process.launch == launch.id:
            number = int(span.number(names.STEP) or 0)
            states.setdefault(_key_of(process), RankState(process, number, number))
    restarts: defaultdict[Process, int] = defaultdict(int)
    for state in states.values():
        state.process = replace(state.process, restart=restarts[state.process])
        restarts[state.process] += 1
    return list(states.values())


def _failed_in(process: Process, startup: SpanData) -> RankState:
    """Return the state of a process whose start-up has ended with an error, as its state file would have it."""
    details = next((event.attributes for event in startup.events if event.name == names.EXCEPTION), {})
    error = ": ".join(map(str, filter(None, (startup.error, details.get(names.EXCEPTION_MESSAGE)))))
    ended = INTERRUPTED if startup.error == "KeyboardInterrupt" else FAILED
    stack = f"{details.get(names.EXCEPTION_STACK, '')}\n{error}".lstrip("\n")
    return RankState(process, open=[names.STARTUP], exit=ended, stack=stack)


def _key_of(process: Process) -> tuple[Process, int]:
    """Return what tells a process from its restart. Ray's workers come and go without one, so they have no id here."""
    return process, 0 if process.group else process.pid
