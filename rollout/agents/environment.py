"""A user's environment as an agent meets it."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from rollout.agents.thread import EpisodeThread
from rollout.records import Prompt


class Environment:
    """One instance of the user's class. `reset` and `step` are always awaited; other attributes are the instance's."""

    def __init__(self, kind: Any, thread: EpisodeThread, rewards: list[float], keep: Callable[[Any], Any]) -> None:
        """`keep` gives what the agent gets of an observation."""

        async def make() -> Any:
            return kind()

        self._thread, self._rewards, self._keep = thread, rewards, keep
        # An instance is made where its methods will run, and is closed even if the episode ends while it is made.
        self._made = asyncio.create_task(thread.call(make if inspect.iscoroutinefunction(kind.step) else kind))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made.result(), name)

    async def reset(self, prompt: Prompt) -> Any:
        return await self._thread.call(self._made.result().reset, prompt, keep=self._keep)

    async def step(self, action: Any) -> tuple[Any, float | None, bool]:
        """The observation, the reward and whether the episode is over. The reward is added to the episode's."""
        observation, reward, done = await self._thread.call(self._made.result().step, action, keep=self._outcome)
        if reward is not None:
            self._rewards.append(float(reward))
        return observation, reward, done

    def _outcome(self, returned: Any) -> tuple[Any, float | None, bool]:
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise TypeError(f"step should return (observation, reward, done), not {returned!r:.200}")
        observation, reward, done = returned
        return self._keep(observation), reward, bool(done)

    async def _open(self) -> None:
        await asyncio.shield(self._made)

    async def _close(self) -> None:
        if hasattr(instance := await self._made, "close"):
            await self._thread.call(instance.close)
