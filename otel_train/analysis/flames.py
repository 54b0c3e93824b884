"""Arranges sampled stacks as trees, for flame graphs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.stack_profile import StackProfile
from otel_train.analysis.model.step_table import peer_groups
from otel_train.analysis.model.trails import trails_of
from otel_train.analysis.report import step_order
from otel_train.record import stacks
from otel_train.record.judging import Trail
from otel_train.record.stacks import Stack

_MAX_PEERS = 16
Path = tuple[str, ...]


@dataclass
class Node:
    """A phase, a frame or a library call. Its seconds are a mean for one rank's step."""

    seconds: float = 0.0
    children: dict[str, "Node"] = field(default_factory=dict)

    def add(self, path: Path, seconds: float) -> None:
        """Add the seconds to this node, and to each node along the path under it."""
        self.seconds += seconds
        if path:
            self.children.setdefault(path[0], Node()).add(path[1:], seconds)


def paths(stack_profile: StackProfile) -> Iterator[tuple[Path, float]]:
    """Yield each stack with its seconds. A part keeps the time that no sample covers, so they add up to the step."""
    for part in sorted(stack_profile.spent, key=step_order):
        left = stack_profile.spent[part] / stack_profile.steps
        for stack, seconds in (stack_profile.shown(part) | stack_profile.seconds(part, (stacks.WAIT,))).items():
            for trail, share in trails_of(stack):
                yield _path(stack, trail), seconds * share
            left -= seconds
        yield (part.name,), max(left, 0.0)


def _path(stack: Stack, trail: Trail) -> Path:
    """Return the boxes of one stack, from its part down to the library's innermost frame."""
    frames = (*stack.frames, *trail) if stack.is_users else trail or stack.frames
    # The library's frames begin with the call, except in a wait, where they lead to it.
    is_call_last = stack.kind == stacks.WAIT or frames[-1] == stack.frames[-1]
    worker = "DataLoader worker" if stack.kind == stacks.WORKER else ""
    labels = [f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})" for frame in frames]
    return tuple(filter(None, (stack.part.name, worker, *labels, stack.call if is_call_last else "")))


def tree(stack_profile: StackProfile) -> Node:
    """Return the root of a tree of all the stacks, whose seconds are those of a mean step."""
    root = Node()
    for path, seconds in paths(stack_profile):
        root.add(path, seconds)
    return root


def against_peers(run: RecordedRun, straggler: Finding) -> tuple[Node, Node] | None:
    """Return a straggler's tree and its peers' in the steps that it held up, or None if it has no stacks there."""
    view = run.view_of(straggler.role)
    slow = next((process for process in view.processes if process.rank == straggler.rank), None)
    numbers = set(straggler.steps)
    steps = [step for step in view.steady if step.number in numbers and slow in step.ranks]
    if slow is None or not (own := view.stack_profile_of_ranks(step.ranks[slow] for step in steps)).sampled:
        return None
    peers = [peer for group in peer_groups(view) if slow in group for peer in group if peer != slow][:_MAX_PEERS]
    return tree(own), tree(
        view.stack_profile_of_ranks(s.ranks[peer] for s in steps for peer in peers if peer in s.ranks)
    )
