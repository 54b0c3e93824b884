"""Jobs that stop, fail or take long before their first step or after their last. The first argument names one.

A rank that has got to where the test wants it writes its id into `at-<rank>`. It goes on once there is a file `go`.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))


def arrive():
    Path(f"draft-{RANK}").write_text(str(os.getpid()))
    Path(f"draft-{RANK}").rename(f"at-{RANK}")


def wait_for_marker():
    arrive()
    while not os.path.exists("go"):
        time.sleep(0.02)


if sys.argv[1] == "absent" and RANK == 1:
    wait_for_marker()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def train(steps=3):
    model = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def late():
    wait_for_marker() if RANK == 1 else arrive()
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()


absent = late


def raises():
    if RANK == 1:
        while not os.path.exists("go"):
            time.sleep(0.02)
        open("no such file")  # noqa: SIM115
    late()


def stale_lock():
    from torch.utils.file_baton import FileBaton

    Path("lock").touch()
    arrive()
    FileBaton("lock").wait()


def tokenize(row):
    """Take a second over each row. The first rows wait for the test, which lets the time pass."""
    if row["n"] == 0:
        arrive()
    while not os.path.exists("go") and not os.path.exists(f"row-{row['n']}"):
        time.sleep(0.005)
    Path(f"done-{row['n']}").touch()
    return row


def maps():
    import datasets

    datasets.disable_progress_bars()
    datasets.config.PBAR_REFRESH_TIME_INTERVAL = -1
    dist.init_process_group("gloo")
    datasets.Dataset.from_dict({"n": range(40)}).map(tokenize) if RANK == 0 else arrive()
    dist.barrier()
    train()
    dist.destroy_process_group()


def load_policy():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("policy")


def loads():
    load_policy()
    if "out of memory" in sys.argv:
        torch.empty(2**60, dtype=torch.int8)
    wait_for_marker()


class SlowToWrite:
    def __reduce__(self):
        wait_for_marker()
        return int, ()


def trainer():
    from tests.support import tiny

    (made := tiny.sft(Path("output"), max_steps=2)).train()
    return made


def last_save():
    made = trainer()
    if RANK == 0:
        torch.save(SlowToWrite(), "final.pt")
    else:
        arrive()
    made.accelerator.wait_for_everyone()


def leaves():
    dist.init_process_group("gloo")
    train()
    if RANK == 1:
        dist.distributed_c10d._update_default_pg = lambda group: wait_for_marker()
    dist.destroy_process_group()


def thread_at_exit():
    train()
    threading.Thread(target=lambda: threading.main_thread().join() or wait_for_marker()).start()


def child_at_exit():
    train()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,)).start()
    multiprocessing.util.Finalize(None, arrive, exitpriority=0)


def slow_exit():
    train()
    multiprocessing.util.Finalize(None, wait_for_marker, exitpriority=0)


def regroups():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    if RANK == 0:
        import otel_train

        otel_train.instrument(stacks_hz=5)
    train()
    dist.destroy_process_group()


def spawned_rank(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    train()
    dist.destroy_process_group()


def spawns():
    import datasets

    datasets.Dataset.from_dict({"n": range(4)}).map(dict, num_proc=2)
    torch.multiprocessing.start_processes(spawned_rank, (sys.argv[2],), nprocs=2, start_method="fork")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.
    globals()[sys.argv[1]]()
