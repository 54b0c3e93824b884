"""Decides which rank stopped a job, and what the record shows of why. The watchdog and the report both use it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from otel_train import names
from otel_train.phases import STEP_PHASES
from otel_train.record.breakdown import Part
from otel_train.record.out_of_step import OutOfStep, Reason, out_of_step
from otel_train.record.process import Process
from otel_train.record.state import FINISHED, RUNNING, Counts, RankState, WaitsOn
from otel_train.text import printable

# For each kind of wait: the words for it, and what to do about it.
_WAITS = {
    WaitsOn.SOCKET: ("waiting on a socket", "Check whatever is at the other end of it, and give the call a timeout."),
    WaitsOn.PIPE: ("waiting on a pipe", "Check the process at the other end of it, and give the call a timeout."),
    WaitsOn.CHILD: ("waiting for a child process", "Check why that does not end, as when nobody reads its output."),
    WaitsOn.LOCK: ("waiting for a lock or another thread", "Find that thread: `py-spy dump` shows each one's stack."),
    WaitsOn.FILE_LOCK: ("waiting for a file lock", "Find the process that holds it: `lslocks` lists them."),
    WaitsOn.LOCK_FILE: (
        "waiting for a lock file to go",
        "A build that was killed leaves its lock file behind. If no build is running, delete the file: it is named "
        "`lock`, in the extension's folder under TORCH_EXTENSIONS_DIR or ~/.cache/torch_extensions.",
    ),
    WaitsOn.DISK: ("waiting for a disk", "Check the file system that it uses, above all if that is a network mount."),
    WaitsOn.SLEEP: ("asleep", "If it polls or retries there, check what it waits for, and limit the attempts."),
    WaitsOn.TERMINAL: ("waiting on the terminal", "Look for a prompt or a breakpoint, or output that is paused."),
    WaitsOn.CPU: (
        "running on the CPU",
        "Look for an endless loop or an input that takes too long, unless that line waits for an accelerator.",
    ),
}
_SKIP_TOGETHER = "all ranks must skip together, so all-reduce the decision first."
_REMEDIES = {
    Reason.RAN_OUT: "Give every rank the same number of batches, or put the loop inside DDP's join().",
    Reason.SKIPPED: f"To skip a batch, as for a loss that is not finite, {_SKIP_TOGETHER}",
    Reason.SHORT: f"If it skipped that, {_SKIP_TOGETHER} If not, have every rank call the collective at that point.",
}
# What a process does in each stage of its start-up, and in each of its endings.
DOING = {
    names.LAUNCHER: "starting the launcher",
    names.BEFORE_TRACING: "starting Python and the script",
    names.IMPORTS: "importing",
    names.RENDEZVOUS: "joining the other ranks",
    names.DOWNLOAD: "downloading",
    names.LOAD_MODEL: "loading the model",
    names.LOAD_CHECKPOINT: "loading a checkpoint",
    names.PREPARE_DATA: "preparing data",
    names.FIRST_COLLECTIVE: "making its first collective",
    names.WAIT: "waiting for other ranks",
    names.SAVE: "saving",
}
ABSENT_ADVICE = (
    "Look in that rank's own log: it may not have started, or not have got past its imports. If it records on a disk "
    "of its own, its record is there."
)
_MAX_NAMED = 4


def is_waiting(state: RankState) -> bool:
    return state.is_in(names.WAIT)


def open_part(open_spans: Sequence[str]) -> Part | None:
    """Return the innermost of our own phases that is open, or else the innermost of the user's."""
    parts = [Part.named(name) for name in open_spans]
    parts = [part for part in parts if part != (names.ROLE_SPAN, None)]
    parts = [part for part in parts if part.phase != names.WAIT] or parts
    parts = [part for part in parts if part.phase in STEP_PHASES] or parts
    return parts[-1] if parts else None


def furthest_behind(states: Sequence[RankState]) -> RankState | None:
    """Return the rank that is furthest behind in steps and collectives, or None on a tie.

    The first rank to report an error is no guide: when one rank stops, watchdogs abort the healthy ones first.
    """

    def position(state: RankState) -> tuple[int, int, bool]:
        return state.ordinal, state.collectives, is_waiting(state)

    last = min(map(position, states))
    behind = [state for state in states if position(state) == last]
    return behind[0] if len(behind) == 1 else None


def ranks_in_words(ranks: Iterable[int]) -> str:
    *others, last = ordered = sorted(ranks)
    if len(ordered) > 4:
        return f"{len(ordered)} ranks"
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def in_words(part: Part | None) -> str:
    if part is None or part.phase == names.UNEXPLAINED:
        return "code that no span covers"
    return f"{part.phase} `{part.target}`" if part.target else part.phase


