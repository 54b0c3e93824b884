"""Chooses the steps that show a finding, and the places on the page that it links to."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from otel_train import names
from otel_train.analysis.diagnosis.finding import STOPS, Finding
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.model.stack_profile import judged
from otel_train.analysis.report import Report
from otel_train.record.breakdown import Part
from otel_train.views.page.flame import Flame
from otel_train.views.page.steps import Steps

_IN_A_FEW_STEPS = ("slow_step", "slowdown", "housekeeping", "recompile")  # A mean step does not show these.
_AT_ONE_STEP = (*STOPS, "slow_step", "nan")
_OF_RANKS = ("straggler", "serial", "imbalance", "stage_imbalance", "idle", "communication")

# The tables and plots that show each kind, by their ids and their links' words.
_PLACES = {
    "startup": {"startup": "start-up"},
    "lost_work": {"ledger": "ledger", "plot-pace": "step times"},
    "housekeeping": {"ledger": "ledger"},
    "slow_module": {"modules": "modules"},
    "communication": {"collectives": "collectives"},
    "stage_imbalance": {"stages": "pipeline stages"},
    "memory": {"memory": "memory", "plot-memory": "memory over time"},
    "leak": {"plot-memory": "memory over time"},
    "truncation": {"rewards": "rewards", "plot-length": "completion lengths"},
    "no_signal": {"rewards": "rewards", "plot-reward": "reward over time"},
    "dead_reward": {"rewards": "rewards"},
} | {kind: {"plot-pace": "step times"} for kind in ("drift", "slowdown", "slow_step", "recompile")}


def _steps_of(run: RecordedRun, finding: Finding) -> list[JobStep]:
    """Return the steps in which the finding occurred and that have spans, as its role spent them."""
    if finding.kind in STOPS:
        steps = [step for launch in run.launches if launch.id == (finding.launch or "") for step in launch.steps]
        return [step for step in steps if step.number == finding.step and step.failed][-1:]
    view = run.view_of(finding.role)
    if (finding.launch or "") != view.launch.id:
        return []
    if finding.kind in _AT_ONE_STEP:
        return [step for step in view.measured.steps if step.number == finding.step][-1:]
    if finding.kind == "drift":
        return view.steady[-max(len(view.steady) // 10, 1) :]  # It is largest there.
    numbers = set(finding.steps)
    return [step for step in view.measured.steps if step.number in numbers] if numbers else view.steady


def with_own_stacks(run: RecordedRun, findings: list[Finding]) -> list[tuple[Finding, list[JobStep]]]:
    """Return the findings that need a flame graph of their own, each with its steps."""
    pairs = ((f, _steps_of(run, f)) for f in findings if f.kind in (*_IN_A_FEW_STEPS, "straggler"))
    return [(finding, steps) for finding, steps in pairs if steps]


def step_that_shows(run: RecordedRun, finding: Finding) -> JobStep | None:
    """Return the step that the finding names, or else a typical one of those in which it cost time."""
    steps = _steps_of(run, finding)
    if finding.kind == "startup":  # A step has part in that only by skipping batches.
        steps = [step for step in run.steps if finding.phase == names.RESUME and _seconds_of(finding, step)][-1:]
    elif finding.kind not in _AT_ONE_STEP:
        if not finding.seconds or finding.phase is None:
            return None
        steps = [step for step in steps if _seconds_of(finding, step) and not step.lacks_detail]
        steps = [step for step in steps if _has_samples_of(finding, step)] or steps
        steps.sort(key=lambda step: _seconds_of(finding, step))
    typical = steps[(len(steps) - 1) // 2].trace_id if steps else None
    return next((step for step in run.steps if step.trace_id == typical), None)  # With all its roles.


def _seconds_of(finding: Finding, step: JobStep) -> float:
    """Return a step's time in the finding's part. A target may be a class or a setting, and then its phase counts."""
    phase = finding.phase or ""
    return step.parts.get(Part(phase, finding.target), 0.0) or step.seconds_in(phase)


def _has_samples_of(finding: Finding, step: JobStep) -> bool:
    if (code := finding.code) is None:
        return False
    frames = (frame for rank in step.ranks.values() for stack, _ in judged(rank) for frame in stack.frames)
    return any((frame.function, frame.file) == (code.function, code.file) for frame in frames)


@dataclass
class Evidence:
    """What the page has that a finding may link to."""

    run: RecordedRun
    report: Report
    showing: list[JobStep | None]  # The step that shows each of the findings.
    steps: Steps
    flames: list[Flame]
    places: Collection[str]  # The ids of its tables and plots.

    def links(self, finding: Finding) -> dict[str, str]:
        """Return the words of the finding's links, by the ids that they lead to."""
        links = {place: words for place, words in self._tables_and_plots(finding).items() if place in self.places}
        step = self.showing[self.report.findings.index(finding)]
        if step is not None and self.steps.has_timeline(step):
            links[self.steps.id_of(step)] = f"timeline of step {step.number}"
        return dict(self._flames(finding)) | links

    def _tables_and_plots(self, finding: Finding) -> dict[str, str]:
        memory = self.report.memory
        if finding.kind in _OF_RANKS:
            return {ranks_id(self.run, finding.role): "ranks"} | _PLACES.get(finding.kind, {})
        if finding.kind == "crash" and memory and memory.at == "error":
            is_that_error = memory.rank == finding.rank and memory.step == finding.step
            return {"memory": "memory", "plot-memory": "memory over time"} if is_that_error else {}
        if finding.kind == "startup" and finding.phase == names.RESUME:
            return _PLACES["housekeeping"]
        if finding.kind in STOPS and finding.phase == names.STARTUP and len(self.report.job.endings) == 1:
            return _PLACES["startup"]
        return _PLACES.get(finding.kind, {})

    def _flames(self, finding: Finding) -> Iterator[tuple[str, str]]:
        if finding.phase is None or not finding.seconds:
            return
        for flame in self.flames:
            if flame.finding is finding and flame.is_difference:
                yield flame.id, "against its peers"
            elif flame.finding is finding or (
                flame.finding is None and flame.role == finding.role and finding.kind not in _IN_A_FEW_STEPS
            ):
                wanted = (1, names.span_name(finding.phase, finding.target))
                at = next((at for at, box in enumerate(flame.boxes) if (box.depth, box.name) == wanted), None)
                if at is not None and any(box.depth == 2 for box in flame.boxes[at + 1 : at + 2]):
                    yield f"{flame.id}-{at}", "flame graph"


def ranks_id(run: RecordedRun, role: str | None) -> str:
    """Return the id of the table of a role's ranks."""
    return f"ranks-{next((at for at, view in enumerate(run.views) if view.role == role), 0)}"
