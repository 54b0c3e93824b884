"""One class of module takes far more of the time than its work explains."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from otel_train import names
from otel_train.analysis.diagnosis import price
from otel_train.analysis.diagnosis.books import Books
from otel_train.analysis.diagnosis.finding import Finding, cost, duration
from otel_train.analysis.diagnosis.price import Gain
from otel_train.analysis.model.causes import Cause, Seconds, leading_cause
from otel_train.analysis.model.ledger import Entry
from otel_train.phases import TRAINING, TRAINING_PASSES, phase_named
from otel_train.record import stacks
from otel_train.record.breakdown import UNEXPLAINED, Part
from otel_train.record.tables import ModuleRow

_SHARE = 0.25  # Of a step, beyond what the work explains.
_FAR_BEYOND = 3.5  # Times what the rest of the model takes for as much work.
_LARGER_SHARE = 1.5  # Times its share of the work. A class that does most of the work may take nearly all the time.
_MANY_TIMES = 6  # Its forward pass. A healthy backward pass takes two or three times that, and some layers' more.
_MOST_FLOPS = 0.4  # Of the model's.
_SLOW_PATH_TIMES = 2  # What the model's linear layers take for as many FLOPs.
_SCORES_SHARE = 0.4  # Of all the model's elements, from which attention is slow for its matrices of scores.
_SWITCHES = {
    names.EAGER_EXPERTS: (
        'It runs its experts one by one, since experts_implementation is "eager".',
        'Load the model with experts_implementation="grouped_mm".',
    ),
    names.EAGER_ATTENTION: (
        'It writes out each matrix of scores, since attn_implementation is "eager".',
        'Load the model with attn_implementation="sdpa", or with flash attention.',
    ),
}
_LOOK_INSIDE = "Look in it for a loop of small operations or a slow kernel. `otel-train profile` shows its operators."
_LOOK_AT_GRADIENTS = (
    "Look there for an operation whose gradient is far larger than its result, as with indexing or slicing a large "
    "tensor. A lookup can have a sparse gradient, and `otel-train profile` shows the operators."
)


class _Group(NamedTuple):
    """A class with the rows that count as part of it. Its own is the first."""

    rows: Sequence[ModuleRow]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def busy(self) -> float:
        """Return its seconds without those in which the device waited for the host, which are another finding's."""
        return sum(max(row.seconds - row.idle, 0.0) for row in self.rows)

    @property
    def forward(self) -> float:
        return sum(row.forward for row in self.rows)

    @property
    def backward(self) -> float:
        return sum(row.backward for row in self.rows)


class _Verdict(NamedTuple):
    group: _Group
    surplus: float  # Seconds a step.
    reason: str
    remedy: str


def on_slow_paths(books: Books) -> Iterator[Finding]:
    """Yield the slow classes for which there is a switch. They come before any finding that is less sure of a cure."""
    return _found_by(books, [_on_a_slow_path])


def find(books: Books) -> Iterator[Finding]:
    return _found_by(books, [_with_a_slow_backward, _beyond_its_work])


def _found_by(books: Books, judges: Sequence[Callable[[Sequence[ModuleRow]], Iterator[_Verdict]]]) -> Iterator[Finding]:
    rows, passes = books.run.modules, books.parts_of(*TRAINING_PASSES)
    if not rows or _is_simulated(books, passes):
        return
    for judge in judges:
        for verdict in sorted(judge(rows), key=lambda verdict: -verdict.surplus):
            classes = {(row.name, row.inside) for row in verdict.group.rows}
            if books.named_classes.isdisjoint(classes) and _is_large(books, passes, verdict):
                books.named_classes |= classes
                yield _finding(books, passes, verdict)


def _is_simulated(books: Books, passes: Sequence[Part]) -> bool:
    """Return whether the passes mostly sleep in place of a device's work, of which the graph then says nothing."""
    sampled = {stack: seconds for stack, seconds in books.run.stack_profile.sampled.items() if stack.part in passes}
    asleep = sum(seconds for stack, seconds in sampled.items() if stack.kind == stacks.MODEL and "sleep" in stack.call)
    return asleep > sum(sampled.values()) / 4


def _classes(rows: Sequence[ModuleRow], *kinds: str) -> list[_Group]:
    """Return a group for each class, wherever it occurs, with the rows of these kinds that are directly inside it."""
    groups: dict[str, list[ModuleRow]] = {}
    for row in rows:
        if row.kind not in kinds:
            groups.setdefault(row.name, []).append(row)
    for row in rows:
        if row.kind in kinds:
            groups.setdefault(row.inside or row.name, []).append(row)
    return [_Group(found) for found in groups.values()]


def _on_a_slow_path(rows: Sequence[ModuleRow]) -> Iterator[_Verdict]:
    linear = [row for row in rows if row.kind == "layer" and row.flops]
    pace = sum(row.seconds for row in linear) / (sum(row.flops or 0 for row in linear) or math.inf)
    for row in rows:
        if row.setting in _SWITCHES and row.flops is not None and row.seconds >= _SLOW_PATH_TIMES * pace * row.flops:
            has_large_scores = row.elements >= _SCORES_SHARE * sum(other.elements for other in rows)
            if row.setting != names.EAGER_ATTENTION or has_large_scores:
                yield _Verdict(_Group([row]), row.seconds - pace * row.flops, *_SWITCHES[row.setting])


