"""Jobs that fill a device. Each takes its device, its batch size and the changes that we may advise.

Each tells `held` what it holds, so that the kinds' true sizes come from the job and not from a census.
"""

import random
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate.utils import find_executable_batch_size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from tests.support import tiny

held = SimpleNamespace(models=[], optimizers=[])


def language_model(device, kind="llama", attention="sdpa", changes=(), **shape):
    sizes = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 256} if kind == "llama" else {"attn_pdrop": 0.0}
    config = AutoConfig.for_model(kind, **sizes | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0} | shape)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).train()
    if "checkpointing" in changes:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in changes})
    held.models.append(model)
    return model


def optimizer_for(model, changes=(), kind=torch.optim.AdamW):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if "smaller_optimizer" in changes:
        held.optimizers.append(torch.optim.Adafactor(weights))
    else:
        held.optimizers.append(kind(weights, **{"fused" if "fused_optimizer" in changes else "foreach": True}))
    return held.optimizers[-1]


def loss_in_chunks(model, ids):
    def of_chunk(hidden, wanted):
        return cross_entropy(model.lm_head(hidden), wanted, reduction="sum")

    hidden, wanted = model.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    chunks = zip(hidden.chunk(8), wanted.chunk(8), strict=True)
    return sum(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks) / len(wanted)


