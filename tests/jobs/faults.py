"""Ways for a rank to stop. One that stops for good leaves the file `planted`, for which the test waits."""

import ctypes
import time
from pathlib import Path

import torch

from tests.jobs import sleep


def hang():
    Path("planted").touch()
    time.sleep(3600)


FAULTS = {
    "hang": hang,
    "hold_gil": lambda: ctypes.PyDLL(None).system(b"touch planted; sleep 3600"),
    "raise": lambda: {}["a secret prompt"],
    "oom": lambda: torch.empty(2**60, dtype=torch.uint8),
    "cuda_oom": lambda: torch.empty(2**42, dtype=torch.uint8, device="cuda"),
    "cuda_assert": lambda: torch.ones(1, device="cuda")[torch.full((1,), 5, device="cuda")].item(),
    "slow_kernel": lambda: torch.cuda._sleep(600_000_000),
}


def cause(fault):
    """One of FAULTS, or seconds of delay."""
    FAULTS[fault]() if fault in FAULTS else sleep(float(fault))
