"""Rewards for ms-swift. `Judge` is slow, and `Remote` is async and never has a score."""

import asyncio

from swift.rewards import ORM, AsyncORM, orms

from tests.jobs import sleep


class Brevity(ORM):
    def __call__(self, completions, **_):
        return [-len(text) / 100 for text in completions]


class Judge(ORM):
    def __call__(self, completions, **_):
        sleep(0.4)
        return [float(index % 2) for index in range(len(completions))]


class Remote(AsyncORM):
    async def __call__(self, completions, **_):
        await asyncio.sleep(0)
        return [None] * len(completions)


orms.update(brevity=Brevity, judge=Judge, remote=Remote)