def _with_a_slow_backward(rows: Sequence[ModuleRow]) -> Iterator[_Verdict]:
    functions = [_Group([row]) for row in rows if row.inside == names.OUTSIDE_MODULES and row.forward]
    for group in (*_classes(rows, "function"), *functions):
        # With a small batch, writing a weight's gradient rightly takes far longer than reading the weight.
        multiplies = _share_of(group.rows, rows, "flops") >= _MOST_FLOPS
        times = _MANY_TIMES * (2 if group.rows[0].kind == "layer" else 1)
        forward = group.forward * max(row.passes for row in group.rows)  # As if each backward pass had its own.
        if group.backward >= times * forward and not multiplies:
            reason = f"Its backward pass takes {duration(group.backward)}, and its forward {duration(group.forward)}."
            yield _Verdict(group, min(group.backward - 3 * forward, group.busy), reason, _LOOK_AT_GRADIENTS)


def _beyond_its_work(rows: Sequence[ModuleRow]) -> Iterator[_Verdict]:
    """Yield the groups that are slow for their share of the FLOPs, and for their share of the tensors' elements too.

    A class is judged with the plain layers in it, since its own code only puts those together.
    """
    known = [row for row in rows if row.flops is not None and names.OUTSIDE_MODULES not in (row.name, row.inside)]
    layers = [group for group in _classes(rows) if group.rows[0].kind == "layer"]
    for group in (*layers, *_classes(rows, "layer", "function")):
        if not all(any(row is other for other in known) for row in group.rows):
            continue
        work = max(_share_of(group.rows, known, "flops"), _share_of(group.rows, known, "elements"))
        others = _Group(known).busy - group.busy
        if others <= 0 or work >= 1 or group.busy < _LARGER_SHARE * work * (group.busy + others):
            continue
        if group.busy >= _FAR_BEYOND * (explained := others * work / (1 - work)):
            reason = f"That is far beyond its share of the model's work, which is {work:.0%}."
            yield _Verdict(group, group.busy - explained, reason, _LOOK_INSIDE)


def _share_of(some: Sequence[ModuleRow], rows: Sequence[ModuleRow], measure: str) -> float:
    part, whole = (sum(getattr(row, measure) or 0 for row in chosen) for chosen in (some, rows))
    return float(part / whole) if whole else 0.0


def _in_python(books: Books, passes: Sequence[Part]) -> Seconds:
    return {stack: seconds for stack, seconds in books.run.stack_profile.seconds().items() if stack.part in passes}


def _is_large(books: Books, passes: Sequence[Part], verdict: _Verdict) -> bool:
    """Return whether the surplus is worth a finding, without what other findings have claimed of the passes.

    Where much of it is the program's own Python, a `hotspot` says more, unless there is a switch.
    """
    has_switch = verdict.group.rows[0].setting in _SWITCHES
    named = _Group([row for row in books.run.modules if (row.name, row.inside) in books.named_classes])
    surplus = verdict.surplus - max(sum(map(books.claimed_in, passes)) - named.seconds, 0.0)
    is_python = not has_switch and sum(_in_python(books, passes).values()) >= surplus / 2
    return not is_python and books.admits(_entries(books, passes, verdict.group, surplus), _SHARE)


def _finding(books: Books, passes: Sequence[Part], verdict: _Verdict) -> Finding:
    group, own = verdict.group, verdict.group.rows[0]
    largest = max(group.rows, key=lambda row: row.seconds)
    named = largest if own.name == names.OUTSIDE_MODULES else own
    summary = f"{_in_words(named)} takes {cost(group.seconds, books.step_seconds)} a step"
    if largest.name != named.name and largest.seconds > group.seconds / 2:
        summary += f", mostly in its `{largest.name}`"
    summary += f". {verdict.reason}"
    if group.backward >= 3 * group.forward and verdict.remedy is not _LOOK_AT_GRADIENTS:
        summary += f" Backward has {group.backward / group.seconds:.0%} of that time."
    if (cause := _line_in(named, leading_cause(_in_python(books, passes)))) is not None:
        summary += f" Its forward pass is mostly in {cause}."
    # A cure may also save the freeing of the graph and part of the update. Only the other classes are sure to stay.
    others = _Group([row for row in books.run.modules if row.name != names.OUTSIDE_MODULES]).seconds - group.seconds
    touched = [part for part in books.judged_parts if phase_named(part.phase).stage == TRAINING]
    most = max(books.seconds(books.left(*touched, UNEXPLAINED)) - max(others, 0.0), group.seconds)
    ceiling = price.of_a_step(books.whole, most, books.step_seconds, Gain.CEILING)
    entries = _entries(books, passes, group, group.seconds)
    fields: dict[str, Any] = dict(ceiling, target=named.name, code=cause.code if cause else named.code)
    return books.finding("slow_module", entries, summary, verdict.remedy, cause, gain=Gain.NONE, **fields)


def _entries(books: Books, passes: Sequence[Part], group: _Group, seconds: float) -> list[Entry]:
    """Return entries for these seconds a step, which are shared between the passes as the group's time is."""
    forward, entries = group.forward / group.seconds if group.seconds else 0.0, []
    for part in passes:
        share = forward if part.phase == names.FORWARD else 1 - forward
        entries += books.share_of(max(share * seconds, 0.0) / max(books.seconds(books.left(part)), 1e-12), part)
    return entries


def _line_in(row: ModuleRow, cause: Cause | None) -> Cause | None:
    """Return the cause if it is a line of this class's own, and holds most of its forward pass."""
    is_own = cause is not None and row.code is not None and cause.key[:2] == (row.code.function, row.code.file)
    return cause if cause is not None and is_own and cause.seconds > row.forward / 2 else None


def _in_words(row: ModuleRow) -> str:
    if row.name == names.OUTSIDE_MODULES:
        return "The work between the model's call and backward"
    place = f" ({os.path.basename(row.code.file)}:{row.code.line})" if row.code else ""
    inside = f", inside `{row.inside}`," if row.inside not in (None, names.OUTSIDE_MODULES, "Sequential") else ""
    return f"`{row.name}`{place}{inside}"
