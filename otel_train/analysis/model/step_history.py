"""Every step that one process took, as columns. It is whole even where the record's cap has taken the oldest spans."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_train import names
from otel_train.phases import NON_TRAINING
from otel_train.record import history
from otel_train.record.breakdown import Part
from otel_train.record.history import Columns
from otel_train.record.process import Process
from otel_train.record.spans import SpanData
from otel_train.record.state import RankState
from otel_train.record.summary import RankStep
from otel_train.record.thinning import COUNT, TOTAL, UNDETAILED, phase_of, totals_in

Array = NDArray[Any]


class OutsideSpan(NamedTuple):
    """A span of a non-training phase that was part of no step. Its times are seconds by the wall clock."""

    start: float
    end: float
    phase: str


@dataclass
class StepHistory:
    """One process, from its start to its end."""

    process: Process
    columns: Columns = field(default_factory=dict)
    summarised: int = 0  # How many of the first steps have no spans left.
    state: RankState | None = None
    outside_spans: list[OutsideSpan] = field(default_factory=list)
    blocks_without_detail: list[Columns] = field(default_factory=list)
    startup_stacks: str = ""  # As its first step has them.
    startup: SpanData | None = None  # Its own span in the start-up's trace.
    startup_calls: dict[str, tuple[float, str]] = field(default_factory=dict)  # Each stage's longest, with its seconds.
    serves: bool = False  # Whether the steps are another process's.
    output: str | None = None  # The digest of its trainer's output folder.
    hung_at: float = 0.0  # When it last reported a hang, by the wall clock.

    def __len__(self) -> int:
        return len(self.columns.get(history.STEP, ()))

    def __getitem__(self, key: str) -> Array:
        return self.columns[key] if key in self.columns else np.full(len(self), np.nan)

    @cached_property
    def parts(self) -> dict[Part, Array]:
        keys = [key for key in self.columns if key.startswith(history.PART)]
        return {Part.named(key.removeprefix(history.PART)): np.nan_to_num(self.columns[key]) for key in keys}

    @property
    def lacks_detail(self) -> Array:
        found: Array = self[history.SET_APART] == history.WITHOUT_DETAIL
        return found

    @property
    def is_without_spans(self) -> Array:
        found: Array = self.lacks_detail & np.isnan(self[history.PART + names.UNEXPLAINED])
        found[: self.summarised] = True
        return found

    @cached_property
    def totals(self) -> Columns:
        return (
            totals_in(self.columns) if len(self) else dict.fromkeys((COUNT, history.SECONDS, UNDETAILED), np.zeros(0))
        )

    @property
    def counts(self) -> Array:
        """Return how many steps each row stands for. That is one, except in the older part of a long history."""
        return self.totals[COUNT]

    @property
    def step_count(self) -> int:
        return int(self.counts.sum())

    @property
    def count_without_detail(self) -> int:
        return int(self.totals[UNDETAILED].sum())

    def seconds_in(self, phase: str) -> Array:
        """Return the phase's time in each row. For a non-training phase, it is that of all the steps in the row."""
        source = self.totals if phase in NON_TRAINING else self.columns
        return sum((np.nan_to_num(source[key]) for key in source if phase_of(key) == phase), np.zeros(len(self)))

    @property
    def began(self) -> float:
        """Return when the process started by the wall clock, or its first sign of life if the record does not say."""
        signs = [self.process.born / 1e9] if self.process.born else []
        signs += [*self[history.START][:1], *(span.start for span in self.outside_spans[:1])]
        return float(min(signs, default=self.state.progress_time / 1e9 if self.state else self.hung_at))

    def note_startup(self, span: SpanData) -> None:
        """Take a span of the start-up's trace. Drafts come after the final spans, and do not replace them."""
        if (stage := span.attributes.get(names.TARGET)) is None:
            self.startup = self.startup or span
        else:
            call = span.seconds, str(span.attributes.get(names.STARTUP_CALL, ""))
            self.startup_calls[str(stage)] = max(self.startup_calls.get(str(stage), call), call)

    def note_hang(self, time: float) -> None:
        self.hung_at = max(self.hung_at, time)

    def where(self, chosen: Array) -> "StepHistory":
        if chosen.all():
            return self
        columns = {key: values[chosen] for key, values in self.columns.items()}
        return replace(self, columns=columns, summarised=int(chosen[: self.summarised].sum()))

    def take(self, steps: list[RankStep], older: list[Columns]) -> None:
        """Fill the columns from the steps that have spans, in order, and from the history's blocks before them."""
        self.serves = bool(steps) and steps[-1].remote_calls is not None
        recent = [history.columns_of([history.row_of(step) for step in steps])] if steps else []
        self.columns = history.in_order([*older, *recent, *self.blocks_without_detail])
        first = first_with_spans(steps)
        self.summarised = int(np.searchsorted(self[history.START], first)) if older else 0


def first_with_spans(steps: list[RankStep]) -> float:
    """Return the time from which a process's steps are known by their spans, and before which by its history."""
    return min((step.start / 1e9 for step in steps), default=np.inf) - 1e-5


def read_histories(paths: list[Path], note: Callable[[str], None]) -> Iterator[tuple[Process, Columns]]:
    for name, path in sorted({path.name: path for path in paths}.items()):
        try:
            with path.open("rb") as file:
                for attributes, columns in history.decode(file):
                    if TOTAL + COUNT in columns:
                        note(f"{name} was at its cap, so of its oldest steps it has totals and a sample.")
                    yield Process.of(attributes), columns
        except (OSError, ValueError) as error:
            note(f"{name} is damaged or cut off ({error}). All that comes before the damage is counted.")