def tokens(device, batch, changes=(), length=128, steps=3, accumulate=1, wrap=None, **model):
    """A language model in a plain loop."""
    bare = language_model(device, changes=changes, **model)
    model = wrap(bare) if wrap else bare
    optimizer = optimizer_for(model, changes)
    for _ in range(steps):
        for _ in range(accumulate):
            ids = torch.randint(100, (batch, length), device=device)
            with torch.autocast(device, torch.bfloat16, enabled="autocast" in changes):
                loss = loss_in_chunks(bare, ids) if "fused_loss" in changes else model(ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def with_adapters(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def with_fsdp(model):
    mesh = init_device_mesh(model.device.type, (torch.distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def zero(device, batch, changes=(), stage=2, length=128):
    """DeepSpeed's ZeRO. The batch of step 3 is longer than the others."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to build.
    buckets = {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": batch, "zero_optimization": buckets}
    model = language_model(device, hidden_size=128, intermediate_size=512)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)
    for step in range(1, 5):
        ids = torch.randint(100, (batch, length if step == 3 else 16), device=device)
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()


def beside_vllm(device, batch, changes=(), cache_mib=64):
    """An engine in the same process generates, and keeps its KV cache while the model trains."""
    from vllm import LLM, SamplingParams

    tiny.saved("model", hidden_size=128)
    options = {"max_model_len": 128, "max_num_seqs": 8, "gpu_memory_utilization": 0.1}
    engine = LLM("model", enforce_eager=True, dtype="float32", kv_cache_memory_bytes=int(cache_mib * 2**20), **options)
    engine.generate(["a b c"], SamplingParams(max_tokens=4))
    tokens(device, batch, changes)


def trainer(device, batch, changes=(), evaluates=0, **options):
    """Transformers' Trainer. It `evaluates` with a batch of that size."""
    model = language_model(device, num_hidden_layers=8, **options.pop("model", {}))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (3 * max(batch, evaluates), 128)).tolist()]
    options |= {"per_device_eval_batch_size": evaluates, "eval_strategy": "steps", "eval_steps": 2} if evaluates else {}
    arguments = TrainingArguments(
        str(Path("output")),
        max_steps=3,
        per_device_train_batch_size=batch,
        gradient_checkpointing="checkpointing" in changes,
        use_cpu=device == "cpu",
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        **options,
    )
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, optimizers=(optimizer_for(model), None)).train()


def evaluation(device, batch, changes=()):
    trainer(device, 1, changes, evaluates=batch, model={"vocab_size": 2003})


def long_sample(device, batch, changes=(), length=900, **model):
    """One sample in step 12 is ten times as long as the others."""
    model = language_model(device, changes=changes, **{"num_hidden_layers": 2} | model)
    optimizer, chance = optimizer_for(model), random.Random(0)
    for step in range(1, 14):
        lengths = [length if step == 12 and not row else chance.randint(24, 96) for row in range(batch)]
        ids = nn.utils.rnn.pad_sequence([torch.randint(1, 100, (n,)) for n in lengths], batch_first=True).to(device)
        model(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def perceptron(device, batch, changes=(), width=1024, layers=8, activation=nn.GELU, kind=torch.optim.AdamW):
    model = nn.Sequential(*(layer for _ in range(layers) for layer in (nn.Linear(width, width), activation())))
    held.models.append(model.to(device))
    optimizer = optimizer_for(model, changes, kind)
    for _ in range(3):
        loss = model(torch.randn(batch, width, device=device)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.first_norm = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.second, self.second_norm = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        inner = self.first_norm(self.first(images)).relu()
        return (self.second_norm(self.second(inner)) + self.shortcut(images)).relu()


def images(device, batch, changes=(), enlarges=False):
    blocks = [Residual(*sizes) for sizes in ((8, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32))]
    blocks += [nn.Upsample(scale_factor=8), nn.Conv2d(32, 32, 1), nn.GELU()] if enlarges else []
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    held.models.append(model.to(device))
    optimizer = optimizer_for(model)
    for _ in range(3):
        guesses = model(torch.randn(batch, 3, 32, 32, device=device))
        cross_entropy(guesses, torch.zeros(batch, dtype=torch.long, device=device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def keeps_outputs(device, batch, changes=(), batches=80):
    """After step 4, an evaluation keeps every batch's scores."""
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 64, 1)).to(device)
    held.models.append(model)
    optimizer = optimizer_for(model)
    for step in range(1, 6):
        model(torch.randn(batch, 1, 32, 32, device=device)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 4:
            validate(model, DataLoader(torch.randn(batches * batch, 1, 32, 32), batch), device, changes)


@torch.no_grad()
def validate(model, loader, device, changes):
    model.eval()
    all_scores = []
    for pictures in loader:
        scores = model(pictures.to(device))
        all_scores.append(scores.mean() if "stop_keeping" in changes else scores)
    model.train()


class Statistics:
    def __init__(self):
        self.features = []


def leaking(device, batch, changes=(), keeps="features", steps=60):
    """Each step leaves something behind: its features, its graph, an array, or a record with a field."""
    model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 1)).to(device)
    held.models.append(model)
    optimizer, statistics, running_total, replay = optimizer_for(model), Statistics(), 0, {}
    for step in range(steps):
        inputs = torch.randn(batch, 16, device=device)
        loss, features = model(inputs).pow(2).mean(), model[:2](inputs + 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if "stop_keeping" in changes:
            running_total += features.mean().item()
        elif keeps == "graph":
            running_total += features.mean()
        elif keeps == "records":
            replay[f"secret {step}"] = SimpleNamespace(seen=features.detach()[step:].clone())
        else:
            statistics.features.append(features.detach().numpy() * 2 if keeps == "arrays" else features.detach())


def rollout(device, batch, changes=()):
    model = language_model(device, use_cache=True)
    optimizer = optimizer_for(model)
    for step in range(2):
        ids = torch.randint(1, 100, (batch if step else 1, 8), device=device)
        model.generate(ids, attention_mask=ids > 0, min_new_tokens=120, max_new_tokens=120, pad_token_id=0)
        model(ids[:1], labels=ids[:1]).loss.backward()
        optimizer.step()


def retries(device, batch, changes=()):
    """Accelerate's finder lowers the batch size until a training gets through."""

    @find_executable_batch_size(starting_batch_size=batch)
    def train(size):
        held.models.clear()
        held.optimizers.clear()
        tokens(device, size, steps=6)
        return size

    return train()
