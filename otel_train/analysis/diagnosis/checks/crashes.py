"""Explains a job in which a rank raised, exited with a failing status, or was killed."""

import re
from dataclasses import replace

from otel_train import names
from otel_train.analysis.diagnosis.checks import kills
from otel_train.analysis.diagnosis.checks.standstills import LastStep, at_state, with_line
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model import memory
from otel_train.analysis.model.run import Launch, RecordedRun
from otel_train.record import memory_words
from otel_train.record.blame import (
    ABSENT_ADVICE,
    at_line,
    furthest_behind,
    is_waiting,
    never_appeared,
    place_of,
    ranks_in_words,
)
from otel_train.record.process import Process
from otel_train.record.state import FAILED, INTERRUPTED, RUNNING, RankState
from otel_train.record.summary import Crash, RankStep

_FAILED_COLLECTIVE = re.compile(r"Dist\w*Error|gloo/|NCCL (error|comm)")
_OUT_OF_MEMORY = re.compile(r"OutOfMemory|MemoryError|out of memory|alloc_cpu")
_LOST_WORKER = re.compile(r'^DataLoader worker \(pid|/dataloader\.py", line \d+, in _try_get_data$')
_RUNS_A_MODEL = re.compile(r", in (forward|generate)$", re.MULTILINE)
_EXIT = "SystemExit"
_KILL_ADVICE = (
    "A signal ended it. Look in the scheduler's log for a time limit or a pre-emption, and in the job's own for a "
    "fault in native code."
)
_KILLED_LOADING = "Each rank loads a copy of the weights, so look in dmesg for the host's out-of-memory killer."
_WORKER_ADVICE: dict[str | None, str] = {
    "Killed": ("The signal came from outside that worker. The scheduler's log or the host's says who sent it."),
    "Bus error": "Most likely shared memory is full. Make /dev/shm larger (Docker's --shm-size), or use fewer workers.",
}


class Ending:
    """Works out how the processes of one attempt came to their end."""

    def __init__(
        self, run: RecordedRun, launch: Launch, states: list[RankState], last_step: LastStep, world_size: int
    ) -> None:
        self._run, self._launch = run, launch
        self._states = states
        self._world_size = world_size
        self._crashes: dict[Process, Crash] = {}
        for state in states:
            if state.exit in (FAILED, INTERRUPTED):
                self._crashes[state.process] = crash = crash_of(state, last_step(state.process))
                state.open = state.open if state.is_outside_steps else crash.open

    def raised(self) -> Finding | None:
        """Return the finding for a rank that had an error of its own, or None if none had."""
        own = [state for state in self._states if state.exit == FAILED and not self._is_taken_down(state)]
        if not own:
            return None
        state = furthest_behind(own) or min(own, key=lambda state: state.rank)
        crash = self._crashes[state.process]
        if _is_lost_worker(crash):
            return self._lost_worker(state, crash)
        what = f"ran out of memory ({crash.type})" if is_out_of_memory(crash) else f"raised {crash.type}"
        also = [other.rank for other in own if other is not state]
        rest = f", and {ranks_in_words(also)} raised too" if also else self._victims(state)
        message = " ".join((crash.message or "").split())
        stack = "\n".join(filter(None, (crash.stack, message))) or None
        error = memory.error_of(self._run, state.process, crash)
        batch, explanation, advice = "", "", None
        if error is not None:
            what, batch = "ran out of memory", memory_words.on_batch(error.account)
            explanation = f" {memory_words.explanation(error.account)}"
            advice = memory_words.advice_in_words(error.account)
        if not state.is_outside_steps:
            summary = f"Rank {state.rank} {what} {place_of(state)}{batch}{rest}.{explanation}"
            return at_state("crash", summary, advice or _advice(crash), state, stack, named=True)
        state = with_line(replace(state, stack=crash.stack, code=None), None)
        summary = f"Rank {state.rank} {what} {place_of(state)}{at_line(state)}{batch}{rest}.{explanation}"
        advice = advice or (_advice_before_a_step(crash) if state.is_starting else _advice(crash))
        return replace(at_state("crash", summary, advice, state, stack, named=True), code=state.code)

    def stopped(self) -> Finding | None:
        """Return the finding for a rank that was killed, exited or lost a peer that we cannot see, or else None."""
        states = self._states
        dead = [state for state in states if state.was_killed]
        if not dead and not any(state.exit == FAILED for state in states):
            return None
        exited = [state for state in states if self._has_exited(state)]
        if (absent := never_appeared(states)) and not any(state.alive for state in states):
            summary = f"The job ended before the first step, as it waited in `{names.JOINING}`: {absent}."
            return Finding("crash", summary, ABSENT_ADVICE, phase=names.STARTUP, target=names.RENDEZVOUS)
        if exited and not dead:
            return self._exited(furthest_behind(exited) or min(exited, key=lambda state: state.rank), exited)
        state = furthest_behind(dead if dead and any(state.alive for state in states) else states)
        has_ended_by_itself = state is not None and (state.was_killed or state in exited)
        if not has_ended_by_itself and any(other.exit == INTERRUPTED for other in states):
            return None  # After Ctrl-C, a launcher kills the ranks that are slow to go, and others lose their peers.
        if state is None or (state.exit == FAILED and state not in exited):
            return self._unexplained(exited)
        if state.exit != RUNNING:
            return self._exited(state, [state])
        where = place_of(state)
        if state.alive is None:
            what, advice = "fell silent", "Its own log, or its node's local record, says how it ended."
            where = where.replace("in code that no span covers", "after its last span")
        else:
            what = "was killed"
            advice = kills.memory_advice(self._launch, [state]) or _KILL_ADVICE
        code = state.code if state.is_outside_steps else None
        if f"{names.STARTUP} {names.LOAD_MODEL}" in state.open and advice is _KILL_ADVICE:
            advice = f"{_KILLED_LOADING} {advice}"
        summary = f"Rank {state.rank} {what} {where}{f', in {code}' if code else ''}{self._victims(state)}."
        return replace(at_state("crash", summary, advice, state, None, named=True), code=code)

    def _lost_worker(self, state: RankState, crash: Crash) -> Finding:
        """Return the finding for a DataLoader worker's end. torch raises that anywhere, so no stack is given."""
        signal = worker_signal(crash)
        how = f"was killed (signal: {signal})" if signal else "ended"
        summary = f"A DataLoader worker of rank {state.rank} {how} at step {state.step}{self._victims(state)}."
        advice = _WORKER_ADVICE.get(signal, "Run with num_workers=0 to see what the data set's code does.")
        if signal == "Killed" and (near_limit := kills.memory_advice(self._launch, [state])):
            advice = f"{near_limit} Look for a cache that grows in the data set, or use fewer workers."
        return Finding("crash", summary, advice, rank=state.rank, step=state.step, phase=names.DATA)

    def _exited(self, state: RankState, exited: list[RankState]) -> Finding:
        status = f" with status {state.status}" if state.status else ""
        also = [other.rank for other in exited if other is not state]
        rest = f", and {ranks_in_words(also)} exited too" if also else self._victims(state)
        summary = f"Rank {state.rank} exited{status} {place_of(state)}{rest}."
        advice = "Look for a sys.exit() or a signal's handler, or data that ran out on that rank alone."
        if len(self._states) == len(exited):
            advice = "Look for a sys.exit() or a signal's handler. The job's own log says why."
        return at_state("crash", summary, advice, state, None, named=True)

    def _unexplained(self, exited: list[RankState]) -> Finding:
        first = min(self._states, key=lambda state: (state.ordinal, state.collectives))
        when = place_of(first) if first.is_outside_steps else f"at step {first.step}"
        summary = f"The job was stopped {when}, and no recorded rank is alone in being behind."
        advice = "Check the scheduler's log for a time limit, a pre-emption or a lost node."
        advice = kills.memory_advice(self._launch, (state for state in self._states if state.was_killed)) or advice
        if exited:
            advice = f"A failing exit status came from {ranks_in_words(state.rank for state in exited)}. {advice}"
        if len(self._states) < self._world_size:
            advice += " Some ranks left no record, and it may be one of those."
        return at_state("crash", summary, advice, first, None, named=False)

    def _has_exited(self, state: RankState) -> bool:
        return state.exit == FAILED and self._crashes[state.process].type == _EXIT

    def _is_taken_down(self, state: RankState) -> bool:
        """Return True if the rank failed through another rank's end, or through a signal whose handler exits."""
        crash = self._crashes[state.process]
        failed_waiting = is_waiting(state) and crash.type.endswith("RuntimeError")
        lost_peer = failed_waiting or bool(_FAILED_COLLECTIVE.search(f"{crash.type} {crash.message}"))
        return crash.type == _EXIT or (lost_peer and not is_out_of_memory(crash))

    def _victims(self, culprit: RankState) -> str:
        ended = [s.rank for s in self._states if s is not culprit and (s.exit == FAILED or s.was_killed)]
        return f", and {ranks_in_words(ended)} went down with it" if ended else ""


