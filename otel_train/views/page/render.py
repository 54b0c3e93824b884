"""Fills the page in. Jinja escapes every name, and the page's script treats none as markup."""

import heapq
import math
import os
import re
from importlib import resources
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from otel_train import names
from otel_train.analysis import flames
from otel_train.analysis.diagnosis.finding import FAULTS, Finding, duration
from otel_train.analysis.model.ledger import typical_of
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.step_history import Array
from otel_train.analysis.model.step_table import peer_groups
from otel_train.analysis.profile import ProfileReport
from otel_train.analysis.report import Report, step_order
from otel_train.analysis.timeline import Timeline
from otel_train.record.breakdown import Part
from otel_train.record.process import Process
from otel_train.views import figures
from otel_train.views import profile as profile_words
from otel_train.views.page.flame import Box, boxes
from otel_train.views.page.plots import plots

_MAX_COLUMNS = 150
_MAX_HEAT_ROWS = 24
_MAX_HEAT_PARTS = 14
_MAX_DIFFERENCES = 4
_ACCOUNT_PHASES = {
    "useful": names.FORWARD,
    "startup": names.GENERATE,
    "compiling": names.COMPILE,
    "tracing": names.TRACING,
    "resuming": names.DATA,
    "evaluation": names.EVAL,
    "saving": names.CHECKPOINT,
    "redone": names.GC,
    "between_launches": names.REWARD,
    "other": names.WAIT,
}
_COLOURS = {
    names.DATA: "#8c6d31",
    names.GENERATE: "#3b76c4",
    names.WEIGHT_SYNC: "#7fa8dd",
    names.TOOL: "#c2588f",
    names.LOGPROBS: "#8a63bf",
    names.REWARD: "#e07b1a",
    names.ADVANTAGES: "#e8b27a",
    names.FORWARD: "#3c9d5b",
    names.BACKWARD: "#1f6f50",
    names.CLIP: "#9cb83c",
    names.OPTIMIZER: "#c9a400",
    names.LOG: "#6b7f99",
    names.EVAL: "#17a2b0",
    names.CHECKPOINT: "#a0522d",
    names.COMPILE: "#5b4b9a",
    names.TRACING: "#4d4d4d",
    names.GC: "#c23b3b",
    names.WAIT: "#aab0b8",
    names.UNEXPLAINED: "#d9dce1",
}


class Column(NamedTuple):
    """One bar of the chart: a step, or the mean of several."""

    label: str
    first: int
    seconds: float
    phases: list[tuple[str, float]]
    trace: str | None  # Of a step in it that has a timeline.
    set_apart: bool


class Cell(NamedTuple):
    """One rank's time in one part, and how far from 0 to 1 that stands out."""

    seconds: float
    heat: float


class Flame(NamedTuple):
    """One flame graph: a role's, or a straggler's against its peers."""

    id: str
    role: str | None
    straggler: Finding | None
    boxes: list[Box]
    steps: int  # That its seconds are a mean of, or 0 for a straggler's.


def _with_code(text: str) -> Markup:
    """Return the text as markup, with what is between backticks set as code."""
    pieces = re.split(r"`([^`\n]+)`", text)
    return Markup().join(Markup("<code>{}</code>").format(p) if index % 2 else p for index, p in enumerate(pieces))


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _flames(run: RecordedRun, report: Report) -> list[Flame]:
    sampled = [view for view in run.views if view.stack_profile.sampled]
    found = [(view.role, None, boxes(flames.tree(view.stack_profile)), len(view.steady)) for view in sampled]
    stragglers = [finding for finding in report.findings if finding.kind == "straggler"][:_MAX_DIFFERENCES]
    against = [(s.role, s, boxes(*trees), 0) for s in stragglers if (trees := flames.against_peers(run, s))]
    return [Flame(f"flame-{number}", *flame) for number, flame in enumerate([*found, *against]) if flame[2]]


def _evidence(finding: Finding, graphs: list[Flame], timelines: list[Timeline], run: RecordedRun) -> dict[str, str]:
    """Return the ids of the places on the page that show the finding, by their links' words."""
    links = {}
    for graph in graphs:
        if graph.straggler is finding:
            links["against its peers"] = graph.id
        elif graph.straggler is None and graph.role == finding.role and finding.phase is not None and finding.seconds:
            name = names.span_name(finding.phase, finding.target)
            if at := next((i for i, box in enumerate(graph.boxes) if (box.depth, box.name) == (1, name)), None):
                links["flame graph"] = f"{graph.id}-{at}"
    if run.steady and finding.kind in ("straggler", "serial", "imbalance", "stage_imbalance", "idle", "communication"):
        links["ranks"] = "heat"
    for timeline in timelines:
        is_same_launch = any(process.launch == (finding.launch or "") for process in timeline.step.ranks)
        if is_same_launch and timeline.step.number in ((finding.step,) if finding.step is not None else finding.steps):
            links.setdefault("timeline", f"{timeline.step.trace_id:032x}")
    if finding.kind in ("slow_module", "host_bound") and run.modules:
        links["modules"] = "modules"
    if finding.kind in ("startup", "lost_work", "housekeeping") and run.job.wall_seconds:
        links["wall clock"] = "clock"
    if run.steps and (
        not links or finding.kind in ("drift", "slowdown", "leak", "slow_step", "truncation", "no_signal", "nan")
    ):
        links["course of the job"] = "course"
    return links


