"""Keeps what a process has learnt of who it is, and how far that can be relied on."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from otel_train.record.process import Process
from otel_train.session import identity
from otel_train.settings import Settings


class Naming:
    """Gives the process's identity as it is known now. `known` is always the one that was last taken on."""

    def __init__(self, settings: Settings, root: Path | None) -> None:
        self.is_guess = False  # Whether the last was settled on without the other ranks.
        self.of_worker: Callable[[], Process] | None = None  # A worker is told who it is.
        self.joins_as: tuple[int, int] | None = None  # The rank and the world size of the group that it is joining.
        self._is_provisional = False  # Whether the last has an id that is good only until there is a process group.
        self._is_for_startup = False
        self._settings, self._root = settings, root
        self._learnt: dict[str, Any] = {"role": settings.role} if settings.role else {}  # Fields of the process.

    def learn(self, role: str | None, stage: int | None) -> bool:
        """Note a role or a pipeline stage, and return whether it is news. OTEL_TRAIN_ROLE overrides `role`."""
        given = {"role": None if self._settings.role else role, "stage": stage}
        news = {name: value for name, value in given.items() if value not in (None, self._learnt.get(name))}
        self._learnt |= news
        return bool(news)

    def for_training(self, known: Process | None, born: int) -> Process:
        """Return the identity under which steps and spans are recorded."""
        if self.of_worker is not None:
            known = self.of_worker()
        elif known is None or self.is_guess or self._has_another_group(known):
            guess = None if self._is_provisional else known
            known = identity.resolve(self._settings.run_id, known.born if known else born, guess)
        self.is_guess = self._is_provisional = self._is_for_startup = False
        return replace(known, **self._learnt)

    def _has_another_group(self, known: Process) -> bool:
        """Return whether the process group of the start-up has given way to one of another size."""
        return self._is_for_startup and identity.has_group() and identity.position() != (known.rank, known.world_size)

    def withdraw(self, known: Process | None) -> None:
        if known is not None and not self._is_provisional:
            identity.give_back(known, self._settings.run_id)

    def for_startup(self, known: Process | None, born: int) -> Process:
        """Return the identity under which a start-up is recorded. Only a process group makes it final."""
        is_agreed = known is not None and not self.is_guess
        if not is_agreed and identity.awaits_group(self.joins_as):
            self.is_guess = self._is_provisional = True
            return replace(identity.provisional(self._settings.run_id, born, self.joins_as, self._root), **self._learnt)
        process = self.for_training(known, born)
        self.is_guess, self._is_for_startup = not is_agreed and not identity.has_group(), True
        return process
