"""The page's flame graphs, each a tree of stacks that is laid out as boxes."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_train.analysis import flames
from otel_train.analysis.diagnosis.finding import Finding, count, duration
from otel_train.analysis.flames import Node
from otel_train.analysis.model.run import JobStep, RecordedRun

_SMALLEST = 0.003  # Of its phase, or for a phase, of the step.
_MAX_OF_FINDINGS = 8


class Box(NamedTuple):
    """One box of a flame graph, placed in shares of the step. `excess` is its seconds beyond the peers', if any."""

    name: str
    phase: str
    depth: int
    left: float
    width: float
    seconds: float
    excess: float | None


class Flame(NamedTuple):
    """One flame graph. It is of a role's mean step, or else the evidence for one finding."""

    id: str
    title: str
    role: str | None
    finding: Finding | None
    boxes: list[Box]
    steps: int  # That its seconds are a mean of, where they are all of the run's. Otherwise it is 0.

    @property
    def is_difference(self) -> bool:
        return self.boxes[0].excess is not None

    def words(self, box: Box) -> str:
        """Return all the box's figures in words."""
        words = f"{box.name}: {duration(box.seconds)} ({box.width:.1%})"
        words += f", {duration(box.seconds * self.steps)} in all" if self.steps else ""
        if box.excess:
            words += f", {duration(abs(box.excess))} {'more' if box.excess > 0 else 'less'} than its peers"
        return words

    def tint(self, box: Box) -> float:
        """Return how strongly a box of a difference is coloured, in percent."""
        excess = abs(box.excess or 0.0)
        return min(400 * excess / self.boxes[0].seconds, 45 * excess / box.seconds, 45)


def of_roles(run: RecordedRun) -> Iterator[Flame]:
    for number, view in enumerate(run.views):
        if view.stack_profile.sampled and (found := boxes(flames.tree(view.stack_profile))):
            title = f"Flame graph of a mean step{_in_role(view.role)}"
            yield Flame(f"flame-{number}", title, view.role, None, found, len(view.steady))


def of_findings(run: RecordedRun, shown: list[tuple[Finding, list[JobStep]]]) -> Iterator[Flame]:
    """Yield a graph for each straggler, and for each finding that is given with the steps which show it."""
    for number, (finding, steps) in enumerate(shown[:_MAX_OF_FINDINGS]):
        if finding.kind == "straggler":
            trees = flames.against_peers(run, finding)
            title, found = f"Rank {finding.rank} against its peers", boxes(*trees) if trees else []
        else:
            profile = run.stack_profile_of_ranks(
                rank for step in steps for rank in step.ranks.values() if finding.rank in (None, rank.rank)
            )
            which = f"step {steps[0].number}" if len(steps) == 1 else f"the mean of {count(len(steps), 'slow step')}"
            title = f"Flame graph of {which}{'' if finding.rank is None else f' on rank {finding.rank}'}"
            found = boxes(flames.tree(profile)) if profile.sampled else []
        if found:
            yield Flame(f"stacks-{number}", title + _in_role(finding.role), finding.role, finding, found, 0)


def _in_role(role: str | None) -> str:
    return f", in role {role}" if role else ""


def boxes(root: Node, peers: Node | None = None) -> list[Box]:
    """Return a box for each node that is wide enough to see, each before its children."""

    def below(node: Node, other: Node | None, outer: Box, least: float) -> Iterator[Box]:
        left = outer.left
        for name, child in node.children.items():
            if child.seconds > least:
                theirs = other and other.children.get(name, Node())
                phase = outer.phase or name.partition(" ")[0]
                excess = None if theirs is None else child.seconds - theirs.seconds
                box = Box(name, phase, outer.depth + 1, left, child.seconds / root.seconds, child.seconds, excess)
                yield box
                yield from below(child, theirs, box, least if outer.depth else _SMALLEST * child.seconds)
            left += child.seconds / root.seconds

    step = Box("step", "", 0, 0.0, 1.0, root.seconds, None if peers is None else 0.0)
    return [step, *below(root, peers, step, _SMALLEST * root.seconds)] if root.seconds else []
