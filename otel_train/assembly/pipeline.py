"""The export thread, which builds each trace once the device has caught up and hands it to the destinations."""

from collections import deque
from collections.abc import Callable
from itertools import groupby
from statistics import median

from otel_train import names, threads
from otel_train.assembly import without_detail
from otel_train.assembly.finish import Origin, PendingTrace
from otel_train.clock import clock
from otel_train.export.destinations import Destinations
from otel_train.export.finished import Finished
from otel_train.faults import contained
from otel_train.monitor.thread import Monitor
from otel_train.record.history import STEP
from otel_train.record.spans import Batch
from otel_train.record.state import WRITTEN
from otel_train.record.summary import RankStep
from otel_train.signal_safe import Bell
from otel_train.tape.overhead import HookTime
from otel_train.tape.tape import Flush, Tape

_TICK = 0.5
_PAUSE = 1.0  # After a round that wrote, so that short steps go in batches: most of its cost is a cold start.
_BATCH = 1_000  # Spans in a round.
_DEVICE_PATIENCE = 60.0  # Then a trace goes out with the host's times.
_CATCH_UP = 0.25  # Seconds for which the program may wait for its latest figures.
_MAX_WAITING = 2_000  # Traces that wait for the device.

_Pending = PendingTrace | without_detail.PendingSteps


