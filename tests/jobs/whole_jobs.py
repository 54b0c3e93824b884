"""Jobs with a slow start, a leak or a long history. The arguments are a function here, and its own."""

import os
import signal
import sys

import otel_train
from tests.jobs import sleep


def build_vocabulary():
    sleep(3)


def tally():
    sleep(0.15)


def slow_in(*places):
    if "vocabulary" in places:
        build_vocabulary()
    for _ in range(20):
        with otel_train.step():
            with otel_train.span("forward"):
                sleep(0.05)
            if "tally" in places:
                tally()


def leak():
    kept = []
    for _ in range(25):
        with otel_train.step():
            kept.append(b"x" * 30_000_000)
            sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def outgrow_the_cap():
    otel_train.instrument(record_mb=1)
    for number in range(1, 12_001):
        with otel_train.step(), otel_train.span("reward", "judge"):
            sleep(3 * (number == 300))
        if number % 500 == 0:
            otel_train.flush()


if __name__ == "__main__":
    otel_train.instrument()
    globals()[sys.argv[1]](*sys.argv[2:])
