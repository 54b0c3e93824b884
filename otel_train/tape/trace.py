"""What the training thread records of one step on one rank, or of one piece of work outside any step."""

from collections.abc import Callable, Sequence

from otel_train.devices.device import Device
from otel_train.devices.readback import Late
from otel_train.record.process import Process
from otel_train.tape.collectives import CollectiveCall
from otel_train.tape.modules import StampedModules
from otel_train.tape.span import StampedSpan

MAX_SPANS = 4000  # In one trace, not counting waits.


class StampedTrace:
    """Holds a trace's spans from the first one's start until assembly has built them."""

    root: StampedSpan
    device: Device
    spans: Sequence[StampedSpan]  # In the order in which they opened.
    late: list[Late]  # Tensor values that had yet to reach the host when they were recorded.
    checked: list[tuple[str, Late]]  # Values that should be finite, each with what it is.
    step: int | None = None
    given_ids: tuple[int, int] | None  # As `ids` gives them. A step of this process's own has the next two instead.
    process: Process
    repeats = 0  # How many times step numbers have gone back.
    thread = 0  # The one that takes the step.
    late_at = 0  # When the step will have taken much longer than usual.
    closed_at = 0
    ends_with_span = False  # Whether it is a last step, which ends with its last span since no step follows.
    serves_remote_calls = False  # Whether its root is a `role` span, over one or more calls from another process.
    has_overlapping_calls = False  # If so, only the slowest of those calls will keep their spans.
    lacks_detail = False  # Whether it is a step that the budget leaves without detail.
    dropped = 0  # Spans for which it had no room.
    # For a step whose models' structure gives no FLOPs: those of each span by its id, or why there are none.
    recount: Callable[[], dict[int, int] | str] | None = None
    modules: StampedModules | None = None  # Set in the occasional step in which they are timed.
    collectives: list[CollectiveCall] | None = None
    startup_stacks = ""  # Set in a process's first step.
    lost_work = False  # Whether a model's span was dropped. The step's totals would be too low, and are left out.
    # What to add to a device time to get the host's. It is set, once for all spans, when every mark has been read.
    offset: int | None = None

    @property
    def ids(self) -> tuple[int, int]:
        """Return the trace's id, and that of its root's parent. A step's are worked out only when they are wanted."""
        return self.given_ids or self.process.step_ids(self.repeats, self.step or 0)

    def release(self) -> None:
        """Let go of the spans. They point back at the trace, and the cycle would be left to the garbage collector."""
        root = StampedSpan(self.root.phase)
        root.span_id = self.root.span_id
        self.root, self.spans, self.late, self.recount = root, [], [], None
        self.modules = self.collectives = None