class Pipeline:
    """Reads the tape on a thread of its own. It takes no lock, since a signal's handler may ask it to flush."""

    def __init__(
        self, tape: Tape, origin: Origin, destinations: Destinations, hooks: HookTime, monitor: Monitor
    ) -> None:
        self.destinations = destinations
        self.cpu_seconds = 0.0  # What all our threads had used by the end of the last round.
        self._tape = tape
        self._origin = origin
        self._hooks = hooks
        self._monitor = monitor
        self._periodic_tasks: list[Callable[[], object]] = [destinations.tend, origin.pauses.gather]
        self._waiting: deque[tuple[_Pending, float]] = deque()  # For the device.
        self._saved: list[_Pending] = []
        self._written = self._steps = 0
        self._lost_before = 0  # When a flush last gave its answer.
        self._charged = 0.0
        self._recent: deque[RankStep] = deque(maxlen=_BATCH // 4)
        self._is_late = False
        self._opened = Bell()
        tape.read_by(destinations.count_dropped)
        threads.start("export", self._run)
        # The state file should be there before a step can hang, but a stalled disk must not hold training up.
        self._opened.wait(2 * _TICK)

    def add_periodic_task(self, task: Callable[[], object]) -> None:
        """Have the export thread call `task` twice a second."""
        self._periodic_tasks.append(task)

    def flush(self, deadline: float) -> bool:
        """Wait for the queued spans, and return whether all since the last flush were written and sent in time."""
        in_time = self._tape.wait_for(Flush(), deadline) and self.destinations.flush(deadline)
        lost_before, self._lost_before = self._lost_before, self.destinations.lost_spans
        return in_time and self._lost_before == lost_before

    def finished_steps(self) -> list[RankStep]:
        """Return the latest steps with detail, oldest first, after a short wait for those still queued.

        If the export thread misses that wait, it is not waited for again until it has moved.
        """
        if self._tape.appended != self._written and not self._is_late:
            self._is_late = not self._tape.wait_for(Flush(is_urgent=False), clock.seconds() + _CATCH_UP)
        return list(self._recent)

    def stop(self, deadline: float, last_words: str) -> bool:
        """Write and send what is left, and return whether the record was closed by the deadline.

        `last_words` is the traceback of the error that ends the process, if there is one.
        """
        closed = self._tape.wait_for(Flush(is_last=True, last_words=last_words), deadline)
        self.destinations.flush(deadline)
        self.destinations.stop(is_disk_responding=closed)
        return closed

    def _run(self) -> None:
        with contained("Opening the record"):
            self.destinations.open()
        self._opened.ring()
        tasks_done = clock.seconds()
        while True:
            self._tape.wake.wait(_TICK)
            self._tape.hurry.wait(0)
            flush, wrote = self._take(), False
            is_urgent = flush is not None and flush.is_urgent
            with contained("Exporting"):
                began, cpu_before = clock.nanoseconds(), clock.thread_cpu_seconds()
                wrote = self._round(is_urgent=is_urgent)
                self._origin.stalls.add_round(began, clock.thread_cpu_seconds() - cpu_before)
            self._is_late, self.cpu_seconds = False, self._cost()
            if is_urgent or clock.seconds() - tasks_done >= _TICK:
                tasks_done = clock.seconds()
                for task in self._periodic_tasks:
                    with contained("Tending the record"):
                        task()
            with contained("Collecting metrics"):
                cost = self.cpu_seconds + self._hooks.nanoseconds / 1e9
                self.destinations.send_metrics(cost, at_once=is_urgent)
            if flush and flush.is_last:
                break
            if flush:
                flush.done.ring()
                self._tape.wake.ring()  # More may be queued behind it.
            elif wrote:
                self._tape.hurry.wait(min(_PAUSE, self.destinations.longest_wait))
        with contained("Closing the record"):
            self.destinations.close(flush.last_words)
        flush.done.ring()

    def _take(self) -> Flush | None:
        """Take one round's work off the tape. Stop at a flush, and return it."""
        (traces, flush), now = self._tape.take(_BATCH), clock.seconds()
        self._waiting.extend((PendingTrace(one.trace, one.spans, self._origin), now) for one in traces)
        with contained("Taking the steps without detail"):
            timed = without_detail.in_spans(self._tape.take_timed_steps(), self._origin)
            self._waiting.extend((steps, now) for steps in timed)
        return flush

    def _round(self, *, is_urgent: bool) -> bool:
        """Build and deliver the traces that are ready or overdue, and return whether there were any."""
        self.destinations.write_announced()
        now, finished = clock.seconds(), []
        while self._waiting:
            pending, since = self._waiting[0]
            give_up = is_urgent or now - since > _DEVICE_PATIENCE or len(self._waiting) > _MAX_WAITING
            if not (pending.ready() or give_up):
                break
            self._waiting.popleft()
            with contained("Finishing a trace"):
                finished.append(pending.finish())
        self._recent.extend(item.step.summary for item in finished if item.step and item.step.has_detail)
        if finished:
            self._label(finished)
        self._charge(finished)
        for _, group in groupby(finished, lambda item: id(item.resource)):
            self.destinations.deliver(list(group))
        self._save_drafts(now)
        if self._written != self._tape.taken:
            self._written = self._tape.taken
            self.destinations.state_file.update({WRITTEN: self._written})
        return bool(finished)

    def _label(self, finished: list[Finished]) -> None:
        """Bring the model, the count of steps and their pace up to date in the state file."""
        steps = [item.step for item in finished if item.step]
        self._steps += sum(step.is_whole and not step.summary.crash for step in steps)
        self._steps += sum(len(item.steps_without_detail[STEP]) for item in finished if item.steps_without_detail)
        facts: dict[str, object] = {"steps": self._steps}
        for step in (step for step in steps if names.MODEL_NAME in step.rank.attributes):
            facts["model"] = str(step.rank.attributes[names.MODEL_NAME])
        latest = [
            step.seconds for step in self._recent if step.training == self._recent[-1].training and not step.crash
        ]
        if latest:
            facts["step_seconds"] = median(latest[1:] or latest)  # The first is a warm-up.
        self.destinations.state_file.note_label(**facts)

    def _save_drafts(self, now: float) -> None:
        """Write the traces that still wait for the device with their host times, in case the process dies first."""
        overdue = [pending for pending, since in self._waiting if now - since >= _TICK]
        if self.destinations.local and overdue != self._saved:
            self._saved = overdue
            drafts = [pending.finish(provisional=True) for pending in overdue]
            self.destinations.local.write_pending([Batch(draft.resource, draft.spans) for draft in drafts])

    def _charge(self, finished: list[Finished]) -> None:
        """Share what our threads have cost since the last round among these steps."""
        if ranks := [item.step.rank for item in finished if item.step and not item.step.summary.lacks_detail]:
            charged, self._charged = self._charged, self._cost()
            for rank in ranks:
                in_hooks = rank.number(names.OVERHEAD_SECONDS) or 0.0
                rank.attributes[names.OVERHEAD_SECONDS] = in_hooks + (self._charged - charged) / len(ranks)

    def _cost(self) -> float:
        """Return the CPU seconds that our threads have used so far. Call it on the export thread."""
        monitors = self._monitor.cpu_seconds + self._origin.sensors.cpu_seconds
        return clock.thread_cpu_seconds() + self.destinations.cpu_seconds + monitors
