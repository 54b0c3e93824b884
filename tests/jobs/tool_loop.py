"""An AsyncGRPO rollout loop that calls tools, which an untrained model would never ask for."""

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop


def add():
    return 3


async def fetch():
    raise TimeoutError


class ToolLoop(AsyncRolloutLoop):
    async def generate_one(self, *args, **kwargs):
        tools = {"add": add, "fetch": fetch}
        _, _, failures = await self._execute_tool_calls([{"function": {"name": name}} for name in tools], tools)
        assert failures == 1
        return await super().generate_one(*args, **kwargs)
