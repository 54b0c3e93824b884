"""Waits for the sampler to see something, so that a test need not say how often or how soon it does."""

import re

import otel_train
from tests.support import spans


def until_sampled(traced, work, pattern):
    """Take steps until one has a folded stack that begins with the pattern, and return that step's span."""
    while True:
        with otel_train.step():
            work()
        otel_train.flush()
        step = spans.read(traced.folder).steps()[-1]
        if re.search(f"^{pattern}", stacks := step.attributes.get("train.stacks", ""), re.MULTILINE):
            return step
        print(stacks)  # It is shown if the test runs out of time.
