"""Samples the main thread's stack from the moment that tracing loads until the first step."""

import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from otel_train import names
from otel_train.clock import clock
from otel_train.monitor.stacks import frames
from otel_train.monitor.stacks.frames import RawStack
from otel_train.monitor.stacks.sites import Sites
from otel_train.monitor.stacks.sources import source_of
from otel_train.passive import LIBRARIES
from otel_train.record import samples, stacks
from otel_train.record.samples import Frame, Observation, Origin
from otel_train.tape.startup import StampedStartup

_MAX_STACKS = 2000
_MAX_LINES = 20
_SHORTEST = 0.1  # Seconds, in a stack that is recorded.
_LONGEST_INTERVAL = 5.0
_NAMED = 3  # The innermost frames that may be named.
_LEADS_TO_EVERYTHING = ("<module>", "main")
_TRAINERS = set(LIBRARIES) - {"torch", "datasets"}  # Their own function says more than the helper that it calls.


class _Seen(NamedTuple):
    """A sample, with both what would be named in the user's code and what would be named in a library's."""

    stage: str
    users: tuple[Frame, ...]
    call: str
    in_library: Observation | None = None


class StartupSampler:
    """Keeps the seconds of each stack. It takes no lock and imports nothing, so the program may fork at any moment."""

    def __init__(self, rate: float) -> None:
        self._interval = 1 / rate
        self._reader = frames.ThreadReader(threading.get_ident())
        self._sites = Sites()
        self._totals: defaultdict[_Seen, float] = defaultdict(float)
        self._began = self._last = clock.nanoseconds()

    def sample(self, startup: StampedStartup) -> float:
        """Take a sample, and return the seconds until the next. Those grow, since a launcher never has a first step."""
        now, raw = clock.nanoseconds(), self._reader.read()
        if _is_importing(raw):  # A library may be half made, so nothing is asked about it.
            startup.add_imports(self._last, now)
            place = self._sites.innermost_of_program(raw)
            seen = _Seen(names.IMPORTS, (place,), names.IMPORT_CALL) if place else None
        else:
            seen = self._seen_in(startup.stage_name, raw)
        if seen is not None and (seen in self._totals or len(self._totals) < _MAX_STACKS):
            self._totals[seen] += (now - self._last) / 1e9
        self._last = now
        return max(self._interval, min((now - self._began) / 1e9 / 400, _LONGEST_INTERVAL))

    def _seen_in(self, stage: str, raw: RawStack) -> _Seen | None:
        if (site := self._sites.of(raw)) is None:
            return None
        users = tuple(takewhile(lambda frame: frame.origin is Origin.USER, site.seen.frames))
        in_library = _in_library(site.seen.frames[len(users) :], site.seen.call)
        if not users and (in_library is None or in_library.frames[-1].package == "ray"):
            return None  # Ray's is a worker before its first call.
        return _Seen(stage, users, site.call if users else "", in_library)

    def forget(self) -> None:
        """Drop the samples so far, since the job starts only now."""
        self._totals.clear()
        self._began = self._last = clock.nanoseconds()

    def folded(self, *, has_stepped: bool) -> str:
        """Return the largest stacks as folded text. If it `has_stepped`, the main thread is in its first step now."""
        entry = self._sites.users_lines(self._reader.read()) if has_stepped else None
        totals: defaultdict[tuple[str, Observation], float] = defaultdict(float)
        for seen, seconds in self._totals.copy().items():
            target = None if seen.stage == names.OTHER_STAGE else seen.stage
            totals[names.span_name(names.STARTUP, target), _named(seen, entry)] += seconds
        largest = sorted(totals.items(), key=lambda item: -item[1])[:_MAX_LINES]
        return samples.fold((name, stack, seconds) for (name, stack), seconds in largest if seconds >= _SHORTEST)


def _is_importing(raw: RawStack) -> bool:
    """Return whether a library is being imported. What runs at the top of a module of the user's is their own."""
    in_libraries = takewhile(lambda place: not source_of(place[0].co_filename).is_users, raw)
    return any(code.co_name == "_find_and_load" for code, _ in in_libraries)


def _in_library(below: Sequence[Frame], call: str) -> Observation | None:
    """Return the innermost functions of the library that was called, or of a trainer under it, with what they call."""
    installed = [one for one in below if one.origin is Origin.LIBRARY and one.function not in _LEADS_TO_EVERYTHING]
    if not installed:
        return None
    callers = [frame for frame in installed if frame.package in (installed[0].package, *_TRAINERS)]
    under = below[below.index(callers[-1]) + 1 :]
    return Observation(tuple(callers[-_NAMED:]), under[0].as_called if under else call, kind=stacks.OWN)


def _named(seen: _Seen, entry: Collection[Frame] | None) -> Observation:
    """Return the stack without the lines that lead to everything, such as a front end's entry script.

    Those are the `entry` lines, on which the first step began. With no step yet, any top-level line may be one.
    """
    own = tuple(dropwhile(lambda frame: frame in (entry or ()), seen.users))
    if functions := tuple(frame for frame in own if frame.function not in _LEADS_TO_EVERYTHING):
        return Observation(functions, seen.call, kind=stacks.OWN)
    calls_a_stage = seen.stage != names.OTHER_STAGE and seen.call.partition(".")[0] in LIBRARIES
    if seen.in_library is not None and not (own and (entry is not None or calls_a_stage)):
        return seen.in_library
    return Observation(seen.users[-1:], seen.call, kind=stacks.LINE)
