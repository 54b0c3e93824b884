import time
from collections.abc import Callable, Iterable
from statistics import median, quantiles
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

# What each of our spans carries unasked.
ATTRIBUTES = {
    "train.phase": "reward",
    "train.target": "judge",
    "train.step": 1,
    "train.device.type": "cpu",
    "train.timing": "host",
}


def alternate(*contenders: Callable[[], T], rounds: int) -> list[list[T]]:
    """Each one's results, from rounds in changing order, after one round of warm-up."""
    results: list[list[T]] = [[] for _ in contenders]
    for number in range(rounds + 1):
        for index in sorted(range(len(contenders)), reverse=bool(number % 2)):
            results[index].append(contenders[index]())
    return [found[1:] for found in results]


def ratio(ours: list[float], theirs: list[float], form: str = ".2f", less: float = 0) -> str:
    """The median of the rounds' ratios, with its quartiles."""
    ratios = [a / b - less for a, b in zip(ours, theirs, strict=True)]
    low, _, high = quantiles(ratios)
    return f"{median(ratios):{form}} ({low:{form}} to {high:{form}})"


def cpu_seconds(threads: Iterable[Thread]) -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def show(what: str, result: str, target: str = "") -> None:
    print(f"{what:<58}{result}{f'   [target: {target}]' if target else ''}", flush=True)
