"""Starts our threads, none of which ever takes a signal.

The kernel gives a signal to any thread that has not blocked it. A job that blocks SIGTERM while it saves would
otherwise be killed through one of ours.
"""

import queue
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PREFIX = "otel-train-"


def start(name: str, work: Callable[[], object]) -> None:
    """Run `work` on a new daemon thread, and return once that thread has blocked all signals."""
    has_blocked: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        has_blocked.put(None)
        work()

    threading.Thread(target=run, name=PREFIX + name, daemon=True).start()
    has_blocked.get()


def call(name: str, function: Callable[[], T]) -> T:
    """Return what `function` gives on a thread of ours. Any threads that it starts, as gRPC does, block signals too."""
    outcomes: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(function())
        except BaseException as error:
            outcomes.put(error)

    start(name, run)
    if isinstance(outcome := outcomes.get(), BaseException):
        raise outcome
    return outcome


def ours() -> list[threading.Thread]:
    """Return the threads of ours that are running. One may outlive its run, as it sleeps or watches the exit."""
    return [thread for thread in threading.enumerate() if thread.name.startswith(PREFIX)]
