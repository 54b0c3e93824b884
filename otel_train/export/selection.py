"""Chooses the spans that are sent. The local record keeps all of them, and metrics cover every step."""

import math
from collections import deque
from statistics import median

from msgspec.structs import replace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision

from otel_train import names
from otel_train.export.finished import Finished
from otel_train.record.pace import is_slow
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.summary import RankStep

# A trace has the root, a span for each rank, and at most this many more.
DETAIL_BUDGET = 3500
_SMALL_JOB = 64
_FEW_RANKS = 8


class _Recent:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=31)

    def usual_before(self, seconds: float) -> float:
        """Note one more step's seconds, and return the median of those before it. It is infinite at first."""
        usual = median(self._seconds) if len(self._seconds) >= 3 else math.inf
        self._seconds.append(seconds)
        return usual


class Selection:
    """Applies the user's sampler, keeps the steps that stand out, and in a large job sums up the others."""

    def __init__(self, process: Process) -> None:
        self._process = process
        # A sampler decides by the trace id, which all ranks share.
        self._sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
        self._step, self._self_time = _Recent(), _Recent()
        self._is_behind = False

    @property
    def is_worth_an_exemplar(self) -> bool:
        """Return whether this rank's last step is worth an exemplar.

        A server keeps only so many, and those of all ranks lead to one trace.
        """
        return self._process.world_size <= _FEW_RANKS or self._process.rank == 0 or self._is_behind

    def samples(self, trace_id: int) -> bool:
        return self._sampler.should_sample(Context(), trace_id, names.ROOT).decision is Decision.RECORD_AND_SAMPLE

    def choose(self, finished: Finished) -> list[SpanData]:
        """Return the spans of this trace that are to be sent."""
        spans = finished.spans
        if not spans:
            return spans
        failed = any(span.error is not None for span in spans)
        wanted = failed or self.samples(spans[0].trace_id)
        if finished.step is None or not finished.step.is_whole:
            return spans if wanted else []
        rank, _, summary = finished.step
        slow = is_slow(summary.seconds, self._step.usual_before(summary.seconds))
        self._is_behind = is_slow(summary.self_seconds, self._self_time.usual_before(summary.self_seconds), times=1.2)
        if not (wanted or slow):
            return []
        if self._sends_detail(summary, len(spans), failed or self._is_behind):
            return spans
        stand_in = replace(rank, attributes=rank.attributes | summary.as_attributes())
        return [stand_in, *(span for span in spans if not span.parent_id)]

    def of_startup(self, spans: list[SpanData]) -> list[SpanData]:
        """Return the start-up's spans that are to be sent. The first is the rank's own, with its stages' totals."""
        if spans[0].error is not None:
            return spans
        is_detailed = self._process.world_size <= _FEW_RANKS or self._process.rank == 0
        return (spans if is_detailed else spans[:1]) if self.samples(spans[0].trace_id) else []

    def _sends_detail(self, step: RankStep, size: int, unusual: bool) -> bool:
        process = self._process
        if process.world_size <= _SMALL_JOB or process.rank == 0:
            return True
        # Ranks cannot ask how many others are unusual too, so they take turns at the budget.
        ranks_at_once = max(DETAIL_BUDGET // size - 1, 1)
        turns = math.ceil(process.world_size / ranks_at_once)
        return unusual and (process.rank + step.number) % turns == 0