def place(step: int | None, part: Part | None) -> str:
    if part is not None and part.phase == names.STARTUP and step is None:
        return "before the first step" + _while(part.target)
    if part is not None and part.phase == names.ENDING and part.target in (*DOING, names.LEAVING, names.EXIT):
        after = "with no step taken" if step is None else f"after its last step ({step})"
        exactly = {names.LEAVING: f", in `{names.LEAVING}`", names.EXIT: ", at exit"}
        return after + exactly.get(part.target, _while(part.target))
    return f"in {in_words(part)}" + ("" if step is None else f" at step {step}")


def _while(stage: str | None) -> str:
    return f", while {DOING[stage]}" if stage in DOING and stage not in names.WAITING_STAGES else ""


def place_of(state: RankState, *, with_waits: bool = True) -> str:
    """Return the words for a rank's phase and its step."""
    part = open_part(state.open)
    if not with_waits and part is not None and part.phase == names.WAIT:
        part = None
    words = place(state.step, part)
    if not state.is_starting or part is None:
        return words
    if part.phase != names.STARTUP:
        return words if part.phase == names.ENDING else f"before the first step, {words}"
    return f"{words}, in {collective_of(state)}" if with_waits and is_waiting(state) else words


def collective_of(state: RankState) -> str | None:
    """Return the words for the collective in which the rank waits, or None if it waits in none."""
    waits = [part for part in map(Part.named, state.open) if part.phase == names.WAIT]
    if not waits:
        return None
    return "DDP's reduction of gradients" if waits[-1].target == "gradients" else f"`{waits[-1].target}`"


def whereabouts(state: RankState) -> str:
    """Return the words for where a rank is: its phase, its step, its collective and its line."""
    words, collective = place_of(state, with_waits=False), collective_of(state)
    if collective is not None:
        words += f", waiting in {collective}"
    return words + at_line(state)


def at_line(state: RankState) -> str:
    if state.code is None or not state.is_code_current:
        return ""
    call = f", calling `{state.call}`" if state.call and not is_waiting(state) else ""
    return f", {'with a DataLoader worker ' if state.in_worker else ''}in {state.code}{call}"


def at_fault(states: Sequence[RankState]) -> RankState | None:
    """Return the first rank that the counts show to be out of step, or else the one that is furthest behind.

    The fetch that ends an epoch may begin a step, so a rank that has stayed between two epochs can tie with the others.
    A record without counts shows that such a rank left the others waiting, and not why.
    """
    left = [state for state in states if state.exit != FINISHED]
    if left and all(state.ending and not is_waiting(state) for state in left):
        # Those that have finished hold nobody up, and destroying a process group may wait for the other ranks.
        return furthest_behind([state for state in left if state.ending != names.LEAVING] or left)
    if (found := out_of_step(states)) is not None:
        return found.ranks[0]
    if (behind := furthest_behind(states)) is not None:
        return behind
    ended = [state for state in states if state.ran_out]
    others = [state for state in states if not state.ran_out]
    is_left_behind = len(ended) == 1 and all(
        is_waiting(s) and (not s.counts or _is_in_a_later_epoch(s, ended[0])) for s in others
    )
    return ended[0] if is_left_behind else None


def absent_ranks(states: Sequence[RankState]) -> tuple[list[int], int]:
    """Return the first few ranks that have left no record and their count, if all the others wait to join them."""
    joining = names.span_name(names.WAIT, names.JOINING)
    if not states or not all(state.is_starting and joining in state.open for state in states):
        return [], 0
    size = max(state.process.world_size for state in states)
    present = {state.rank for state in states if state.rank < size}
    return list(islice((rank for rank in range(size) if rank not in present), _MAX_NAMED)), size - len(present)


def never_appeared(states: Sequence[RankState]) -> str:
    """Return the words for the ranks that the others wait to join, or nothing if all have appeared."""
    first, count = absent_ranks(states)
    if not count:
        return ""
    who = ranks_in_words(first) if count <= _MAX_NAMED else f"{count} ranks, from rank {first[0]} on,"
    return f"{who} never appeared"


def still_at_work(states: Sequence[RankState]) -> RankState | None:
    """Return the rank that has moved last, of those that are before their first step or after their last."""
    running = [state for state in states if state.exit == RUNNING and state.alive is not False]
    outside = [s for s in running if (s.is_outside_steps or not s.threshold) and not is_waiting(s)]
    return min(outside, key=lambda state: state.idle_seconds, default=None)


