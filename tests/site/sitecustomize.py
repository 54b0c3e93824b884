"""Runs in each process that a test starts."""

import atexit
import gc
import os
import sys

# Full collections of what torch and TRL import are a third of a short job.
gc.set_threshold(700, 10, 1000)
atexit.register(gc.freeze)


class ClockSetter:
    """Sets the clock as tracing is switched on, so that until then a process has loaded nothing of the package."""

    def find_spec(self, name, path=None, target=None):
        if name == "otel_train.tracing.recorder":
            from tests.support import clocks

            clocks.follow_the_test()


if os.environ.get("TEST_CLOCK"):
    sys.meta_path.insert(0, ClockSetter())
