"""Models on the CPU that lose their time in one class or function. `fixed` takes the cause out."""

import gc

import torch
import transformers
from torch import nn

from tests.jobs import by_name, run_each, with_twins

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def train(model, loss_of, steps=40):
    gc.collect()
    gc.freeze()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def language_model(config, length, checkpoints=False, **options):
    model = transformers.AutoModelForCausalLM.from_config(config(vocab_size=128, use_cache=False, **SIZES), **options)
    if checkpoints:
        model.gradient_checkpointing_enable()
    ids = torch.arange(length)[None] % 128
    train(model.train(), lambda model: model(ids, labels=ids).loss)


def llama(**sizes):
    return transformers.LlamaConfig(intermediate_size=192, **sizes)


def experts_one_by_one(fixed):
    def mixtral(**sizes):
        return transformers.MixtralConfig(intermediate_size=96, num_local_experts=48, **sizes)

    language_model(mixtral, 256, experts_implementation="grouped_mm" if fixed else "eager")


def eager_attention(fixed):
    language_model(llama, 700, attn_implementation="sdpa" if fixed else "eager")


def eager_attention_on_short_sequences():
    language_model(llama, 48, attn_implementation="eager")


def checkpointed():
    language_model(llama, 512, checkpoints=True)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.feed = inner, nn.Sequential(nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 32))

    def forward(self, x):
        return x + self.feed(self.inner(x))


def around_each(make, batch):
    train(nn.Sequential(nn.Linear(32, 32), Around(make()), Around(make())), lambda model: model(batch).square().mean())


def a_loop_over_time(fixed):
    class RunningMean(nn.Module):
        def forward(self, x):
            if fixed:
                return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
            means = [x[:, 0] * 0]
            for count, row in enumerate(x.unbind(1), 1):
                means.append(means[-1] + (row - means[-1]) / count)
            return torch.stack(means[1:], 1)

    around_each(RunningMean, torch.ones(2, 400, 32))


def a_dense_gradient(fixed):
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.zeros(80_000, 32))

        def forward(self, x):
            for first in range(16):
                rows = torch.arange(first, first + x.shape[1])
                x = x + (nn.functional.embedding(rows, self.codes, sparse=True) if fixed else self.codes[rows])
            return x

    around_each(Codebook, torch.ones(16, 64, 32))


def a_loss_that_indexes(fixed):
    rows = torch.arange(48).view(24, 2)

    def margin_of(scores):
        pairs = scores[rows].unbind() if fixed else [scores[pair] for pair in rows]
        return sum(pair.diff(dim=0).square().sum() for pair in pairs)

    def loss_of(model):
        scores = model(batch)
        return margin_of(scores) + scores[:1].sum()

    batch = torch.ones(2000, 8)
    train(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 600)), loss_of, steps=120)


if __name__ == "__main__":
    planted = experts_one_by_one, eager_attention, a_loop_over_time, a_dense_gradient, a_loss_that_indexes
    run_each(with_twins(*planted) | by_name(eager_attention_on_short_sequences, checkpointed))
