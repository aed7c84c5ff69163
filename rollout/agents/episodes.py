"""Running episodes: the built-in agent, the checks on users' code, and what a fault costs."""

import asyncio
import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from rollout.agents.config import AgentConfig
from rollout.agents.environment import Environment
from rollout.agents.tools import Tools
from rollout.agents.trajectory import Episode, LimitReached, Trajectory, is_cancellation
from rollout.chat.template import Chat
from rollout.code import Code, user_traceback
from rollout.engines import Generator
from rollout.records import Message, Prompt, Rollout, Sampling
from storage.errors import InputError

_SECONDS_TO_CLOSE = 60


async def builtin_agent(prompt: Prompt, env: Environment | None, start: Callable[..., Trajectory]) -> Trajectory:
    """A reply with tool calls goes to the tools, any other to the environment. With neither, there is one turn."""
    trajectory = start(prompt.messages if env is None else _opening(prompt.messages, await env.reset(prompt)))
    while True:
        reply = await trajectory.generate()
        if await trajectory.call_tools():
            continue
        if env is None:
            return trajectory
        observation, _, done = await env.step(reply)
        if done:
            return trajectory
        trajectory.messages += _as_messages(observation)


class Episodes:
    """Plays episodes with the agent, environment and tools that a config names."""

    def __init__(self, config: AgentConfig, chat: Chat, code: Code) -> None:
        self._config, self._chat = config, chat
        self._agent = builtin_agent if config.agent is None else _load_agent(config.agent, code)
        self._env = None if config.env is None else _load_env(config.env, code)
        try:
            self._tools = Tools(map(code.load, config.tools))
        except TypeError as error:
            raise InputError(f"rollout.tools: {error}") from None

    def prompt_tokens(self, prompt: Prompt) -> int:
        """The length of the prompt as the model sees it, tool schemas included."""
        return len(self._chat.encode(prompt.messages, self._tools.schemas))

    async def run(self, prompt: Prompt, generator: Generator, sampling: Sampling) -> Rollout:
        """Play one episode. Only the generator's failure and cancellation are raised.

        A single-turn episode does not yield before it reaches the generator, so requests keep the episodes' order.
        """
        episode = Episode(self._chat, generator, sampling, self._config.max_turns, self._tools)
        env = self._env and Environment(self._env, episode.thread, episode.step_rewards)
        seconds = self._config.episode_timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                # The prompt is shared by a group, and users' code may change what it is given.
                rollout = await self._play(prompt if self._config.single_turn else deepcopy(prompt), env, episode)
        except (Exception, asyncio.CancelledError) as error:
            if is_cancellation(error):
                raise
            rollout = Rollout([], error=user_traceback(error))
        finally:
            episode.over = True
            closing_error = await _close(env, min(seconds, _SECONDS_TO_CLOSE)) if env is not None else None
            episode.thread.release()
        if episode.engine_failure is not None:
            raise episode.engine_failure
        if deadline.expired():
            return Rollout([], error=f"the episode took longer than rollout.episode_timeout = {seconds:g} seconds")
        return Rollout([], error=closing_error) if closing_error and not rollout.error else rollout

    async def _play(self, prompt: Prompt, env: Environment | None, episode: Episode) -> Rollout:
        if env is not None:
            await env._open()
        cut = False
        try:
            returned = await episode.thread.call(self._agent, prompt, env, episode.start)
        except LimitReached:
            returned, cut = episode.trajectories, True
            if not any(trajectory._segments for trajectory in returned):
                raise
        kept = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
        if not all(isinstance(one, Trajectory) and one in episode.trajectories for one in kept):
            raise TypeError(
                f"an agent should return what start() gave, a list of those, or None, not {returned!r:.200}"
            )
        kept = list(dict.fromkeys(kept))
        segments = [segment for trajectory in kept for segment in trajectory._segments]
        if cut:
            segments[-1].finish_reason = "length"
        rewards = [*episode.step_rewards, *(float(one.reward) for one in kept if one.reward is not None)]
        if not math.isfinite(sum(rewards)):
            raise ValueError(f"rewards should be finite numbers, not {rewards!r:.200}")
        return Rollout(segments, sum(rewards) if rewards and segments else None)


async def _close(env: Environment, seconds: float) -> str | None:
    """Close `env`, and say what went wrong if anything did. One that is slow to close goes on in the background."""

    async def close() -> str | None:
        try:
            await env._close()
        except Exception as error:
            return user_traceback(error)
        return None

    done, _ = await asyncio.wait([asyncio.create_task(close())], timeout=seconds)
    return done.pop().result() if done else f"the environment did not close within {seconds:g} seconds"


def _opening(messages: list[Message], observation: Any) -> list[Message]:
    if observation is None:
        return messages
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not isinstance(observation, str):
        return _as_messages(observation)
    if not users:
        return messages + _as_messages(observation)
    # Many templates refuse two messages of the user's in a row.
    last = users[-1]
    joined = {"role": "user", "content": f"{messages[last]['content']}\n\n{observation}"}
    return [*messages[:last], joined, *messages[last + 1 :]]


def _as_messages(observation: Any) -> list[Message]:
    if not isinstance(observation, str | list):
        raise TypeError(f"an observation should be text or a list of messages, not {observation!r:.200}")
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else observation


def _load_agent(spec: str, code: Code) -> Callable:
    agent = code.load(spec)
    if not (inspect.iscoroutinefunction(agent) and _takes(agent, 3)):
        raise InputError(f"rollout.agent: {spec} should be written as `async def name(prompt, env, start)`")
    return agent


def _load_env(spec: str, code: Code) -> Any:
    kind = code.load(spec)
    if not (inspect.isclass(kind) and _takes(kind, 0)):
        raise InputError(f"rollout.env: {spec} should be a class that is made with no arguments")
    for method, argument in (("reset", "prompt"), ("step", "reply")):
        if not _takes(getattr(kind, method, None), 2):
            raise InputError(f"rollout.env: {spec} should have a method `{method}(self, {argument})`")
    return kind


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
