"""An exception's message is kept only if torch itself raised it."""

import asyncio
import concurrent.futures
import multiprocessing

import pytest
import torch

from otel_train import span
from tests.support import spans

WORDS = "CUDA error: the secret prompt"


def fail():
    raise RuntimeError(WORDS)


def awaited_from_a_pool():
    async def ask(pool):
        await asyncio.get_running_loop().run_in_executor(pool, fail)

    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        asyncio.run(ask(pool))


def taken_from_a_future():
    async def ask():
        future = asyncio.get_running_loop().create_future()
        future.set_exception(RuntimeError(WORDS))
        future.result()

    asyncio.run(ask())


def given_torchs_type():
    raise torch.OutOfMemoryError(WORDS)


def given_to_torch_to_raise():
    torch._check(False, lambda: WORDS)


def passed_on_by_a_loader():
    next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: fail())))


def quoted_by_torch():
    torch.device("the secret prompt")


@pytest.mark.parametrize(
    "cause",
    [
        *(awaited_from_a_pool, taken_from_a_future, given_torchs_type),
        *(given_to_torch_to_raise, passed_on_by_a_loader, quoted_by_torch),
    ],
)
def test_a_message_that_may_be_the_users_is_left_out(traced, cause):
    with pytest.raises(RuntimeError, match="secret"), span("reward"):
        cause()
    assert traced().one("reward").failed
    assert not any(b"secret" in path.read_bytes() for path in traced.folder.glob("*/*"))


def by_a_method():
    torch.ones(1).expand(2**59).clone()


def by_an_operator():
    return torch.ones(1).expand(2**59) + 1


def inside_torchs_python():
    torch.nn.Linear(2**30, 2**29)


@pytest.mark.parametrize("cause", [by_a_method, by_an_operator, inside_torchs_python])
def test_torchs_own_is_kept(traced, cause):
    with pytest.raises(RuntimeError), span("forward"):
        cause()
    assert "can't allocate memory" in spans.attributes(traced().one("forward").raw["events"][0])["exception.message"]
