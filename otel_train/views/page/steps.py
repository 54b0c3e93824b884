"""The steps that the page can open, as data for its script. Each has a timeline, or a sentence on why it has none."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from otel_train import names
from otel_train.analysis.gaps import Gap
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.timeline import Lane, Timeline
from otel_train.views.page.colours import colour_of

_SLOWEST = 20


class _Style(NamedTuple):
    """All that is drawn and said of a bar, apart from its place. Many bars share one."""

    label: str
    words: str
    phase: str
    kind: str  # `span`, `failed` or `gap`.


class Steps:
    """Gives each step that something links to an id, and holds what is shown when that is opened."""

    def __init__(self, run: RecordedRun, timelines: Iterable[Timeline]) -> None:
        self._run = run
        self._entries: dict[Hashable, dict[str, Any]] = {}
        self._seen: Counter[int] = Counter()
        self._styles: dict[_Style, int] = {}
        self._reasons: dict[str, int] = {}
        several = run.trainings if len(run.trainings) > 1 else []  # A lone training goes without its number.
        self._trainings = {step.trace_id: number for number, one in enumerate(several, 1) for step in one.steps}
        for timeline in sorted(timelines, key=lambda timeline: _start_of(timeline.step)):
            step = timeline.step
            self._entry(step.trace_id, step.number, _start_of(step), step.seconds).update(
                remark=self._remark(step),
                trace=f"{step.trace_id:032x}",
                width=_rounded(timeline.seconds),
                lanes=[self._lane(lane) for lane in timeline.lanes],
                more_ranks=len(step.everyone) - len(timeline.lanes),
            )

    def has_timeline(self, step: JobStep) -> bool:
        return "lanes" in self._entries.get(step.trace_id, {})

    def id_of(self, step: JobStep) -> str:
        """Return the id of a step that has spans."""
        if self.has_timeline(step):
            return str(self._entries[step.trace_id]["id"])
        training = f" --training {self._trainings[step.trace_id]}" if step.trace_id in self._trainings else ""
        reason = f"This page had no room for its spans. Add{training} --step {{step}} to the command that wrote it."
        return self.id_without_spans(step.trace_id, step.number, _start_of(step), step.seconds, reason)

    def id_without_spans(self, key: Hashable, number: int, start: float, seconds: float, reason: str) -> str:
        """Return the id of a step that has no timeline. In the reason, `{step}` stands for its number."""
        entry = self._entry(key, number, start, seconds)
        entry["reason"] = self._reasons.setdefault(reason, len(self._reasons))
        return str(entry["id"])

    def data(self) -> dict[str, Any]:
        """Return all the steps that have been given an id, oldest first."""
        steps = sorted(self._entries.values(), key=lambda entry: entry["start"])
        return {
            "steps": [{key: value for key, value in entry.items() if key != "start"} for entry in steps],
            "styles": [style._asdict() | {"colour": colour_of(style.phase)} for style in self._styles],
            "reasons": list(self._reasons),
        }

    def _entry(self, key: Hashable, number: int, start: float, seconds: float) -> dict[str, Any]:
        if key not in self._entries:
            self._seen[number] += 1
            again = f"-{self._seen[number]}" if self._seen[number] > 1 else ""
            self._entries[key] = {
                "id": f"step-{number}{again}",
                "number": number,
                "start": start,
                "seconds": _rounded(seconds),
            }
        return self._entries[key]

    def _remark(self, step: JobStep) -> str:
        """Return what sets the step apart, and tells it from another with its number."""
        facts = {"warm-up": step.warm_up, "failed": step.failed, "profiled": step.profiled}
        remarks = [remark for remark, holds in facts.items() if holds]
        if step.trace_id in self._trainings:
            remarks.append(f"training {self._trainings[step.trace_id]}")
        return ", ".join(remarks)

    def _lane(self, lane: Lane) -> dict[str, Any]:
        """Return a lane, whose bars are each a style's index, a start, a length and a row."""
        process = lane.rank.process
        bars = [
            (self._styles.setdefault(style, len(self._styles)), _rounded(lane.start + start), _rounded(seconds), row)
            for style, start, seconds, row in sorted(_bars_of(lane), key=lambda bar: (bar[1], bar[3]))
        ]
        name = f"{process.role if len(self._run.views) > 1 else 'rank'} {process.rank}"
        return {"name": name, "rank": process.rank, "bars": bars, "more_spans": lane.left_out}


def in_order_of_interest(run: RecordedRun, linked: list[JobStep]) -> Iterator[JobStep]:
    """Yield the steps in the order in which they get a timeline: the slowest, those linked to, and then any.

    Trace ids are as good as random, so steps in their order are spread over the whole job.
    """
    slowest = sorted(run.steady, key=lambda step: -step.seconds)[:_SLOWEST]
    return itertools.chain(slowest, *(sorted(steps, key=lambda step: step.trace_id) for steps in (linked, run.steps)))


def typical(run: RecordedRun) -> list[JobStep]:
    """Return a list of the median step, which is empty if the run has no step."""
    steps = sorted(run.steady or run.measured.steps, key=lambda step: step.seconds)
    return steps[(len(steps) - 1) // 2 :][:1]


def _bars_of(lane: Lane) -> Iterator[tuple[_Style, float, float, int]]:
    for span, start, row in lane.bars:
        # A plain loop's evaluation has no span around it.
        phase = names.EVAL if names.EVALUATION in span.attributes else span.phase
        label = span.name if phase == span.phase else f"{phase}: {span.name}"
        words, kind = (label, "span") if span.error is None else (f"{label}, which failed", "failed")
        yield _Style(label, words, phase, kind), start, span.seconds, row
    for gap in lane.gaps:
        yield _style_of(gap, lacks_detail=lane.rank.lacks_detail), gap.start, gap.seconds, 0
    if not lane.bars and not lane.gaps:
        summary = _Style("no spans", "This rank kept only its totals", names.UNEXPLAINED, "gap")
        yield summary, 0.0, lane.rank.seconds, 0


def _style_of(gap: Gap, *, lacks_detail: bool) -> _Style:
    if gap.is_ours:
        return _Style("tracing", "Mostly held up by tracing itself", names.TRACING, "span")
    label, words = names.UNEXPLAINED, "Outside any span"
    if lacks_detail:
        label, words = "no detail", "No detail was kept"
    if gap.cause is not None:
        label = gap.cause.code.function
        how = ", where steps like this have most samples in" if gap.is_usual else ", mostly in"
        words += f"{how} {gap.cause}".replace("`", "")
    return _Style(label, words, names.UNEXPLAINED, "gap")


def _start_of(step: JobStep) -> float:
    return min(rank.start for rank in step.everyone) / 1e9


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.5g}")
