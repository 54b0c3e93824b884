"""RL on Ray: a generator, reward tasks and two DDP trainers. The arguments are the cluster and a function here."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import ray

from otel_train import span, step
from otel_train.record import state
from tests.jobs import sleep
from tests.stacks import require_offline
from tests.support import clocks, spans
from tests.support.processes import until


@ray.remote(num_cpus=0)
class Generator:
    def sample(self):
        sleep(0.2)
        return [1.0, 2.0]

    def stick(self, folder):
        (folder / "planted").touch()
        time.sleep(3600)

    def die(self, signal_number):
        os.kill(os.getpid(), signal_number)
        time.sleep(3600)


@ray.remote(num_cpus=1)
def judge(value, **options):
    assert not options
    sleep(0.6)
    return value


def update(model, optimizer, value):
    import torch

    model(torch.full((2, 4), value)).sum().backward()
    optimizer.step()


@ray.remote(num_cpus=0)
class Learner:
    def __init__(self, rank, port):
        import torch

        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters())

    def learn(self, values):
        for value in values:
            update(self.model, self.optimizer, value)


def train(around_step, port, between_steps=lambda actors: None):
    generator, learners = Generator.remote(), [Learner.remote(rank, port) for rank in range(2)]
    ray.get([learner.__ray_ready__.remote() for learner in learners])
    for number in range(5):
        with around_step():
            values = ray.get(generator.sample.remote())
            scores = ray.get([judge.remote(value) for value in values])
            ray.get([learner.learn.remote(scores) for learner in learners])
        if number == 2:
            between_steps([generator, *learners])
    return [generator, *learners]


def pids_of(actors):
    return ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors])


def let_time_pass(seconds, pids=()):
    if isinstance(clocks.current, clocks.ManualClock):
        clocks.current.advance(seconds, pids)


def runs_folder():
    return Path(os.environ.get("OTEL_TRAIN_DIR", "otel-train-runs"))


def marked():
    Path("variables.json").write_text(json.dumps(ray.get_runtime_context().runtime_env["env_vars"]))
    actors = train(step, 29701)
    # The workers that ran the tasks cannot be asked to write what they have. Ray gives them half a second.
    until(lambda: let_time_pass(0.2) or len(spans.read(runs_folder()).named("call judge")) == 10)
    for actor in actors:
        ray.kill(actor)


def unmarked():
    """Its actors are idle for longer than the hang threshold. One gets SIGTERM, and the rest end with the driver."""
    actors = train(contextlib.nullcontext, 29702, lambda actors: let_time_pass(400, pids_of(actors)))
    (generator,) = map(psutil.Process, pids_of(actors[:1]))
    generator.terminate()
    generator.wait()
    return actors[1:]


@ray.remote(num_cpus=0)
class Scorer:
    def work(self):
        with span("generate"):
            sleep(0.2)


def misnamed():
    """Its actor has the name of a reward, and generates."""
    actor = Scorer.remote()
    for _ in range(5):
        with step():
            ray.get(actor.work.remote())
    ray.kill(actor)


def fail_in_third_step(call):
    generator = Generator.remote()
    ray.get(generator.__ray_ready__.remote())
    for number in (1, 2, 3):
        with step():
            call(generator) if number == 3 else ray.get(generator.sample.remote())


def dies():
    fail_in_third_step(lambda generator: ray.get(generator.die.remote(signal.SIGKILL)))


def terminated():
    fail_in_third_step(lambda generator: ray.get(generator.die.remote(signal.SIGTERM)))


def stuck():
    def give_up_after_a_hang(pids):
        until(Path("planted").exists)
        until(lambda: any("wait Generator.stick" in state.read(path).open for path in runs_folder().glob("*/*.state")))
        let_time_pass(400, pids)
        let_time_pass(5, pids)  # The actor's own clock is a little ahead, and its hang must come before the end.
        clocks.current.skip_waits()  # At the exit, the stuck actor will not answer.
        os.kill(os.getpid(), signal.SIGINT)

    def wait_in_vain(generator):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=give_up_after_a_hang, args=[pids_of([generator])]).start()
        ray.get(generator.stick.remote(Path.cwd()))

    fail_in_third_step(wait_in_vain)


def ray_train():
    from ray.train import RunConfig, ScalingConfig, report
    from ray.train.torch import TorchTrainer, prepare_model

    def loop():
        import torch

        model = prepare_model(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            update(model, optimizer, 1.0)
        report({})

    TorchTrainer(
        loop, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=os.getcwd())
    ).fit()


if __name__ == "__main__":
    require_offline()
    ray.init(sys.argv[1], _node_ip_address="127.0.0.1")
    kept = globals()[sys.argv[2]]()
