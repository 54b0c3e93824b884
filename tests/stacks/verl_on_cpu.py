"""Loaded into each verl process. It makes the CPU its device, and puts `verl_server` in the place of vLLM."""

import contextlib
import functools
import importlib
import os
import sys

import torch
from verl.plugin import platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

from tests.jobs import sleep

sys.modules["trl"] = None  # verl uses TRL if it finds one, and fails on the main environment's, which is too new.


class Memoryless:
    """torch.cpu, with zero for each question about memory."""

    def mem_get_info(self):
        return 0, 0

    def get_device_name(self):
        return "CPU"

    def __getattr__(self, name):
        return getattr(torch.cpu, name) if name.startswith("_") else getattr(torch.cpu, name, lambda *_, **__: 0)


class OnCpu(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = Memoryless()


for method, answer in {
    **dict.fromkeys(("set_device", "synchronize", "set_allocator_settings", "empty_cache")),
    "is_available": True,
    "current_device": "cpu",
    "communication_backend_name": "gloo",
    "nvtx_range": contextlib.nullcontext(),
}.items():
    setattr(OnCpu, method, lambda *_, answer=answer, **__: answer)
platform.set_platform(OnCpu())
os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_ENGINE_VENDOR="nvidia")  # Its FSDP engine is filed under these.


def forced(function, **fixed):
    return lambda *args, **kwargs: function(*args, **kwargs | fixed)


def set_up_trainer():
    from transformers import LlamaForCausalLM
    from verl.workers.engine.fsdp import transformer_impl
    from verl.workers.rollout import base

    torch.distributed.init_process_group = forced(torch.distributed.init_process_group, backend="gloo")
    transformer_impl.CPUOffloadPolicy = forced(transformer_impl.CPUOffloadPolicy, pin_memory=False)
    base._ROLLOUT_REGISTRY["stand_in", "async"] = "tests.stacks.verl_server.Client"
    forward = LlamaForCausalLM.forward

    @functools.wraps(forward)
    def slow_on_rank_1(*args, **kwargs):
        if torch.is_grad_enabled() and os.environ["RANK"] == "1" and "DELAYS" in os.environ:
            sleep(0.5)
        return forward(*args, **kwargs)

    LlamaForCausalLM.forward = slow_on_rank_1


if "RANK" in os.environ:
    set_up_trainer()
importlib.import_module("verl.workers.rollout.replica").RolloutReplicaRegistry.register(
    "stand_in", lambda: importlib.import_module("tests.stacks.verl_server").Replica
)
