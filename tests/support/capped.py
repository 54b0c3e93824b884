"""A device that runs out of memory: simulated, or a CUDA device that is given only a part of its own.

The simulated one is an allocator in C++ under torch's CPU tensors. So, as on a real device, it has the tensors that
Python never sees, and the error comes from inside an operator. It has no cache and no workspaces, and its only
fragmentation is what a job asks for.
"""

import ctypes
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule

from tests.support.processes import program, run

MIB = 2**20
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def build(folder):
    """Compile the allocator, and return the library's path."""
    library, home = Path(folder) / "capped.so", Path(torch.__file__).parent
    options = ["-shared", "-fPIC", "-std=c++20", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    subprocess.run([program("c++"), *options, Path(__file__).with_suffix(".cpp"), "-lc10", "-o", library], check=True)
    return library


class _Counts(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("cap", "allocated", "peak", "ever", "highest", "errors")),
        ("observer", _OBSERVER),
    ]


class Simulated(_DummyBackendModule):
    """A torch device module that answers CUDA's questions about memory. Its tensors stay on the CPU."""

    kind, tensors = "npu", "cpu"

    def __init__(self, library, limit, *, others=0, fragmented=0, has_observer=True):
        native = ctypes.CDLL(str(library))
        native.install()
        self._counts, self._limit, self._others = _Counts.in_dll(native, "counts"), int(limit), int(others)
        self._fragmented, self._observers = int(fragmented), []
        self._counts.cap = self._limit - self._others - self._fragmented
        self._counts.observer = self._callback = _OBSERVER(self._allocation_failed)
        torch.npu = self
        if has_observer:
            torch._C._cuda_attach_out_of_memory_observer = self._observers.append

    def _allocation_failed(self, size):
        for observer in self._observers:
            observer(0, size, self._limit, self.mem_get_info()[0])

    def at_error(self, function):
        self._observers.insert(0, lambda *_: function())

    def allocated(self):
        return self._counts.allocated

    def allocated_ever(self):
        return self._counts.ever

    def highest(self):
        return self._counts.highest

    def reset_peak_memory_stats(self):
        self._counts.peak = self._counts.allocated

    def synchronize(self):
        pass

    def get_device_properties(self, index=None):
        return SimpleNamespace(total_memory=self._limit)

    def mem_get_info(self, index=None):
        return self._counts.cap - self._counts.allocated, self._limit

    def memory_stats_as_nested_dict(self, index=None):
        counts = self._counts
        return {
            "allocated_bytes": {"all": {"current": counts.allocated, "peak": counts.peak, "allocated": counts.ever}},
            "reserved_bytes": {"all": {"current": counts.allocated + self._fragmented}},
            "num_alloc_retries": counts.errors,
            "num_ooms": counts.errors,
        }


class Cuda:
    """The real thing, with the same handles. Its limit is on top of cuBLAS's workspaces."""

    kind = tensors = "cuda"
    allocated, highest = staticmethod(torch.cuda.memory_allocated), staticmethod(torch.cuda.max_memory_allocated)

    def __init__(self, limit):
        torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min((limit + torch.cuda.memory_reserved()) / total, 1.0))

    def at_error(self, function):
        torch._C._cuda_attach_out_of_memory_observer(lambda *_: function())


def results(folder, device, cases, python=sys.executable, **variables):
    """Run these cases of `tests/jobs/on_capped.py` on the library's device or on `cuda`, and return their results."""
    # They run on the real clock, so under a budget a slow machine would give fewer steps their detail.
    run([python, "-m", "tests.jobs.on_capped", device, *cases], folder, OTEL_TRAIN_BUDGET="off", **variables)
    return {name: Result(**json.loads((folder / name / "result.json").read_text())) for name in cases}


@dataclass
class Result:
    """What happened to one case, traced. `tries` has its untraced runs, by what was changed for each."""

    fits: bool
    truths: dict
    logs: list
    report: dict
    tries: dict

    @property
    def memory(self):
        return self.report["memory"]

    @property
    def truth(self):
        return self.truths[str(self.memory["rank"])]

    @property
    def words(self):
        return " ".join(f"{finding['summary']} {finding['advice']}" for finding in self.report["findings"])

    def share(self, *kinds):
        return sum(self.memory["by_kind"][kind] for kind in kinds) / self.memory["allocated_bytes"]

    def check_advice(self):
        """All that was advised fits, and a batch of over twice the advised one does not."""
        fitted = {what: again["fits"] for what, again in self.tries.items()}
        assert fitted == {what: what not in ("over twice the batch", "batch of 1") for what in fitted}
        assert set(fitted) - {"over twice the batch", "batch of 1"}
