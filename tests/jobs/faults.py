"""Ways for a rank to stop."""

import ctypes
import os
import signal
import time

import torch

FAULTS = {
    "hang": lambda: time.sleep(600),
    "hold_gil": lambda: ctypes.PyDLL(None).sleep(600),
    "raise": lambda: {}["a secret prompt"],
    "oom": lambda: torch.empty(2**60, dtype=torch.uint8),
    "cuda_oom": lambda: torch.empty(2**42, dtype=torch.uint8, device="cuda"),
    "cuda_assert": lambda: torch.ones(1, device="cuda")[torch.full((1,), 5, device="cuda")].item(),
    "slow_kernel": lambda: torch.cuda._sleep(600_000_000),
    # Not at once, or the launcher may end the others before they are seen to be ahead.
    "SIGTERM": lambda: (time.sleep(1), os.kill(os.getpid(), signal.SIGTERM)),
    "SIGKILL": lambda: (time.sleep(2.5), os.kill(os.getpid(), signal.SIGKILL)),
}


def cause(fault):
    """One of FAULTS, or seconds of delay."""
    FAULTS[fault]() if fault in FAULTS else time.sleep(float(fault))