def crash_of(state: RankState, last: RankStep | None) -> Crash:
    if last is not None and last.crash is not None:
        return last.crash
    if not state.stack:
        return Crash(_EXIT if state.status else "an error", None, None, [])
    *frames, error = state.stack.splitlines()
    kind, _, message = error.partition(": ")
    return Crash(kind, message or None, "\n".join(frames) or None, [])


def _is_lost_worker(crash: Crash) -> bool:
    return crash.type == "RuntimeError" and bool(_LOST_WORKER.search(f"{crash.message}\n{crash.stack}"))


def worker_signal(crash: Crash) -> str | None:
    """Return the name of the signal that killed a DataLoader worker, if torch's error gives one."""
    found = re.search(r"by signal: ([\w ]+)", crash.message or "")
    return found[1] if found and _is_lost_worker(crash) else None


def is_out_of_memory(crash: Crash) -> bool:
    return bool(_OUT_OF_MEMORY.search(f"{crash.type} {crash.message}"))


def _advice_before_a_step(crash: Crash) -> str:
    if not is_out_of_memory(crash) or _RUNS_A_MODEL.search(crash.stack or ""):
        return _advice(crash)
    if crash.type == "MemoryError":
        return "No batch was being run, so a smaller batch is no help. Load less at once, or map the file into memory."
    return (
        "No batch was being run, so a smaller batch is no help. If the weights alone are too large, load them in 16 "
        "bits or quantized, or shard them over the devices. Check also that no other process holds the memory."
    )


def _advice(crash: Crash) -> str:
    if is_out_of_memory(crash):
        return "The record does not show what would fit. A smaller batch helps only if activations hold the memory."
    if crash.type.endswith("AcceleratorError"):
        return "A device reports its errors late, so the kernel at fault may have been queued earlier."
    if crash.message:
        return "That rank's own log has the whole traceback."
    return "That rank's own log has the message, which is not recorded because it can quote your data."
