"""Steps, tokens and samples in loops that have no single `optimizer.step()`, or call their models in other ways."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from otel_train import span
from tests.support.processes import report


def network(inputs=4):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, 4))


def step_in_backward(weights):
    optimizers = {weight: torch.optim.SGD([weight]) for weight in weights}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)


@pytest.mark.parametrize("budget", ["off", "0.001%"])
@pytest.mark.parametrize("beside_an_ordinary_one", [False, True])
def test_an_optimizer_for_each_weight(traced, clock, budget, beside_an_ordinary_one):
    traced.start(budget=budget, stacks_hz=0)
    model = network()
    model.register_forward_hook(lambda *_: clock.sleep(0.01))
    step_in_backward(model[0].parameters() if beside_an_ordinary_one else model.parameters())
    optimizer = torch.optim.SGD(model[2].parameters()) if beside_an_ordinary_one else None
    for rows in DataLoader(torch.ones(120, 4), batch_size=2):
        model(rows).sum().backward()
        if optimizer:
            optimizer.step()
    steps = traced().steps()
    assert report(traced.folder)["steps"] == 60
    assert steps[1].outline == ["data", "forward", "backward"] + ["optimizer SGD"] * beside_an_ordinary_one


def subtract(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def subtract_unseen(model):
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.1)


@pytest.mark.parametrize("accumulates", [1, 2])
@pytest.mark.parametrize("zeroes", ["first", "before backward", "in place"])
@pytest.mark.parametrize("update", [subtract, subtract_unseen])
def test_updates_by_hand(traced, update, zeroes, accumulates):
    def train():
        model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))
        for _ in range(5):
            for micro_batch in range(accumulates):
                if not micro_batch and zeroes != "before backward":
                    model.zero_grad(set_to_none=zeroes == "first")
                loss = model(torch.ones(3, 7, dtype=torch.long)).sum()
                if not micro_batch and zeroes == "before backward":
                    model.zero_grad()
                loss.backward()
            update(model)

    train()
    steps = traced().steps()
    assert [step.outline for step in steps[1:]] == [["forward", "backward"] * accumulates] * 4
    assert [step["train.tokens.real"] for step in steps[1:]] == [21 * accumulates] * 4


@pytest.mark.parametrize("update", [subtract, subtract_unseen])
def test_passes_for_an_attack_are_part_of_the_step(traced, update):
    model = network()
    for _ in range(5):
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(2, 4, requires_grad=True)).sum().backward()
        update(model)
    assert [len(step.find("backward")) for step in traced().steps()] == [3] * 5


def test_backward_passes_that_change_nothing_are_no_steps(traced, warnings):
    model = network()
    for _ in range(4):
        model.zero_grad()
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
    assert traced().steps() == []
    assert "No step was seen" in warnings()[0]


def test_a_trial_pass_before_the_optimizer_is_made_is_no_step(traced):
    model = network()
    model(torch.ones(2, 4)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    steps = traced().steps()
    assert [(step["train.step"], step.outline) for step in steps] == [
        (number, ["forward", "backward", "optimizer SGD"]) for number in (1, 2, 3)
    ]


@pytest.mark.parametrize("name", ["tokens", "idx", "src"])
def test_tokens_under_another_name(traced, name):
    class Model(nn.Sequential):
        def forward(self, **inputs):
            return super().forward(inputs[name])

    model = Model(nn.Embedding(16, 8), nn.Linear(8, 16))
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.ones(3, 7, dtype=torch.long)
    for _ in range(2):
        model(targets=ids[:, :1], segment_ids=ids[:1], **{name: ids}).sum().backward()
        optimizer.step()
    assert [step["train.tokens.real"] for step in traced().steps()] == [21, 21]


@pytest.mark.parametrize("inputs", [{"edge_index": (2, 50)}, {"categories": (3, 2)}, {"ids": (3, 7), "mask": (3, 7)}])
def test_other_whole_numbers_are_no_tokens(traced, inputs):
    class Model(nn.Sequential):
        def forward(self, **given):
            return super().forward(next(iter(given.values())))

    optimizer = torch.optim.SGD((model := Model(nn.Embedding(16, 8), nn.Linear(8, 16))).parameters())
    model(**{name: torch.ones(shape, dtype=torch.long) for name, shape in inputs.items()}).sum().backward()
    optimizer.step()
    assert "train.tokens.real" not in traced().steps()[0]


def test_a_model_inside_a_span_with_attributes_is_counted_as_work(traced):
    model, judge = network(), nn.Linear(4, 64).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        loss = model(torch.ones(3, 4)).sum()
        with span("reward", "judge", attributes={"train.reward.weight": 1.0}):
            judge(torch.ones(3, 4))
        loss.backward()
        optimizer.step()
    assert traced().steps()[-1].one("reward judge")["train.flops"] == 2 * 3 * 4 * 64


def gan(maker, critic, rows, updates):
    critic(rows).sum().backward()
    critic((made := maker(torch.randn_like(rows))).detach()).sum().backward()
    updates[1].step()
    critic(made).sum().backward()
    updates[0].step()


def accumulates(encoder, head, rows, updates):
    for half in rows.chunk(2):
        head(encoder(half)).sum().backward()
    for optimizer in updates:
        optimizer.step()


def two_views(encoder, head, rows, updates):
    head(encoder(rows) - encoder(-rows)).sum().backward()
    for optimizer in updates:
        optimizer.step()


def two_views_at_once(encoder, head, rows, updates):
    two_views(encoder, head, torch.cat([rows, -rows]), updates)


def episode(policy, value, rows, updates):
    value(torch.cat([policy(row.clone()) for row in rows.split(1)])).sum().backward()
    for optimizer in updates:
        optimizer.step()


@pytest.mark.parametrize(
    ("loop", "loads", "samples"),
    [
        (gan, True, 8),
        (gan, False, 8),
        (accumulates, False, 8),
        (accumulates, True, None),  # It could as well have run one batch twice.
        (two_views, True, 8),
        (two_views_at_once, True, None),
        (episode, False, None),
    ],
)
def test_samples_are_a_batch_of_data_or_absent(traced, loop, loads, samples):
    models, data = (network(), network()), torch.ones(24, 4)
    updates = [torch.optim.SGD(model.parameters()) for model in models]
    for rows in DataLoader(data, batch_size=8) if loads else data.split(8):
        loop(*models, rows, updates)
    steps = traced().steps()
    assert [step.attributes.get("train.samples") for step in steps] == [samples] * 3