def who_works(working: RankState, states: Sequence[RankState]) -> str:
    """Return the sentence on what this rank is doing, and on who waits for it."""
    part = open_part(working.open)
    doing = DOING.get(part.target or "", "working") if part else "working"
    when = "before the first step" if working.is_starting else "after its last step"
    waiting = [state for state in states if is_waiting(state) and state.alive is not False]
    words = f"Rank {working.rank} is {doing} {when}{f', in {working.code}' if working.code else ''}"
    if not waiting:
        return f"{words}."
    who, verb = ranks_in_words(state.rank for state in waiting), "waits" if len(waiting) == 1 else "wait"
    return f"{words}, and {who} {verb} for it in {collective_of(waiting[0])}."


def counts_in_words(counts: Counts, fields: Iterable[str]) -> str:
    """Return the words for these fields of the counts, such as "20 batches, 1 backward pass"."""
    words = []
    for field in fields:
        number, plural = getattr(counts, field), field.replace("_", " ")
        singular = plural.removesuffix("es" if plural.endswith(("batches", "passes")) else "s")
        words.append(f"{number:,} {singular if number == 1 else plural}")
    return ", ".join(words)


@dataclass
class Hang:
    """Describes a job that makes no progress, and the rank at fault if one stands out."""

    culprit: RankState | None
    states: Sequence[RankState]
    over: bool = False  # The job has since been ended.

    def __post_init__(self) -> None:
        if never_appeared(self.states):
            self.culprit = None

    @cached_property
    def out_of_step(self) -> OutOfStep | None:
        """Return what the ranks' counts show, unless the rank at fault has died."""
        culprit = self.culprit
        if culprit is None or culprit.alive is False or culprit.is_outside_steps:
            return None
        return out_of_step(self.states)

    @property
    def is_lone_collective(self) -> bool:
        """Return True if the culprit waits in a collective, and the others went past that point to different ones.

        A rank that is at the end of its data may only have got there early, unless the others have begun a new epoch.
        """
        culprit = self.culprit
        if culprit is None or culprit.alive is False or self.out_of_step or not is_waiting(culprit):
            return False
        others = [state for state in self.states if state is not culprit]
        if culprit.ran_out and not all(other.ran_out or _is_in_a_later_epoch(other, culprit) for other in others):
            return False
        return bool(others) and {collective_of(other) for other in others}.isdisjoint((collective_of(culprit), None))

    @property
    def waits_on(self) -> WaitsOn | None:
        """Return what the culprit's call waits on. Its wait for other ranks or for its own worker says nothing."""
        culprit = self.culprit
        return None if culprit is None or is_waiting(culprit) or culprit.in_worker else culprit.waits_on

    @property
    def remedy(self) -> str | None:
        """Return the advice that follows from the explanation, or None if the record explains nothing."""
        if never_appeared(self.states):
            return ABSENT_ADVICE
        if self.out_of_step is not None:
            return _REMEDIES[self.out_of_step.reason]
        if self.is_lone_collective:
            return "Call it on every rank. No `if` or `break` that depends on the rank or its data may decide that."
        if self.culprit is None and len({collective_of(state) for state in self.states} - {None}) > 1:
            return "The ranks wait in different collectives. A process group must call the same ones, in one order."
        return None if self.waits_on is None else _WAITS[self.waits_on][1]

    @property
    def seconds(self) -> float:
        """Return for how long the culprit has stood still, or all the ranks if there is none."""
        return self.culprit.idle_seconds if self.culprit else min(state.idle_seconds for state in self.states)

    @property
    def summary(self) -> str:
        culprit = self.culprit
        # The record of a job that has ended may stop short of its end.
        how_long = f"over {int(round(self.seconds, 1))} s" if self.over else f"{self.seconds:.0f} s"
        lasted = f" That lasted for {how_long}." if self.over else ""
        if absent := never_appeared(self.states):
            who = ranks_in_words(state.rank for state in self.states).capitalize()
            waited = "waited" if self.over else "has waited" if len(self.states) == 1 else "have waited"
            return f"{who} {waited} for {how_long} in `{names.JOINING}`, before the first step, and {absent}."
        if culprit is None:
            first = min(self.states, key=lambda state: (state.ordinal, state.collectives))
            has, is_ = ("had", "was") if self.over else ("has", "is")
            return (
                f"No rank {has} moved for {how_long}, and none {is_} alone in being behind: rank {first.rank} {is_} "
                f"{whereabouts(first)}."
            )
        others = [state.rank for state in self.states if state is not culprit]
        if culprit.is_outside_steps:
            others = [state.rank for state in self.states if state is not culprit and is_waiting(state)]
        if self.out_of_step is not None:
            return f"{_out_of_step_in_words(self.out_of_step)}{lasted}"
        if self.is_lone_collective:
            return (
                f"Rank {culprit.rank} is in {collective_of(culprit)} at step {culprit.step}{at_line(culprit)}, a "
                f"collective that {ranks_in_words(others)} never {'calls' if len(others) == 1 else 'call'}.{lasted}"
            )
        where = place_of(culprit)
        verb = "waits" if len(others) == 1 else "wait"
        victims = f", and {ranks_in_words(others)} {verb} for it" if others else ""
        if culprit.alive is False:
            return f"Rank {culprit.rank} ended {where}{victims}."
        where += at_line(culprit)
        doing = f" Its thread {'was' if self.over else 'is'} {_WAITS[self.waits_on][0]}." if self.waits_on else ""
        if self.over:
            held = f", holding up {ranks_in_words(others)}" if others else ""
            return f"Rank {culprit.rank} was stuck for {how_long} {where}{held}.{doing}"
        return f"Rank {culprit.rank} has been stuck for {how_long} {where}{victims}.{doing}"


