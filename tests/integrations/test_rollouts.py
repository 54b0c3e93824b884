"""A plain loop's calls without gradients are a rollout only if they can have produced what it trains on."""

import itertools

import pytest
import torch

from tests.support.processes import report

HELD_OUT = torch.ones(256, 3)
BATCHES = [torch.ones(8, 3) for _ in range(16)]


def refilled(buffer):
    for row in buffer:
        yield row.normal_()


def with_loss(model):
    for _ in range(16):
        torch.nn.MSELoss()(model(torch.randn(8, 3)), torch.ones(8, 2))


def on(inputs):
    return lambda model: [model(rows) for rows in inputs()]


CALLS = {
    "slices of a few rows": (on(lambda: HELD_OUT[:24].split(4)), "eval"),
    "slices of many rows": (on(lambda: HELD_OUT.split(8)), "eval"),
    "single rows": (on(lambda: HELD_OUT), "eval"),
    "copies of a few rows": (on(lambda: (rows.clone() for rows in HELD_OUT[:24].split(4))), "eval"),
    "copies that end in a short batch": (on(lambda: (rows.clone() for rows in HELD_OUT.split(10))), "eval"),
    "the same batches each time": (on(lambda: BATCHES), "eval"),
    "new batches with a loss": (with_loss, "eval"),
    "one environment": (on(lambda: (torch.randn(1, 3) for _ in range(4))), "generate"),
    "several environments": (on(lambda: (torch.randn(8, 3) for _ in range(16))), "generate"),
    "one of which ends": (on(lambda: (torch.randn(1 if n == 5 else 8, 3) for n in range(16))), "generate"),
    "rows of a buffer as they are filled": (on(lambda: refilled(torch.empty(16, 8, 3))), "generate"),
    "from a fixed start": (on(lambda: (torch.randn(8, 3) if n else BATCHES[0] for n in range(16))), "generate"),
    "one buffer of observations": (on(lambda: BATCHES[:1] * 16), "generate"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_small_calls_between_updates(traced, clock, name, mode):
    traced.start(stacks_hz=0)
    (calls, phase), model = CALLS[name], torch.nn.Linear(3, 2)
    model.register_forward_hook(lambda *_: clock.sleep(0.001 if torch.is_grad_enabled() else 0.00001))
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(40):
        if number % 10 == 0:
            model.eval()
            with mode():
                calls(model)
            model.train()
        model(torch.ones(64, 3)).sum().backward()
        optimizer.step()
    traced()
    result = report(traced.folder)
    assert {row["phase"] for row in result["phases"]} & {"eval", "generate"} == {phase}
    assert result["cycle_steps"] == 1 or phase == "generate"


def phases_of(traced, act, every=1):
    """Return the outlines of the last steps of a loop that calls `act` after each update, and their samples."""
    traced.start(stacks_hz=0)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(1, 31):
        model(torch.ones(64, 3)).sum().backward()
        optimizer.step()
        if number % every == 0:
            act(model)
    steps = traced().steps()[-12:]
    return {span.name for step in steps for span in step.children}, {
        step.attributes.get("train.samples") for step in steps
    }


@pytest.mark.parametrize(
    ("act", "every", "is_rollout"),
    [
        (lambda model: model(torch.randn(1, 3)), 1, True),
        (lambda model: [model(torch.randn(3)) for _ in range(3)], 2, True),
        (lambda model: model(torch.randn(1, 3)), 10, False),
        (lambda model: model(HELD_OUT[:1]), 1, False),
        (lambda model: model(torch.randn(4, 3)), 1, False),
        (lambda model: torch.nn.MSELoss()(model(torch.randn(1, 3)), torch.ones(1, 2)), 2, False),
    ],
    ids=["each step", "often", "rarely", "a stored row", "a small batch", "with a loss"],
)
def test_acting_that_begins_after_the_first_update(traced, act, every, is_rollout):
    names, samples = phases_of(traced, torch.no_grad()(act), every)
    assert ("generate rollout" in names, samples) == (is_rollout, {64})


def test_acting_with_gradients_that_are_never_used(traced):
    names, samples = phases_of(traced, lambda model: [model(torch.randn(1, 3)).argmax() for _ in range(5)])
    assert ("generate rollout" in names, samples) == (True, {64})


def test_rare_predictions_with_gradients_on_are_no_rollout(traced):
    names, _ = phases_of(traced, lambda model: [model(torch.randn(1, 3)).argmax() for _ in range(8)], every=6)
    assert "generate rollout" not in names


def test_single_calls_are_training_again_once_one_is_learned_from(traced):
    counter = itertools.count()

    def act(model):
        results = [model(torch.randn(1, 3)).sum() for _ in range(5)]
        if next(counter) > 10:
            results[0].backward()

    assert "generate rollout" not in phases_of(traced, act)[0]


def test_an_evaluation_row_by_row_after_each_pass_over_all_the_data(traced):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        model(HELD_OUT).sum().backward()
        optimizer.step()
        with torch.no_grad():
            for row in HELD_OUT[:5].tolist():
                model(torch.tensor([row]))
        torch.func.jacrev(model)(torch.ones(3))
    assert traced().named("generate rollout") == []


def test_single_calls_that_are_learned_from_are_no_rollout(traced):
    names, _ = phases_of(traced, lambda model: sum(model(torch.randn(1, 3)).sum() for _ in range(3)).backward())
    assert "generate rollout" not in names