def _colour(phase: str) -> str:
    return _COLOURS.get(phase, "#d1738f")


def _columns(run: RecordedRun, timelines: list[Timeline]) -> list[Column]:
    """Return the columns of the chart of steps. In a long run, each stands for several steps."""
    drawn = {timeline.step.trace_id for timeline in timelines}
    size = math.ceil(len(run.steps) / _MAX_COLUMNS) or 1
    columns = []
    for at in range(0, len(run.steps), size):
        steps = run.steps[at : at + size]
        phases: dict[str, float] = {}
        for step in steps:
            for part, seconds in step.parts.items():
                phases[part.phase] = phases.get(part.phase, 0.0) + seconds / len(steps)
        first, last = steps[0].number, steps[-1].number
        columns.append(
            Column(
                f"Step {first}" if len(steps) == 1 else f"Steps {first} to {last}",
                first,
                fmean(step.seconds for step in steps),
                sorted(phases.items(), key=lambda item: step_order(Part(item[0]))),
                next((f"{step.trace_id:032x}" for step in steps if step.trace_id in drawn), None),
                all(step.warm_up or step.profiled or step.failed for step in steps),
            )
        )
    return columns


def _heat_map(run: RecordedRun, report: Report) -> dict[str, Any]:
    """Return each rank's excess over its typical peer, as a share of the step. A large job shows its slowest."""
    phases = [phase for phase in report.phases if not phase.inside and phase.role == run.role]
    biggest = sorted(phases, key=lambda phase: -phase.share)[:_MAX_HEAT_PARTS]
    blamed = {
        Part(f.phase, f.target)
        for f in report.findings
        if f.phase and f.rank is not None and f.seconds and f.role == run.role
    }
    parts = sorted({Part(phase.phase, phase.target) for phase in biggest} | blamed, key=step_order)
    seen = {rank: [step.ranks[rank] for step in run.steady if rank in step.ranks] for rank in run.processes}
    means = {
        rank: np.array([fmean(step.parts.get(part, 0.0) for step in steps) for part in parts])
        for rank, steps in seen.items()
        if steps
    }
    if not means:
        return {}
    typical: dict[Process, Array] = {}
    for peers in peer_groups(run):
        typical |= dict.fromkeys(peers, typical_of(np.array([[means[peer] for peer in peers]]))[0])
    own = np.array([part.phase != names.WAIT for part in parts])
    worst_excess = {rank: ((seconds - typical[rank]) * own).max() for rank, seconds in means.items()}
    is_large = len(means) > _MAX_HEAT_ROWS
    ranks = heapq.nlargest(_MAX_HEAT_ROWS, means, key=worst_excess.__getitem__) if is_large else sorted(means)
    scale = 0.3 * run.step_seconds or 1
    rows = {
        rank: [Cell(s, min(max(s - u, 0) / scale, 1)) for s, u in zip(means[rank], typical[rank], strict=True)]
        for rank in ranks
    }
    return {
        "role": run.role,
        "has_stages": len({process.stage for process in means}) > 1,
        "parts": parts,
        "rows": rows,
        "hidden": len(means) - len(ranks),
    }


def _template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters.update(duration=duration, colour=_colour, with_code=_with_code)
    pages.globals.update(faults=FAULTS, price=figures.price, words=profile_words, asset=_asset)
    return pages.get_template(name)


def render_profile(profile: ProfileReport) -> str:
    return _template("profile.html").render(profile=profile, name=os.path.basename(profile.path))


def render(run: RecordedRun, report: Report, timelines: list[Timeline]) -> str:
    graphs = _flames(run, report)
    columns = _columns(run, timelines)
    # One slow warm-up step must not flatten all the others.
    ordinary = [column.seconds for column in columns if not column.set_apart] or [c.seconds for c in columns]
    return _template("report.html").render(
        report=report,
        headline=figures.headline(report),
        job_lines=list(figures.job_lines(report)),
        all_clear=figures.all_clear(report),
        tables=[
            *([figures.training_table(report)] if len(report.trainings) > 1 else []),
            *figures.phase_tables(report),
            *figures.other_tables(report),
        ],
        facts=list(figures.facts(report)),
        columns=columns,
        top=max(ordinary, default=0) * 1.1 or 1,
        legend=sorted({phase for column in columns for phase, _ in column.phases}, key=lambda p: step_order(Part(p))),
        heat_maps=[heat for view in run.views if (heat := _heat_map(view, report))],
        timelines=timelines,
        flames=graphs,
        evidence=lambda finding: _evidence(finding, graphs, timelines, run),
        accounts=[
            (figures.ACCOUNTS.get(key, key), seconds, _colour(_ACCOUNT_PHASES[key]))
            for key, seconds in report.job.seconds.items()
            if seconds > 0.002 * report.job.wall_seconds
        ],
        course=plots(run, report.findings),
    )
