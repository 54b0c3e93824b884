"""What the main thread records of the stages before its first step."""

from collections import Counter

import msgspec

from otel_train import names
from otel_train.tape.errors import Failure

_MAX_STAGES = 200  # That get a span. The others still count towards the totals.
_SHORTEST = 10_000_000  # Nanoseconds, likewise.


class Stage(msgspec.Struct, eq=False):
    """One stretch of a start-up. Its times are by the host's clock, and `ended` is 0 while it is open."""

    name: str
    started: int
    ended: int = 0
    call: str = ""  # The library's function that it stands for.
    parent: "Stage | None" = None
    failure: Failure | None = None


class StampedStartup:
    """One process's stages. The sampler's thread adds the imports, and the export thread reads while it goes on."""

    def __init__(self, began: int, process_began: int, now: int) -> None:
        """The job `began` with the user's command, which is before `process_began` if there is a launcher."""
        self.began = began
        self.ended = 0
        self.failure: Failure | None = None
        self.open: Stage | None = None
        self.stages: list[Stage] = []
        self.imports: list[Stage] = []
        self._spent: Counter[str] = Counter()  # Nanoseconds of self time, up to `_since`.
        self._importing: Counter[str] = Counter()  # The part of those that went to imports.
        self._since = now
        for stage in (Stage(names.LAUNCHER, began, process_began), Stage(names.BEFORE_TRACING, process_began, now)):
            if stage.ended - stage.started >= _SHORTEST:
                self.stages.append(stage)
                self._spent[stage.name] = stage.ended - stage.started

    @property
    def stage_name(self) -> str:
        stage = self.open
        return names.OTHER_STAGE if stage is None else stage.name

    def enter(self, name: str, call: str, now: int) -> Stage:
        self._book(now)
        self.open = stage = Stage(name, now, call=call, parent=self.open)
        if len(self.stages) < _MAX_STAGES:
            self.stages.append(stage)
        return stage

    def leave(self, stage: Stage, failure: Failure | None, now: int) -> None:
        self._book(now)
        self.open, stage.ended, stage.failure = stage.parent, now, failure
        is_always_shown = failure is not None or stage.name in (names.RENDEZVOUS, names.FIRST_COLLECTIVE)
        if now - stage.started < _SHORTEST and not is_always_shown and self.stages[-1] is stage:
            self.stages.pop()

    def _book(self, now: int) -> None:
        self._spent[self.stage_name] += now - self._since
        self._since = now

    def add_imports(self, start: int, end: int) -> None:
        """Note that the main thread was importing for this stretch, as far as that lies in the open stage."""
        start, parent = min(max(start, self._since), end), self.open
        self._importing[self.stage_name] += end - start
        if self.imports and self.imports[-1].ended == start and self.imports[-1].parent is parent:
            self.imports[-1].ended = end
        elif len(self.imports) < _MAX_STAGES:
            self.imports.append(Stage(names.IMPORTS, start, end, parent=parent))

    def seconds(self, end: int) -> dict[str, float]:
        """Return each stage's self time up to `end`. They add up to the whole start-up."""
        spent = Counter(dict(self._spent))
        spent[self.stage_name] += end - self._since
        for name, importing in dict(self._importing).items():
            spent[names.IMPORTS] += min(importing, max(spent[name], 0))
            spent[name] -= importing
        return {name: nanoseconds / 1e9 for name, nanoseconds in spent.items() if nanoseconds > 0}
