"""Tells a rank from the launchers and helpers around it, by how the process was started."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

import psutil

from otel_train.record import state

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "accelerate-launch")


def is_interactive() -> bool:
    """Return whether this is a notebook's kernel or a prompt, which sits idle between the user's commands."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def is_rays_worker() -> bool:
    return bool(sys.argv) and sys.argv[0].endswith("default_worker.py")


def launcher() -> psutil.Process | None:
    """Return the torchrun that has started this process. A program that merely does as torchrun does is not one."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None
        if parent is not None and any(os.path.basename(word) in _LAUNCHERS for word in parent.cmdline()[:4]):
            return parent
    return None


def parent_of_ranks() -> psutil.Process | None:
    """Return the parent, if its other children are likely to be the job's other ranks."""
    return launcher() if multiprocessing.parent_process() is None else psutil.Process().parent()


def may_be_a_helper() -> bool:
    """Return whether the process may only work for its parent, as a data worker or a reward server does.

    It may as well be a rank of `mp.spawn` or of Lightning. Joining a process group, or taking a step, settles that.
    """
    if multiprocessing.parent_process() is not None or "--multiprocessing-fork" in sys.orig_argv:
        return True
    with contextlib.suppress(OSError, psutil.Error):
        parent = psutil.Process(os.getppid())
        if "RANK" in os.environ and parent.environ().get("RANK") == os.environ["RANK"] and "python" in parent.exe():
            return True
        return state.file_of(parent.pid) is not None
    return False


def has_a_child_that_trains(pid: int | None = None) -> bool:
    """Return whether any process that the main thread has started, or that those have, is recording steps."""
    pid = pid or os.getpid()
    with contextlib.suppress(OSError, ValueError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            if ((path := state.file_of(child)) and state.read(path).ordinal) or has_a_child_that_trains(child):
                return True
    return False


def has_children() -> bool:
    """Return whether the process has started other Python programs, for which it may be waiting."""
    with contextlib.suppress(psutil.Error):
        helpers = ("multiprocessing.resource_tracker", "compile_worker")
        commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
        return any("python" in line and not any(word in line for word in helpers) for line in commands)
    return True
