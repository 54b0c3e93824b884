"""Takes the census when torch runs out of memory, and says on stderr what it shows.

CUDA's allocator calls an observer before anything is unwound. On any other backend, the census is taken when the error
first reaches us, and its traceback still holds most of the tensors. Nothing here keeps the error or a frame.
"""

import re
import sys
import traceback
from types import FrameType
from typing import NamedTuple

import torch

from otel_train import faults
from otel_train.clock import clock
from otel_train.counting.graph import with_collector_paused
from otel_train.devices import backends
from otel_train.devices.device import Device
from otel_train.integrations import patching
from otel_train.integrations.torch import training
from otel_train.integrations.torch.memory import watch
from otel_train.integrations.torch.memory.situation import situation_at
from otel_train.memory import at_error
from otel_train.memory.census import Census
from otel_train.record import memory_words, tables
from otel_train.record.memory import Account
from otel_train.tape import errors
from otel_train.tracing import current
from otel_train.tracing.dynamo import never_compiled
from otel_train.tracing.recorder import Recorder

HOOKS: list[patching.Hook] = []

_ON_HOST = re.compile(r"alloc_cpu.*allocate (\d+) bytes", re.DOTALL)
_SIZE = r"([\d.]+) (bytes|[KMG]i?B)"
_ON_DEVICE = re.compile(rf"out of memory.*?Tried to allocate {_SIZE}", re.DOTALL)
_ALLOCATED = re.compile(rf"{_SIZE} (?:is allocated by PyTorch|already allocated)")
_UNITS = {"b": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_FREE_SECONDS, _MOST_SHARE = 3.0, 0.01  # For a program that runs out of memory again and again, and goes on.
_SITE = "Accounting for memory"


class Refusal(NamedTuple):
    """An allocation that has failed."""

    requested: int
    is_host: bool = False
    is_unwound: bool = False  # Whether the error has been raised already, and may have freed some tensors.
    allocated: int | None = None  # By the error's message.

    @classmethod
    def told_by(cls, message: str) -> "Refusal | None":
        if on_device := _ON_DEVICE.search(message):
            allocated = _ALLOCATED.search(message)
            return cls(_bytes_in(on_device), is_unwound=True, allocated=allocated and _bytes_in(allocated))
        on_host = _ON_HOST.search(message)
        return on_host and cls(int(on_host[1]), is_host=True, is_unwound=True)

    def freed(self, allocated_now: int) -> int | None:
        """Return the bytes that have been freed since, or None if that is unknown. The message's figure is rounded."""
        if self.allocated is None:
            return None if self.is_unwound else 0
        return self.allocated - allocated_now if self.allocated > 1.01 * allocated_now else 0


def _bytes_in(size: re.Match[str]) -> int:
    return round(float(size[1]) * _UNITS[size[2][0]])


class Accountant:
    """Draws up one account for each error, however many spans that passes through."""

    def __init__(self) -> None:
        self._observed: Account | None = None  # By the observer, for an error that has yet to reach us.
        self._latest: tuple[tuple[int, str], Account | None] | None = None  # With what tells its error from others.
        self._said: Account | None = None
        self._began, self._spent = clock.seconds(), 0.0
        self._is_observing = False

    def observe(self, recorder: Recorder) -> None:
        """Attach the observer, unless that would initialise CUDA. It can never be removed."""
        if self._is_observing or (recorder.timing.device.type != "cuda" and torch.backends.cuda.is_built()):
            return
        if (attach := getattr(torch._C, "_cuda_attach_out_of_memory_observer", None)) is not None:
            self._is_observing = True
            attach(self._allocation_failed)

    @never_compiled
    def _allocation_failed(self, index: int, requested: int, *_: int) -> None:
        """Take the census. An error that this raised would replace the program's."""
        self._observed = self._latest = None
        with faults.contained(_SITE):
            if (recorder := current.recorder) is not None and recorder.timing.device.index in (None, index):
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
                self._observed = self._account(recorder, frames, Refusal(requested), is_fatal=False)

    @never_compiled
    def explain(self, error: BaseException, *, is_fatal: bool) -> str | None:
        """Return the account of this error as JSON, or None unless it is torch running out of memory."""
        if (recorder := current.recorder) is None or type(error) not in _ERRORS:
            return None
        with faults.contained(_SITE):
            message = str(error)
            if self._latest is None or self._latest[0] != (id(error), message) or (is_fatal and not self._latest[1]):
                self._latest = (id(error), message), self._account_of(recorder, error, message, is_fatal=is_fatal)
            if (account := self._latest[1]) is not None:
                if account is not self._said and (is_fatal or self._said is None):
                    self._say(recorder, account)
                return tables.encode(account)
        return None

    def _account_of(self, recorder: Recorder, error: BaseException, message: str, *, is_fatal: bool) -> Account | None:
        if (refusal := Refusal.told_by(message)) is None:
            return None
        if not refusal.is_host and self._observed is not None:
            observed, self._observed = self._observed, None
            return observed
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        frames = [*reversed(unwound), *(frame for frame, _ in traceback.walk_stack(sys._getframe(1)))]
        return self._account(recorder, list(dict.fromkeys(frames)), refusal, is_fatal=is_fatal)

    def _account(
        self, recorder: Recorder, frames: list[FrameType], refusal: Refusal, *, is_fatal: bool
    ) -> Account | None:
        """Return the account, or None if there is no time for another. `frames` are innermost first."""
        began = clock.seconds()
        if not is_fatal and self._spent > _FREE_SECONDS + _MOST_SHARE * (began - self._began):
            return None
        try:
            with torch._C.DisableTorchFunction():
                return with_collector_paused(_draw_up, recorder, frames, refusal)
        except MemoryError:  # The host has too little left even for the census.
            return None
        finally:
            self._spent += clock.seconds() - began
            if (open_pass := training.current.memory.open_pass) is not None:
                open_pass.has_failed = True

    def _say(self, recorder: Recorder, account: Account) -> None:
        self._said, process, trace = account, recorder.session.process, recorder.steps.trace
        who = f"Rank {process.rank}" if process is not None and process.world_size > 1 else "This process"
        where = f" in {account.phase}" if account.phase else ""
        where += f" at step {trace.step}" if trace is not None and trace.step is not None else ""
        summary = f"{who} ran out of memory{where}{memory_words.on_batch(account)}. {memory_words.explanation(account)}"
        faults.say(f"{summary} {memory_words.advice_in_words(account) or ''}".rstrip())


_ERRORS = (torch.OutOfMemoryError, RuntimeError)
accountant = Accountant()


def _draw_up(recorder: Recorder, frames: list[FrameType], refusal: Refusal) -> Account | None:
    memory, device, is_host = training.current.memory, recorder.timing.device, refusal.is_host
    if device.allocator is None and not is_host:  # No step has begun, so the device has yet to be chosen.
        device = Device(recorder.settings.device or backends.in_use(), recorder.settings)
    place, allocator = device.place(), device.allocator
    situation = situation_at(recorder, frames, refusal.requested)
    rise = recorder.session.memory.on_host if is_host else recorder.session.memory.on_device
    history = at_error.History(memory.updates, memory.batches, memory.largest_batch)
    if is_host:
        census = Census(torch.device("cpu"), memory.first_node)
        history.updates, history.is_growing = recorder.steps.updates, rise.accounts_for(census.by_kind().total())
        return at_error.of_host(census, situation, history)
    if allocator is None:
        return None
    census, allocated = Census(place, memory.first_node, watch.asleep), allocator.read().allocated
    situation.freed = refusal.freed(allocated)
    history.is_growing = rise.accounts_for(allocated - census.given_back)
    if situation.has_own_batch:
        history.kept_in_evaluation = memory.leftovers.piled_up
    return at_error.of_device(census, situation, history, allocator.space(census.given_back), allocated)


def _explain(error: BaseException, *, is_fatal: bool) -> str | None:
    return accountant.explain(error, is_fatal=is_fatal)


def install() -> None:
    patching.replace(errors, "explain_memory", _explain)
