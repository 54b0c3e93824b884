"""A running job on one screen, in 80 columns."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from otel_train import names
from otel_train.analysis.diagnosis.catalogue import findings
from otel_train.analysis.diagnosis.finding import FAULTS, Finding, duration
from otel_train.analysis.model.run import RecordedRun
from otel_train.record.blame import is_waiting, open_part, place_of, ranks_in_words
from otel_train.record.history import SECONDS
from otel_train.record.state import FAILED, RUNNING, RankState
from otel_train.views.text import plain, summary_lines

WIDTH = 80
_SPARKS = 50
_BAR = 24
_LEAST_STEPS = 2  # From which the time left is estimated.
_MAX_PHASES, _MAX_PLACES, _MAX_FINDINGS = 7, 5, 3


@dataclass
class Recent:
    """What the latest steps show."""

    seconds: list[float] = field(default_factory=list)
    shares: list[tuple[str, float]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    mean_seconds: float | None = None  # Of all the latest steps after warm-up, with their evaluations and saves.

    @classmethod
    def of(cls, run: RecordedRun) -> "Recent":
        spent = Counter({part.name: seconds for part, seconds in run.stack_profile.spent.items()})
        shares = [(name, seconds / (spent.total() or 1)) for name, seconds in spent.most_common(_MAX_PHASES)]
        # Start-up's share of a job that has only begun says nothing.
        is_starting = any(state.is_starting for state in run.states)
        found = [one for one in findings(run) if one.kind != "startup" or one.phase == names.RESUME or is_starting]
        times = [seconds for attempt in run.measured.attempts[-1:] for seconds in attempt[SECONDS][1:].tolist()]
        times = times[sum(step.warm_up for step in run.measured.steps[1:]) :]
        mean = fmean(times) if len(times) >= _LEAST_STEPS else None
        return cls([step.seconds for step in run.steady[-_SPARKS:]], shares, found, mean)


class Moment(NamedTuple):
    """A running job, as it is now."""

    run_id: str
    states: list[RankState]
    recent: Recent


def _doing(state: RankState) -> str:
    if state.was_killed or state.exit != RUNNING:
        return (
            "killed" if state.was_killed else "failed" if state.exit == FAILED else "idle" if state.alive else "ended"
        )
    if not state.ordinal and not state.open:
        return "starting"
    if state.is_outside_steps:
        return place_of(state).removeprefix("before the first step").lstrip(", ").removeprefix("while ") or "starting"
    part = open_part(state.open)
    words = "between spans" if part is None else part.name
    if part is not None and part.phase != names.WAIT and is_waiting(state):
        words += ", waiting"
    return words if state.step is None else f"step {state.step}: {words}"


def _places(states: list[RankState]) -> list[tuple[str, str]]:
    """Return (who, what they are doing) for each set of ranks that are at one place, the smallest sets first."""
    groups = defaultdict(list)
    for state in sorted(states, key=lambda state: state.rank):
        groups[state.process.role, _doing(state)].append(state)
    places = []
    for (role, doing), found in sorted(groups.items(), key=lambda item: len(item[1])):
        still = min(state.idle_seconds for state in found)
        if still >= 2 and found[0].exit == RUNNING and not found[0].was_killed:
            code = found[0].code if len(found) == 1 and found[0].is_code_current else None
            doing += f", for {duration(still)}{f', in {code}' if code else ''}"
        places.append((f"{role} {ranks_in_words(state.rank for state in found)}".strip(), doing))
    if len(places) > _MAX_PLACES:
        places[_MAX_PLACES - 2 : -1] = [("others", f"in {len(places) - _MAX_PLACES + 1} more places")]
    return places


def _progress(moment: Moment) -> str:
    states, recent = moment.states, moment.recent
    step = max((state.step for state in states if state.step is not None), default=None)
    if step is None:
        return "before its first step"
    words = [f"step {step:,}"]
    total = max((state.label.total_steps or 0 for state in states), default=0)
    if step <= total:
        words = [f"{step - 1:,} of {total:,} steps done"]
    if recent.seconds:
        words.append(f"{duration(median(recent.seconds))} a step")
    if step <= total and recent.mean_seconds and not any(state.stalled or state.exit != RUNNING for state in states):
        words.append(f"about {_roughly((total - step + 1) * recent.mean_seconds)} left")
    return ", ".join(words)


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def line(moment: Moment) -> str:
    """Return the job's progress as one line, for a log where there is no terminal."""
    words = _progress(moment)
    for number, (name, share) in enumerate(moment.recent.shares[:3]):
        longer = f"{words}{',' if number else ':'} {name[:20]} {share:.0%}"
        if len(longer) > WIDTH:
            break
        words = longer
    return words


def screen(moment: Moment, *, is_unicode: bool) -> RenderableType:
    _, states, recent = moment
    levels, block = ("▁▂▃▄▅▆▇█", "█") if is_unicode else ("_.-~=+*#", "#")
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, width=21)
    grid.add_column(no_wrap=True, max_width=WIDTH - 23)
    if recent.seconds and (top := max(recent.seconds)):
        sparks = "".join(levels[min(int(seconds / top * len(levels)), len(levels) - 1)] for seconds in recent.seconds)
        grid.add_row(f"steps, up to {duration(top)}", Text(sparks, "cyan"))
        grid.add_row()
    for name, share in recent.shares:
        grid.add_row(plain(name), Text.assemble(f"{share:4.0%} ", (block * round(share * _BAR), "cyan")))
    grid.add_row()
    for who, doing in _places(states):
        grid.add_row(plain(who), plain(doing))
    named = next((f": {state.label.name}" for state in states if state.label.name), "")
    shown: list[RenderableType] = [plain(f"Run {moment.run_id}{named}", "bold"), plain(_progress(moment)), "", grid]
    for finding in recent.findings[:_MAX_FINDINGS]:
        style = "bold red" if finding.kind in FAULTS else "bold yellow"
        shown.append(Text.assemble("\n", (finding.kind, style), " ", plain(summary_lines(finding)[0])))
    return Group(*shown)
