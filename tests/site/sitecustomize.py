"""Runs in each process that a test starts."""

import atexit
import contextlib
import gc
import os
import sys
import time
from pathlib import Path

# Full collections of what torch and TRL import are a third of a short job.
gc.set_threshold(700, 10, 1000)
atexit.register(gc.freeze)


@atexit.register
def let_gloo_finish():
    """Wait until gloo's workers are asleep, since torch aborts if one still has a tensor to free as Python shuts down.

    That happens traced or not, when a busy host keeps a worker from running after the last collective.
    """
    while any(map(is_a_running_gloo_worker, Path("/proc/self/task").glob("*"))):
        time.sleep(0.001)


def is_a_running_gloo_worker(task):
    with contextlib.suppress(OSError):
        return "(pt_gloo_runloop) R" in (task / "stat").read_text()
    return False


class ClockSetter:
    """Sets the clock as tracing is switched on, so that until then a process has loaded nothing of the package."""

    def find_spec(self, name, path=None, target=None):
        if name == "otel_train.tracing.recorder":
            from tests.support import clocks

            clocks.follow_the_test()


if os.environ.get("TEST_CLOCK"):
    sys.meta_path.insert(0, ClockSetter())
