"""Keeps Python from shutting down in the middle of a garbage collection on one of our threads.

A collection runs on whichever thread happens to set it off, and frees the program's tensors there. torch lets go of
the GIL to free one. Python ends any thread that asks for the GIL back once the shutdown has begun, and inside a C++
destructor that aborts the process.
"""

import gc

from otel_train import threads
from otel_train.clock import clock

_PATIENCE = 10.0  # Seconds. A full collection of a very large heap takes a few, but a finalizer may block for good.
_POLL = 0.005


def settle_collections() -> None:
    """Let no automatic collection begin from now on, and wait for one that has. Call this only at exit."""
    if not threads.ours() or not gc.isenabled():
        return
    gc.set_threshold(0)  # Unlike gc.disable(), this leaves Python its own last collection.
    counted, deadline = gc.get_stats(), clock.seconds() + _PATIENCE
    # Asking for a collection does nothing while another is under way, so the counts change only once none is.
    gc.collect(0)
    while gc.get_stats() == counted and clock.seconds() < deadline:
        clock.sleep(_POLL)
        gc.collect(0)
