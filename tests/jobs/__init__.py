"""Programs that tests run as processes of their own. A delay that is planted in one is a call of `sleep`."""

import functools
import time

import otel_train
from tests.support import clocks

clocks.follow_the_test()


def _sleep_on_the_manual_clock(seconds):
    clocks.current.sleep(seconds)


# In real time it is the built-in itself, so that the sampler sees a job's function calling `time.sleep`.
sleep = _sleep_on_the_manual_clock if isinstance(clocks.current, clocks.ManualClock) else time.sleep


def run_each(jobs):
    """Run each function as a run of its own, whose id is the function's key."""
    for name, job in jobs.items():
        otel_train.instrument(run_id=name)
        job()
        otel_train.uninstrument()


def by_name(*jobs):
    return {job.__name__: job for job in jobs}


def with_twins(*jobs):
    """Return two runs for each function: one with its cause in place, and one that is `fixed`."""
    return {job.__name__ + "-fixed" * fixed: functools.partial(job, fixed) for job in jobs for fixed in (False, True)}
