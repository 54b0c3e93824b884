"""Sums up the time of each class of module, from the switches of a step in which they were timed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from otel_train import names
from otel_train.assembly.device_queue import DeviceQueue, Stretch, host_times, reached_at
from otel_train.assembly.open_spans import OpenSpans
from otel_train.phases import phase_named
from otel_train.record.tables import Closer, ModuleRow, ModuleTable, rounded
from otel_train.tape.modules import Owner, StampedModules, Switch
from otel_train.tape.span import StampedSpan

_MAX_ROWS = 40
_SUMMED = ("calls", "forward", "backward", "recompute", "idle", "elements")
_OTHERS = "(other classes)"


class ModuleTimes:
    """Books each stretch between two switches to its owner, less what noting them cost and what interrupted them."""

    def __init__(
        self,
        stamped: StampedModules,
        spans: Sequence[StampedSpan],
        pauses: Sequence[StampedSpan],
        queue: DeviceQueue | None,
        offset: int,
    ) -> None:
        """`queue` has the marks of the spans alone. With none, the host's clock is the device's."""
        self.stalls: defaultdict[int, float] = defaultdict(float)  # What timing added to each span, by its id.
        self.closer: defaultdict[int, Closer] = defaultdict(Closer)
        self._stamped, self._open, self._queue, self._offset = stamped, OpenSpans(spans), queue, offset
        self._seconds: defaultdict[Owner, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._switches = [one for one in stamped.switches if queue is None or (one.mark and one.mark.time is not None)]
        self._times = [one.mark.recorded if one.mark else one.began for one in self._switches]
        if queue is None:
            times = sorted({*self._times, *(time for span in self._open.spans for time in host_times(span))})
            stretches = [Stretch(start, end, start, end) for start, end in pairwise(times)]
        else:
            marks = [mark for span in spans for mark in (span.start_mark, span.end_mark)]
            stretches = DeviceQueue([*marks, *(switch.mark for switch in self._switches)], offset).stretches
        stops = [(pause.started, pause.ended) for pause in pauses]
        stops = stops if queue is None else [queue.idle_in(*stop) for stop in stops]
        for stretch in stretches:
            self._book(stretch, stops)
        if queue is not None:
            for stretch in filter(self._has_switches, queue.stretches):
                closer = self.closer[self._span_of(stretch).span_id]
                closer.coarse += stretch.caught_up / 1e9

    def _span_of(self, stretch: Stretch) -> StampedSpan:
        return self._open.at((stretch.start + stretch.end) // 2)

    def _book(self, stretch: Stretch, pauses: Sequence[tuple[int, int]]) -> None:
        """Book one stretch. The `pauses` are the garbage collector's, as the device has seen them."""
        span, index = self._span_of(stretch), bisect_right(self._times, stretch.start) - 1
        switch = self._switches[index] if index >= 0 else None
        ours = self._added_by(switch) if switch and self._times[index] == stretch.start else 0
        paused = sum(max(min(end, stretch.done) - max(start, stretch.reached), 0) for start, end in pauses)
        self.stalls[span.span_id] += ours / 1e9
        caught_up = 0 if self._queue is None else max(stretch.caught_up - ours, 0)
        if self._queue is not None and self._has_switches(self._queue.stretch_at(stretch.start)):
            closer = self.closer[span.span_id]
            closer.marks += 1
            closer.ours += ours / 1e9
            closer.coarse -= min(ours, stretch.caught_up) / 1e9
            closer.seconds += caught_up / 1e9
            closer.backlog += min(stretch.backlog, caught_up) / 1e9
            closer.maybe_full += min(stretch.maybe_full, caught_up) / 1e9
        if switch is not None and switch.owner is not None and _is_part_of_a_pass(span):
            seconds = self._seconds[switch.owner]
            seconds[switch.during] += max(stretch.done - stretch.reached - ours - paused, 0) / 1e9
            seconds["idle"] += max(caught_up - stretch.backlog - paused, 0) / 1e9

    def _has_switches(self, stretch: Stretch) -> bool:
        return bisect_right(self._times, stretch.end) > bisect_right(self._times, stretch.start)

    def _added_by(self, switch: Switch) -> int:
        """Return the nanoseconds that noting the switch added to the step. Queued work hides as many as it lasts."""
        lag = reached_at(switch.mark, self._offset) - switch.mark.recorded if switch.mark else 0
        return max(switch.ended - switch.began - lag, 0)

    def table(self, step_seconds: float) -> ModuleTable:
        """Return the rows, scaled from the calls that were timed to all of the step's."""
        stamped, rows = self._stamped, dict[tuple[str, str | None], ModuleRow]()
        if stamped.why_not is not None:
            return ModuleTable(why_not=stamped.why_not)
        timed = (owner for owner in self._seconds if owner.model.timed)
        found = sorted(map(self._row_of, timed), key=lambda row: -row.seconds)
        for row in found:
            if (row.name, row.inside) not in rows and len(rows) >= _MAX_ROWS:
                row = replace(row, name=_OTHERS, inside=None, kind="module", flops=None, setting=None, code=None)
            earlier = rows.get((row.name, row.inside))
            rows[row.name, row.inside] = row if earlier is None else _sum_of(earlier, row)
        outside = (row for row in found if names.OUTSIDE_MODULES in (row.name, row.inside))
        stamped.outside.share = sum(row.backward for row in outside) / step_seconds if step_seconds else 0.0
        return ModuleTable(tuple(map(_as_written, rows.values())), has_functions=stamped.has_functions)

    def _row_of(self, owner: Owner) -> ModuleRow:
        row = replace(owner.row, **self._seconds[owner])
        row.elements = max(row.elements, owner.input_elements)
        row.flops = row.flops if owner.nodes else owner.frozen_flops
        row.passes = max(owner.nodes.values(), default=1)
        scale = owner.model.made / owner.model.timed
        flops = None if row.flops is None else scale * row.flops
        return replace(row, flops=flops, **{name: scale * getattr(row, name) for name in _SUMMED})


def _is_part_of_a_pass(span: StampedSpan) -> bool:
    """Return False for a wait or a compilation, and for any other work that has come between the passes."""
    phase = phase_named(span.phase)
    return phase.is_training_pass or not phase.name or phase.spans_process or phase.serves_caller


def _as_written(row: ModuleRow) -> ModuleRow:
    flops = None if row.flops is None else rounded(row.flops)
    return replace(row, flops=flops, **{name: rounded(getattr(row, name)) for name in _SUMMED})


def _sum_of(first: ModuleRow, second: ModuleRow) -> ModuleRow:
    flops = None if first.flops is None or second.flops is None else first.flops + second.flops
    sums = {name: getattr(first, name) + getattr(second, name) for name in _SUMMED}
    return replace(first, flops=flops, passes=max(first.passes, second.passes), **sums)
