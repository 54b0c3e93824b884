"""Loops of other shapes for `on_capped.py`, in which the obvious verdict on memory would be wrong."""

import contextlib
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.jobs.memory import held, language_model, loss_in_chunks, optimizer_for
from tests.support import tiny


def network(device, inputs=16, width=128, outputs=16, depth=4):
    hidden = (layer for _ in range(depth) for layer in (nn.GELU(), nn.Linear(width, width)))
    held.models.append(
        nn.Sequential(nn.Linear(inputs, width), *hidden, nn.GELU(), nn.Linear(width, outputs)).to(device)
    )
    return held.models[-1]


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def holds_the_latest_output(device, batch, changes=()):
    model = language_model(device, vocab_size=2003, num_hidden_layers=1)
    optimizer, ids = optimizer_for(model), torch.randint(100, (2, 32), device=device)
    for _ in range(3):
        update(optimizer, model(ids, labels=ids).loss)
    model.eval()
    with torch.no_grad():
        for length in (30, 70, 50, 110, 128):
            ids = torch.randint(100, (batch, length), device=device)
            outputs = model(ids, labels=ids)
    return outputs.loss.item()


def curriculum(device, batch, changes=(), steps=40):
    model = language_model(device, vocab_size=2003, num_hidden_layers=1)
    optimizer = optimizer_for(model)
    for step in range(steps):
        ids = torch.randint(100, (batch, 16 + 4 * step), device=device)
        if "fused_loss" in changes:
            update(optimizer, loss_in_chunks(model, ids))
        else:
            outputs = model(ids, labels=ids)
            update(optimizer, outputs.loss)


def teacher(device, batch, changes=(), long_step=0):
    wise, student = language_model(device).eval().requires_grad_(False), language_model(device)
    optimizer = optimizer_for(student)
    for step in range(4):
        ids = torch.randint(100, (batch, 256 if step == long_step else 4), device=device)
        with torch.no_grad():
            wanted = wise(ids).logits
        update(optimizer, (student(ids).logits - wanted).square().mean())


def two_views(device, batch, changes=()):
    optimizer = optimizer_for(model := network(device, depth=6))
    for _ in range(3):
        inputs = torch.randn(batch, 16, device=device)
        update(optimizer, (model(inputs) - model(-inputs)).square().mean())


def unrolled(device, batch, changes=()):
    held.models.append(cell := nn.LSTMCell(16, 128).to(device))
    optimizer, state = optimizer_for(cell), None
    for inputs in torch.randn(100, batch, 16, device=device):
        state = cell(inputs, state)
    update(optimizer, state[0].square().mean())


def perceptual_loss(device, batch, changes=()):
    model, judge = network(device), network(device, width=256, depth=8).requires_grad_(False)
    optimizer = optimizer_for(model)
    for _ in range(3):
        update(optimizer, judge(model(torch.randn(batch, 16, device=device))).square().mean())


def gradient_penalty(device, batch, changes=()):
    optimizer = optimizer_for(model := network(device, outputs=1))
    with torch.no_grad():
        first_row = model[0].weight[0]  # Once the weight is updated, torch refuses to give this view's `grad_fn`.
    for _ in range(3):
        scores = model(inputs := torch.randn(batch, 16, device=device, requires_grad=True))
        (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
        update(optimizer, scores.mean() + (slope.norm(dim=1) - 1).square().mean())
    return len(first_row)


def skips_large_batches(device, batch, changes=()):
    optimizer = optimizer_for(model := network(device))
    for step in range(14):
        with contextlib.suppress(torch.OutOfMemoryError):
            update(optimizer, model(torch.randn(batch * (100 if step % 3 == 2 else 1), 16, device=device)).sum())


def contrastive(device, batch, changes=()):
    optimizer = optimizer_for(model := network(device, width=32, depth=1))
    for _ in range(4):
        codes = model(torch.randn(batch, 16, device=device))
        update(optimizer, cross_entropy(codes @ codes.T, torch.arange(batch, device=device)))


def preferences(device, batch, changes=()):
    """TRL's DPO, with two rows for each sample and a loss that scores tiles of the vocabulary."""
    import trl
    from datasets import Dataset

    policy, reference = (language_model(device, vocab_size=33000, hidden_size=16, intermediate_size=1024) for _ in "ab")
    rows = [
        {"prompt": tiny.text(n, 4), "chosen": tiny.text(n, 16), "rejected": tiny.text(n + 1, 16)} for n in range(96)
    ]
    options = {"max_steps": 2, "gradient_checkpointing": False, "per_device_train_batch_size": batch}
    config = trl.DPOConfig(str(Path("output")), **tiny.QUIET | options)
    trl.DPOTrainer(policy, reference, config, None, Dataset.from_list(rows), processing_class=tiny.tokenizer()).train()
