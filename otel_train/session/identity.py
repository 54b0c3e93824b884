"""Finds which run and rank this process is. Ranks agree on ids with no message, and never wait for one another."""

import contextlib
import hashlib
import itertools
import os
import platform
import secrets
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from otel_train import names
from otel_train.clock import timestamp
from otel_train.faults import contained
from otel_train.record import layout, state
from otel_train.record.process import Process
from otel_train.record.spans import Attributes
from otel_train.version import __version__

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "peft", "deepspeed", "lightning", "vllm", "ray", "verl")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_TURNS_KEPT = 8
# One launch has several runs if its script switches tracing off and on again.
_runs: Counter[object] = Counter()


def surroundings() -> Attributes:
    """Return attributes for the scheduler's job, the devices that it gave, and the versions of the libraries."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions |= {"python": platform.python_version(), "otel_train": __version__}
    attributes = {names.LIBRARY_PREFIX + name: str(version) for name, version in versions.items() if version}
    if job := _first(_JOB_VARIABLES):
        attributes[names.JOB_ID] = job
    if devices := _first(_DEVICE_VARIABLES):
        attributes[names.VISIBLE_DEVICES] = devices
    return attributes


def _first(variables: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not hasattr(distributed, "group") or not distributed.is_initialized():
        return None  # It may be half imported, or this build of torch has no process groups.
    return distributed.group.WORLD


def position() -> tuple[int, int]:
    """Return this process's rank and the world size, from its process group or else from the launcher's variables."""
    if (group := _process_group()) is not None:
        return group.rank(), group.size()
    for pair in _RANK_VARIABLES:
        rank, size = (os.environ.get(variable, "") for variable in pair)
        if rank.isdigit() and size.isdigit():
            return int(rank), int(size)
    return 0, 1


def is_settled() -> bool:
    """Return False while a distributed job has yet to make the process group through which its ranks agree."""
    return _process_group() is not None or position()[1] == 1


def group_place() -> tuple[str, int, int] | None:
    """Return a name for this process's process group, its rank there and the group's size, or None outside any.

    The name tells apart the process groups of a job that has several.
    """
    rank, world_size = position()
    if world_size == 1:
        return None
    address = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    name = hashlib.blake2b(address.encode(), digest_size=3).hexdigest()
    if "RANK" not in os.environ:
        name = _agree("otel_train/group", secrets.token_hex(3)) or name
    return name, rank, world_size


def awaits_group(given: tuple[int, int] | None) -> bool:
    """Return whether the launch's id will come from a process group that is not there yet.

    `given` is the rank and the world size with which the process is joining one, if it is.
    """
    return not has_group() and ((given or position())[1] > 1 or "TORCHELASTIC_RUN_ID" in os.environ)


def has_group() -> bool:
    return _process_group() is not None


def provisional(run_id: str | None, born: int, given: tuple[int, int] | None, root: Path | None) -> Process:
    """Return who this process is until it has a process group, so that ranks which never get one share a record.

    One shell may launch twice with nothing to tell the launches apart, so an id that an earlier one left is skipped.
    """
    rank, world_size = given or position()
    for nth in itertools.chain([_runs[rank, world_size, run_id] + 1], itertools.count(-1, -1)):
        process = _process(rank, world_size, run_id, _from_launcher(run_id, nth), born)
        if root is None or not _is_left_over(root / process.run, process):
            break
    return process


def _is_left_over(folder: Path, process: Process) -> bool:
    for path in folder.glob(f"*{layout.STATE}"):
        with contextlib.suppress(OSError, ValueError):
            found = state.read(path)
            if found.process.attempt == process.attempt and not found.alive and found.seen_time < process.born:
                return True
    return False


def resolve(run_id: str | None, born: int, guess: Process | None = None) -> Process:
    """Return who this process is, with a launch id on which the ranks agree.

    `guess` is what this returned before there was a process group. It is kept unless another rank has proposed first.
    """
    rank, world_size = position()
    if guess is not None and (guess.rank, guess.world_size) != (rank, world_size):
        guess = None
    launch = guess.launch if guess else f"{timestamp()}-{secrets.token_hex(3)}"
    if world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        if guess is None:
            _runs[rank, world_size, run_id] += 1
        nth = _runs[rank, world_size, run_id]
        launch = _agree(f"otel_train/{run_id}/{nth}", launch) or _from_launcher(run_id, nth)
    return _process(rank, world_size, run_id, launch, born)


def give_back(process: Process, run_id: str | None) -> None:
    """Undo `resolve` for a run that is withdrawn, so that this rank's next is the one that the others are in."""
    key = process.rank, process.world_size, run_id
    _runs[key] = max(_runs[key] - 1, 0)


def _process(rank: int, world_size: int, run_id: str | None, launch: str, born: int) -> Process:
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return Process(
        rank,
        run_id or launch,
        launch,
        world_size=world_size,
        restart=int(restart) if restart.isdecimal() else 0,
        host=socket.gethostname(),
        pid=os.getpid(),
        born=born,
    )


def _agree(key: str, proposal: str) -> str | None:
    """Return the first proposal that any rank has made for this key, or None if the ranks cannot be asked."""
    with contained("Agreeing with the other ranks"):
        if (group := _process_group()) is not None:
            # The first writer wins, and everybody gets its value back.
            return str(_store_of(group).compare_set(key, "", proposal).decode())
    return None


def _store_of(group: Any) -> Any:
    from torch.distributed.distributed_c10d import _get_default_store

    return group.get_group_store() if hasattr(group, "get_group_store") else _get_default_store()


def agree_in_turn(topic: str, turn: int, proposal: str) -> str:
    """Return the first proposal that any rank has made for this turn. Old turns are deleted from the store."""
    if (group := _process_group()) is None or group.size() == 1:
        return proposal
    if group.rank() == 0 and turn > _TURNS_KEPT:
        with contained("Tidying the process group's store"):
            _store_of(group).delete_key(f"{topic}/{turn - _TURNS_KEPT}")
    return _agree(f"{topic}/{turn}", proposal) or proposal


def _from_launcher(run_id: str | None, nth: int) -> str:
    """Return a launch id made of what the launcher gives to all the ranks of this launch, and to no others."""
    get = os.environ.get
    if job := _first(_JOB_VARIABLES):
        shared = [job, get("SLURM_STEP_ID"), get("SLURM_RESTART_COUNT")]
    elif (rendezvous := get("TORCHELASTIC_RUN_ID", "none")) != "none":
        shared = [rendezvous]
    elif run_id and get("LOCAL_WORLD_SIZE") != get("WORLD_SIZE"):
        shared = [run_id]
    else:
        # One node: the ranks have one parent. Its start time tells it from an earlier holder of its pid.
        stat = Path(f"/proc/{os.getppid()}/stat")
        started = stat.read_text().rpartition(")")[2].split()[19] if stat.exists() else None
        shared = [socket.gethostname(), str(os.getppid()), started, get("MASTER_PORT")]
    return f"{job or 'job'}-{hashlib.blake2b(repr((shared, nth)).encode(), digest_size=5).hexdigest()}"
