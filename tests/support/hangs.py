"""Brings a job to a known standstill, and only then lets time pass."""

from otel_train.record import state
from tests.support.processes import until


def states(folder):
    """Return what each rank's state file says now, by rank."""
    return {found.rank: found for found in map(state.read, folder.glob("otel-train-runs/*/*.state"))}


def until_planted(folder, ranks=2, sees_waits=True):
    """Wait until rank 1 has stopped for good, and all the others have got past it and wait. Return the states."""

    def standstill():
        now = states(folder)
        others = [found for rank, found in now.items() if rank != 1]
        stuck_at = now[1].ordinal, now[1].collectives
        are_ahead = all((found.ordinal, found.collectives) > stuck_at for found in others)
        are_waiting = all(name.startswith("wait") for found in others for name in found.open[-1:] or [""])
        return len(now) == ranks and are_ahead and (are_waiting or not sees_waits) and now

    until((folder / "planted").exists)
    return until(standstill)


def until_at(folder, places):
    """Wait until each rank has this step and this innermost span. Return the states."""

    def standstill():
        now = states(folder)
        return [(now[rank].step, *now[rank].open[-1:]) for rank in sorted(now)] == places and now

    return until(standstill)


def pids_of(ranks):
    return [found.process.pid for found in ranks.values()]


def stand_still(clock, seconds, pids):
    """Time passes in half seconds, and after each these processes' threads do whatever has fallen due."""
    for _ in range(2 * seconds):
        clock.advance(0.5, pids)
