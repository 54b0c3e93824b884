"""A plain loop may run on any thread, and other threads may run models beside it."""

import concurrent.futures

import pytest
import torch

PLAIN = ["forward", "backward", "optimizer SGD"]


@pytest.fixture
def train(traced):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())

    def train(steps):
        for _ in range(steps):
            model(torch.ones(4)).sum().backward()
            optimizer.step()

    train.model = model
    return train


def on_a_new_thread(work, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work, *arguments).result()


def test_the_loop_runs_on_another_thread_than_made_the_optimizer(traced, train):
    on_a_new_thread(train, 3)
    on_a_new_thread(train, 2)
    train(1)
    assert [step.outline for step in traced().steps()] == [PLAIN] * 6


def test_it_moves_from_a_thread_that_lives_on(traced, train):
    train(2)
    on_a_new_thread(train, 6)
    outlines = [step.outline for step in traced().steps()]
    assert outlines == [PLAIN] * 2 + [["optimizer SGD"]] + [PLAIN] * 4


def test_a_thread_that_runs_or_updates_a_model_beside_the_loop_does_not_take_its_place(traced, train):
    other = torch.optim.Adam(train.model.parameters())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(4):
            train(1)
            pool.submit(lambda: (train.model(torch.ones(4)), other.step())).result()
    assert [step.outline for step in traced().steps()] == [PLAIN] * 4
