"""Checks whether the record points to the out-of-memory killer, for a process that a signal ended."""

from collections.abc import Iterable

import numpy as np

from otel_train.analysis.model.run import Launch
from otel_train.analysis.model.step_history import Array
from otel_train.record.history import HOST_MEMORY, WORKER_MEMORY
from otel_train.record.memory_words import in_units
from otel_train.record.state import RankState

_NEAR = 0.85  # Of the limit. The host has other processes, and a reading is taken only as a step ends.
_READINGS = 5  # The latest, whose growth is taken to have gone on for as long again.


def memory_advice(launch: Launch, killed: Iterable[RankState]) -> str | None:
    """Return what to do if one of these processes' hosts was near its limit, or was about to be. Otherwise None."""
    for state in killed:
        host, restart = state.process.host, state.process.restart
        together = [one for one in launch.histories if (one.process.host, _restart_of(one.state)) == (host, restart)]
        readings = [_latest(history[kind]) for history in together for kind in (HOST_MEMORY, WORKER_MEMORY)]
        held = sum(float(latest[-1]) for latest in readings if latest.size)
        growth = sum(max(float(latest[-1] - latest[0]), 0.0) for latest in readings if latest.size)
        if (limit := launch.memory_limits.get(host)) and held + growth >= _NEAR * limit:
            rising = ", and growing" if held < _NEAR * limit else ""
            return (
                f"The job held {in_units(held)} of its host's limit of {in_units(limit)}{rising}, so look in "
                "dmesg for the out-of-memory killer."
            )
    return None


def _restart_of(state: RankState | None) -> int:
    return state.process.restart if state else 0


def _latest(readings: Array) -> Array:
    known: Array = readings[~np.isnan(readings)]
    return known[-_READINGS:]
