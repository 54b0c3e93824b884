"""Makes traces, and puts them on the tape when they close."""

import itertools
import os

from otel_train.clock import clock
from otel_train.session.session import Session
from otel_train.tracing import pools
from otel_train.tracing.span import Span
from otel_train.tracing.timing import Timing
from otel_train.tracing.trace import Trace

_MAX_LEFT_OPEN = 1000


class Traces:
    """Gives out span ids, and keeps the spans that no open step will close."""

    def __init__(self, timing: Timing, session: Session) -> None:
        self.next_id = itertools.count(int.from_bytes(os.urandom(7), "big") << 7 | 1).__next__
        self.left_open: dict[int, Span] = {}
        self._timing = timing
        self._session = session

    def outside_steps(self, root: Span) -> Trace:
        """Return a new trace for work that is no step."""
        if not self._session.has_begun:  # This may be the trace that starts the run.
            pools.rest_between_tasks()
        return Trace(root, self._timing, self._session, random_ids())

    def close(self, trace: Trace, *, keep: bool = True) -> None:
        """Close the trace and, if `keep`, append it to the tape. Spans that are still open follow when they close."""
        session = self._session
        trace.closed, trace.closed_at = True, clock.nanoseconds()
        for span in trace.spans:
            if span.slot and span.thread is None:
                # Most likely it will never close, and it must not pass for the phase of a later hang.
                slot, span.slot = span.slot, 0
                session.state_file.closed(slot, 0, False)
            if not span.ended and len(self.left_open) < _MAX_LEFT_OPEN:
                self.left_open[span.span_id] = span
        if trace.device.last_mark is None and not trace.late:
            trace.offset = 0
        else:
            self._timing.follow(trace)
        if not keep:
            trace.release()
            return
        if not session.is_settled:
            session.prepare_for(trace)
        if trace.step is None:
            session.worked_outside_steps(trace)
        session.tape.append(trace, trace.spans)


def random_ids() -> tuple[int, int]:
    """Return a new trace id, and the id of no parent."""
    return int.from_bytes(os.urandom(16), "big"), 0