def _is_in_a_later_epoch(state: RankState, other: RankState) -> bool:
    return state.counts is not None and other.counts is not None and state.counts.epochs > other.counts.epochs


def _out_of_step_in_words(found: OutOfStep) -> str:
    who, rest = (ranks_in_words(state.rank for state in group) for group in (found.ranks, found.others))
    own, theirs = counts_in_words(found.counts, [found.field]), getattr(found.other_counts, found.field)
    first, against = found.ranks[0], f"{own} against {theirs:,}"
    if len(found.ranks) + len(found.others) > 2:
        against = f"rank {first.rank} has {own}, and rank {found.other.rank} has {theirs:,}"
    if found.reason is Reason.RAN_OUT:
        return f"{who.capitalize()} ran out of data first ({against}), and left {rest} waiting."
    what = "a backward pass" if found.field == "backward_passes" else "an optimizer step"
    if found.reason is Reason.SKIPPED:
        return f"{who.capitalize()} skipped {what} ({against}, with no fewer batches), and left {rest} waiting."
    return (
        f"{who.capitalize()} got to {collective_of(first)}{at_line(first)}, {what} short of {rest} ({against}, with "
        "no fewer batches)."
    )


def of_role(process: Process, states: Sequence[RankState]) -> str:
    """Return the words that go before a sentence about a rank, if the job has several roles."""
    has_several = len({state.process.role for state in states}) > 1
    return f"Role `{printable(process.role)}`: " if has_several and process.role else ""


def likeliest_stuck(states: Sequence[RankState]) -> list[RankState]:
    """Return the process group that the others wait for, or an empty list while the job moves.

    A remote call may rightly last for the whole run, as a server's does, so one alone that stands still is no hang.
    """
    if len({state.process.process_group for state in states}) == 1:
        return list(states)
    active = [state for state in states if state.exit == RUNNING and state.alive is not False and state.threshold]
    leading = [state for state in active if not state.is_serving]
    stuck = [state for state in leading if state.stalled]
    if leading:
        serving = [state for state in active if state.is_serving and state.step in {leader.step for leader in stuck}]
    else:
        has_moved = any(state.idle_seconds < other.threshold for state in states for other in active[:1])
        serving = [] if has_moved else active
    if not all(state.stalled for state in serving) or not (suspects := serving or stuck):
        return []

    def depth(state: RankState) -> tuple[bool, bool, float]:
        """Return a key that puts the innermost remote call first. One that waits for another began before it."""
        return is_waiting(state), names.SAMPLE in state.open, state.idle_seconds

    innermost = min(suspects, key=depth).process
    return [state for state in active if state.process.process_group == innermost.process_group]


def find_hang(states: Sequence[RankState]) -> Hang | None:
    """Return the hang, or None while the rank at fault still moves, since the others only wait out its work."""
    if not any(state.stalled for state in states):
        return None
    culprit = at_fault(states)
    suspects = [culprit] if culprit else states
    if any(s.alive is not False and s.idle_seconds < (s.threshold or s.hang_limit) for s in suspects):
        return None
    if culprit and is_waiting(culprit) and len(states) == 1:
        culprit = None  # It waits for a rank that we cannot see.
    return Hang(culprit, states)
