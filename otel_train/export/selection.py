"""Which spans are sent. The local record keeps all of them, and metrics cover every step."""

import dataclasses
import math
from collections import deque
from statistics import median

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision

from otel_train import names
from otel_train.export.finished import Finished
from otel_train.record.spans import SpanData

# A trace has the root, a span for each rank, and at most this many more.
DETAIL_BUDGET = 3500
_SMALL_JOB = 64
_MAX_TOTALS = 48


class _Usual:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=31)

    def exceeded(self, seconds: float, factor: float) -> bool:
        unusual = len(self._recent) >= 3 and seconds > factor * median(self._recent) + 0.02
        self._recent.append(seconds)
        return unusual


class Selection:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        # A sampler decides by the trace id, which all ranks share.
        self._sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
        self._step, self._own = _Usual(), _Usual()

    def samples(self, trace_id: int) -> bool:
        return self._sampler.should_sample(Context(), trace_id, names.ROOT).decision is Decision.RECORD_AND_SAMPLE

    def choose(self, finished: Finished) -> list[SpanData]:
        spans, rank = finished.spans, finished.rank
        if not spans:
            return spans
        failed = any(span.error is not None for span in spans)
        slow = rank is not None and self._step.exceeded(rank.seconds, 1.5)
        behind = rank is not None and self._own.exceeded(rank.attributes[names.OWN_SECONDS], 1.2)
        if not (failed or slow or self.samples(spans[0].trace_id)):
            return []
        if rank is None or self._sends_detail(rank, len(spans), failed or behind):
            return spans
        return [self._summary(finished, rank), *(span for span in spans if not span.parent_id)]

    def _sends_detail(self, rank: SpanData, size: int, unusual: bool) -> bool:
        if self._world_size <= _SMALL_JOB or self._rank == 0:
            return True
        # Ranks cannot ask how many others are unusual too, so they take turns at the budget.
        turns = math.ceil(self._world_size / max(DETAIL_BUDGET // size - 1, 1))
        return unusual and (self._rank + rank.attributes[names.STEP]) % turns == 0

    def _summary(self, finished: Finished, rank: SpanData) -> SpanData:
        assert finished.breakdown is not None
        parts = sorted(finished.breakdown.seconds.items(), key=lambda item: -item[1])[:_MAX_TOTALS]
        totals = {names.PHASE_SECONDS_PREFIX + part.name: seconds for part, seconds in parts}
        generated = [span for span in finished.spans if span.phase == names.GENERATE]
        for key in (names.OUTPUT_TOKENS, names.INPUT_TOKENS, names.LONGEST):
            if counts := [count for span in generated if (count := span.number(key)) is not None]:
                totals[key] = sum(counts)
        return dataclasses.replace(rank, attributes={**rank.attributes, **totals, names.SPAN_COUNT: 0})
