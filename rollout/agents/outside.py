"""Agents that were written for an API, and reach the model through the endpoint: a function, or a program."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from numbers import Real
from typing import Any

from rollout.agents import command
from rollout.agents.config import AgentConfig
from rollout.agents.environment import Environment
from rollout.agents.trajectory import AgentError, Episode, Trajectory
from rollout.code import Code
from rollout.endpoint import Endpoint
from rollout.endpoint.server import Server
from rollout.records import Prompt
from storage.errors import InputError

Run = Callable[[Prompt, Environment | None, Endpoint, Episode], Awaitable[Any]]
"""Plays an episode, and returns its reward or None."""


class OutsideAgent:
    """Owns the server at which its episodes are played."""

    def __init__(self, config: AgentConfig, code: Code) -> None:
        if config.tools:
            raise InputError("rollout.tools: an agent that uses the endpoint sends its own tools, so leave this out")
        self._server = Server(config.endpoint_host, config.side_models)
        self._run = _function(config, code.load(config.agent)) if config.agent else _program(config, code)

    async def __call__(self, prompt: Prompt, env: Environment | None, episode: Episode) -> list[Trajectory]:
        session = None
        try:
            async with self._server.serving(episode) as (endpoint, session):
                reward = await self._run(prompt, env, endpoint, episode)
        except Exception:
            # Most agents die of a refused request, and an episode that has reached a limit is still trained.
            if session and session.limit and episode.trajectories:
                raise session.limit from None
            raise
        if not episode.trajectories:
            why = f"It got {session.refusal}" if session.refusal else "Does its client use the endpoint's URL and key?"
            raise AgentError(f"the agent ended with no reply to train on. {why}")
        reward = reward.item() if getattr(reward, "ndim", None) == 0 else reward
        if not isinstance(reward, Real | None):
            raise TypeError(
                f"an agent that uses the endpoint gives a number as its reward, or none, not {reward!r:.200}"
            )
        episode.step_rewards += [] if reward is None else [float(reward)]
        return episode.trajectories

    async def close(self) -> None:
        await self._server.close()


def _program(config: AgentConfig, code: Code) -> Run:
    return lambda prompt, env, endpoint, episode: command.run(config.command, code.home, prompt, endpoint, episode)


def _function(config: AgentConfig, function: Callable) -> Run:
    signature, is_async = inspect.signature(function), inspect.iscoroutinefunction(function)
    names = [name for name in ("prompt", "endpoint", "env") if name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(f"rollout.agent: {config.agent} can take prompt, endpoint and env, by name: {error}") from None
    if config.env and not (is_async and "env" in names):
        raise InputError(f"rollout.agent: to use rollout.env, {config.agent} should be async, and name `env`")

    def run(prompt: Prompt, env: Environment | None, endpoint: Endpoint, episode: Episode) -> Awaitable[Any]:
        offered = {"prompt": prompt, "endpoint": endpoint, "env": env}
        return episode.thread.call(partial(function, **{name: offered[name] for name in names}), samples=True)

    return run
