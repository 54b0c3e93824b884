"""A rank's device is held below its peers' speed, by heat or by a limit on its power."""

from otel_train.analysis.model.run import RecordedRun
from otel_train.record.process import Process
from otel_train.record.sensors import Sensors, frequent_reasons, mean_of_known

ADVICE = (
    "Check that device's cooling and its power limit, with `nvidia-smi -q -d PERFORMANCE`, or move to another node."
)
_SLOWER = 0.95  # Of the peers' clock.
_WORDS = {
    "power_cap": "its power cap",
    "heat": "heat",
    "power_brake": "the power brake",
    "hardware_slowdown": "a hardware slowdown",
    "sync_boost": "a slower device in its sync-boost group",
}


def in_words(reasons: list[str]) -> str:
    return " and ".join(_WORDS.get(reason, reason) for reason in reasons)


def of_straggler(run: RecordedRun, process: Process, steps: set[int]) -> str | None:
    """Return a sentence on how the process's device was throttled in these steps, or None if it was not.

    A busy device is often at its power cap. So a reason that the peers have too counts only with a lower clock.
    """
    ranks = [rank for rank in run.rank_steps if rank.number in steps]
    own = [rank.sensors for rank in ranks if rank.sensors and rank.process == process]
    peers = [rank.sensors for rank in ranks if rank.sensors and rank.process != process]
    clock, peers_clock = _clock_of(own), _clock_of(peers)
    is_slower = clock is not None and peers_clock is not None and clock < _SLOWER * peers_clock
    reasons = frequent_reasons(own)
    if clock is None or peers_clock is None:
        reasons = [reason for reason in reasons if reason not in frequent_reasons(peers)]
    elif not is_slower:
        return None
    clocks = f", to {clock:,.0f} MHz against the others' {peers_clock:,.0f}" if is_slower else ""
    return f"Its device is throttled by {in_words(reasons)}{clocks}." if reasons else None


def _clock_of(readings: list[Sensors]) -> float | None:
    return mean_of_known(reading.clock_megahertz or None for reading in readings)
