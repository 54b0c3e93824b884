"""Trains with objects whose every attribute, item and operation runs a function of this file.

It prints how often each function was called, whether it got back the objects that it passed, and its final state.
"""

import collections
import gc
import hashlib
import json
import pathlib
import sys
import threading
import warnings
from collections.abc import Mapping

import torch
import transformers
import trl
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import otel_train
from tests.support import capped, tiny

STEPS = 6
calls = collections.Counter()
swapped = []


class Watchful:
    """Any look at one of these is a call."""

    def __getattribute__(self, name):
        return super().__getattribute__(name)

    def __repr__(self):
        return "watchful"

    def __hash__(self):
        return id(self)

    def __eq__(self, other):
        return self is other


class Proxy(Watchful):
    @property
    def __class__(self):
        return dict

    def __getattr__(self, name):
        raise AttributeError(name)

    def __len__(self):
        return 1


class LazyBatch(Watchful, Mapping):
    def __getitem__(self, key):
        return torch.randint(16, (4, 6))

    def __iter__(self):
        return iter(["input_ids"])

    def __len__(self):
        return 1


class Output(dict):
    def values(self):
        return super().values()

    def items(self):
        return super().items()


class Rows(list):
    def __getitem__(self, index):
        return super().__getitem__(index)

    def __iter__(self):
        return super().__iter__()


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Logging(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Noise(nn.Module):
    def forward(self, weight):
        return weight + torch.rand_like(weight)


class Attention(Watchful, nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = parametrizations.spectral_norm(nn.Linear(8, 24))
        self.proj = parametrize.register_parametrization(nn.Linear(8, 8), "weight", Noise())

    def forward(self, values):
        warnings.warn("this is shown once", stacklevel=1)
        return self.proj(
            nn.functional.softmax(nn.functional.scaled_dot_product_attention(*self.qkv(values).chunk(3, -1)))
        )


class Model(Watchful, nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(16, 8), Attention()

    config = weight = device = batch_first = in_features = hf_device_map = property(lambda self: None)

    def __getattr__(self, name):
        return super().__getattr__(name)

    def parameters(self, recurse=True):
        return super().parameters(recurse)

    def named_modules(self, *args, **kwargs):
        return super().named_modules(*args, **kwargs)

    def named_children(self):
        return super().named_children()

    def forward(self, batch, *extras):
        ids = batch if torch.is_tensor(batch) else batch["input_ids"]
        return Output(loss=self.attention(self.embedding(ids)).square().mean())


class Data(Watchful, torch.utils.data.Dataset):
    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        return torch.randint(16, (6,))


class Descent(Watchful, torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self, closure=None):
        if closure is not None:
            swapped.append(type(closure) is not Closure)
            closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * weight.grad


class Closure(Proxy):
    def __init__(self, work):
        self.work = work

    def __call__(self, *args, **kwargs):
        return self.work(*args, **kwargs)


class Policy(transformers.LlamaForCausalLM):
    def get_output_embeddings(self):
        return super().get_output_embeddings()

    @classmethod
    def can_generate(cls):
        return True

    @property
    def device(self):
        return super().device


class Trainer(trl.GRPOTrainer):
    def get_tp_size(self):
        return 1


def loops():
    for shuffle in (False, True):
        optimizer = Descent((model := Model()).parameters())
        for ids in torch.utils.data.DataLoader(Data(), batch_size=4, shuffle=shuffle):
            model(ids.as_subclass(Tagged), Proxy(), Rows([ids]))["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        with torch.no_grad():
            model(LazyBatch())
    optimizer = Descent((model := Model()).parameters())
    for _ in range(STEPS):
        with Logging(), otel_train.span("forward", attributes={"odd": Proxy(), "rows": Rows([1])}):
            optimizer.step(Closure(lambda: model(LazyBatch())["loss"].backward()))
    return model


def trainer():
    reward = Closure(tiny.length)
    reward.__name__ = "length"
    policy = Policy(tiny.model().config)
    tiny.grpo(pathlib.Path.cwd(), [reward], policy, Trainer, max_steps=4).train()
    return policy


def out_of_memory(device):
    """Catch errors in forward and in backward. Return the bytes that each has allocated or kept, and torch's peak."""
    optimizer, found, at_error = Descent((model := Model()).parameters()), [], []
    device.at_error(lambda: at_error.append(device.allocated_ever()))
    gc.disable()
    for fails_in in (None, None, "forward", "backward", None):
        try:
            outputs = model(torch.ones(4, 6, dtype=torch.long).as_subclass(Tagged), Proxy(), Rows())
            if fails_in == "forward":
                torch.empty(2**30)
            if fails_in == "backward":
                outputs["loss"].register_hook(lambda _: torch.empty(2**30))
            outputs["loss"].backward()
            optimizer.step()
        except torch.OutOfMemoryError:
            found.append(device.allocated_ever() - at_error[-1])
        del outputs
        found.append(device.memory_stats_as_nested_dict()["allocated_bytes"]["all"] | {"allocated": None})
    gc.enable()
    return found


def note(frame, event, _):
    if event == "call" and frame.f_code.co_filename == __file__:
        calls[f"{frame.f_code.co_name}:{frame.f_code.co_firstlineno}"] += 1


if __name__ == "__main__":
    torch.manual_seed(0)
    threading.setprofile(note)
    sys.setprofile(note)
    device = capped.Simulated(sys.argv[1], 2**30) if sys.argv[1:] else None
    memory = device and out_of_memory(device)
    models = () if device else (loops(), trainer())
    sys.setprofile(None)
    state = [*(weight for model in models for weight in model.state_dict().values()), torch.get_rng_state()]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state)).hexdigest()
    print(json.dumps({"calls": calls, "swapped": swapped, "state": digest, "memory": memory}))
