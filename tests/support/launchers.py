"""Ways to start a job: on several ranks, and in the side environments that `make test-all` builds."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.processes import PATH, ROOT, free_port, missing, run, started

ENGINES = ROOT / ".venv-engines/bin"
ENGINES_ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": 1,
    "TORCH_COMPILE_DISABLE": 1,
    "DS_ACCELERATOR": "cpu",
    "PATH": f"{ENGINES}{os.pathsep}{os.environ['PATH']}",
}


def engine(program):
    path = ENGINES / program
    return path if path.exists() else missing("vLLM and DeepSpeed are not installed: run `make test-all`")


def stacks_python():
    path = ROOT / ".venv-stacks/bin/python"
    return path if path.exists() else missing("Ray, verl and the other stacks are not installed: run `make test-all`")


def launcher(ranks, *options, python=sys.executable):
    """Return the start of a torchrun command."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


def by_srun(folder, job, each):
    """Run the job as Slurm would, with a dictionary of further variables for each rank."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_NTASKS": len(each)}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started([sys.executable, *job], folder, f"{rank}.log", SLURM_PROCID=rank, **shared, **own)
            )
            for rank, own in enumerate(each)
        ]
        assert [process.wait() for process in ranks] == [0] * len(each)


def by_deepspeed(folder, stage, **variables):
    options = ["--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    job = ["--module", "tests.jobs.with_deepspeed", "alone", stage]
    run([engine("deepspeed"), *options, *job], folder, OTEL_TRAIN=1, **ENGINES_ON_CPU, **variables)


def on_older_trl(folder, version, **variables):
    if not (overlay := ROOT / f".venv-trl-{version}").exists():
        missing("older TRL is not installed: run `make test-all`")
    run([*launcher(2), "-m", "tests.jobs.old_trl", version], folder, PYTHONPATH=f"{PATH}:{overlay}", **variables)


def offline(folder, module, *arguments, **variables):
    """Run a module of tests/stacks that starts Ray, with no way out of this machine."""
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], check=False).returncode:
        pytest.skip("Ray is started only in namespaces of its own, which this user may not make")
    command = [ROOT / "tests/stacks/offline", stacks_python(), "-m", f"tests.stacks.{module}", *arguments]
    return run(command, folder, **variables)


@contextlib.contextmanager
def two_nccl_nodes(folder, job, **settings):
    """NCCL lets ranks share a device only if it takes them for two hosts, and it then joins them by sockets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_RAS_ENABLE": 0}
    shared |= {"MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_RANK": 0} | settings
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started([sys.executable, "-m", *job], folder, f"{rank}.log", RANK=rank, NCCL_HOSTID=rank, **shared)
            )
            for rank in range(2)
        ]


def over_nccl(folder, job, **settings):
    """Run the job to its end on two ranks, and return the folder of its runs."""
    with two_nccl_nodes(folder, job, **settings) as ranks:
        for rank in ranks:
            assert rank.wait() == 0, rank.log.read_text()[-6000:]
            assert "otel-train: warning" not in rank.log.read_text()
    return folder / "otel-train-runs"
