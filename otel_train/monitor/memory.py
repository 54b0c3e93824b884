"""Measures how much of the host's memory this process and its DataLoader workers hold, and how much they may."""

import contextlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from otel_train import names
from otel_train.clock import clock
from otel_train.monitor.growth import Rise
from otel_train.record.spans import Attributes

_SOONEST, _LATEST = 0.05, 1.0  # Seconds between two readings of this process, in a young run and in an old one.
_CGROUPS = Path("/sys/fs/cgroup")
_PRIVATE = re.compile(rb"\nRssAnon:\s+(\d+) kB")
_HELD = re.compile(rb"\n(?:RssAnon|RssShmem|HugetlbPages):\s+(\d+) kB")


@dataclass
class _Worker:
    process: psutil.Process
    inherited: int  # The part of its resident memory that is not its own.


class HostMemory:
    """Reads the host's memory as steps end, and follows how that and the device's rise.

    A worker's private pages take long to count, so the export thread does that now and then. In between, they are taken
    to change as its resident memory does.
    """

    def __init__(self) -> None:
        self.on_host, self.on_device = Rise(), Rise()
        self._process = psutil.Process()
        self._born = self._due = clock.seconds()
        self._workers: dict[int, _Worker] = {}
        self._workers_due = 0.0

    def reading(self) -> Attributes:
        """Return the memory attributes for a step that is ending, or none if the last reading is too recent."""
        if (now := clock.seconds()) < self._due:
            return {}
        self._due = now + min(max((now - self._born) / 100, _SOONEST), _LATEST)
        self.on_host.note(held := _held_bytes(self._process))
        return {names.HOST_MEMORY: held, names.WORKER_MEMORY: self._workers_bytes() if self._workers else None}

    def _workers_bytes(self) -> int | None:
        total = 0
        for pid, worker in list(self._workers.items()):
            try:
                total += max(_held_bytes(worker.process, is_worker=True) - worker.inherited, 0)
            except (psutil.Error, OSError):
                self._workers.pop(pid, None)
        return total or None

    def follow_workers(self, pids: list[int]) -> None:
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                self._workers[pid] = _Worker(process := psutil.Process(pid), _held_bytes(process, is_worker=True))

    def measure_workers(self) -> None:
        """Count the workers' private pages, if that is due.

        Their resident size would not do: it stays the same as a worker copies its parent's pages by reading them.
        """
        if not self._workers or (began := clock.seconds()) < self._workers_due:
            return
        for pid, worker in list(self._workers.items()):
            try:
                private = worker.process.memory_full_info().uss
                worker.inherited = _held_bytes(worker.process, is_worker=True) - private
            except (psutil.Error, OSError):
                self._workers.pop(pid, None)
        self._workers_due = began + 200 * min(clock.seconds() - began, 0.3)  # The kernel walks every page.


def _held_bytes(process: psutil.Process, *, is_worker: bool = False) -> int:
    """Return the resident memory that the kernel cannot take back, as it can the pages of a mapped data set.

    Linux counts pinned memory, and the batches that DataLoader workers hand over, as shared. Those are the trainer's.
    """
    if sys.platform == "linux":
        status = Path(f"/proc/{process.pid if is_worker else 'self'}/status").read_bytes()
        if sizes := (_PRIVATE if is_worker else _HELD).findall(status):
            return 1024 * sum(map(int, sizes))
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def host_limit(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the bytes that this process may use: the least of the host's size and the limits of its cgroups."""
    limits = [int(psutil.virtual_memory().total)]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # It has no such file, or no limit.
                    limits.append(int((cgroups / controllers / folder.relative_to("/") / name).read_text()))
    return min(limits)
