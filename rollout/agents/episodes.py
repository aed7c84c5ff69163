"""Running episodes: the built-in agent, the checks on users' code, and what a fault costs."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rollout.agents.config import AgentConfig
from rollout.agents.environment import Environment
from rollout.agents.guard import ADVICE, LoopGuard
from rollout.agents.thread import EpisodeThread, is_cancellation
from rollout.agents.tools import Tools
from rollout.agents.trajectory import Episode, LimitReached, Trajectory, is_kept_as_rendered
from rollout.chat import checks
from rollout.chat.template import Chat
from rollout.code import Code, user_traceback
from rollout.engines import Generator
from rollout.limits import TimeLimit, TimeLimits
from rollout.records import Message, Prompt, Rollout, Sampling
from rollout.text import ERROR_LENGTH, clipped, clipped_values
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
        self.progressed_at = time.monotonic()
        """When an episode was last being sampled."""
        self._limits = TimeLimits() if config.single_turn else LoopGuard(config.episode_timeout)
        self._agent = builtin_agent if config.agent is None else _load_agent(config.agent, code)
        self._env = None if config.env is None else _load_env(config.env, code)
        try:
            self._tools = Tools(map(code.load, config.tools))
        except TypeError as error:
            raise InputError(f"rollout.tools: {error}") from None
        if config.tools and config.max_turns > 1:
            checks.check_tools(chat, self._tools.schemas)
        self._calls_tools = bool(config.tools) or (
            config.agent is not None and any("call_tools" in text for text in code.files.values())
        )

    def notes(self, rows_have_tools: bool) -> list[str]:
        """What to tell the user at the start: where these episodes can't follow the model's own chat template."""
        config = self._config
        has_turns = config.max_turns > 1 and bool(config.env or config.agent)
        return list(checks.notes(self._chat, has_tools=self._calls_tools or rows_have_tools, has_turns=has_turns))

    def render(self, prompt: Prompt) -> str:
        """The prompt in the chat template, with the schemas of its tools."""
        rendered = is_kept_as_rendered(prompt.messages, self._rendered(prompt))
        return self._chat.render(prompt.messages, self._tools.showing(prompt.tools).schemas, rendered=rendered)

    def prompt_tokens(self, prompt: Prompt) -> int:
        """The length of the prompt as the model sees it, tool schemas included. Far past the context, a lower bound."""
        text = self.render(prompt)
        return self._chat.overflow(text) or len(self._chat.tokenize(text))

    async def run(self, prompt: Prompt, generator: Generator, sampling: Sampling) -> Rollout:
        """Play one episode. Only the generator's failure and cancellation are raised.

        A single-turn episode does not yield before it reaches the generator, so requests keep the episodes' order.
        """
        sampling, tools = replace(sampling, stop=tuple(self._config.stop)), self._tools.showing(prompt.tools)
        limit, env = TimeLimit(self._config.episode_timeout), None
        episode = Episode(
            chat=self._chat,
            generator=generator,
            sampling=sampling,
            max_turns=self._config.max_turns,
            tools=tools,
            rendered=self._rendered(prompt),
            limit=limit,
            thread=EpisodeThread(limit),
            progressed=self._note_progress,
        )
        try:
            async with self._limits.enforce(limit):
                if self._config.single_turn:
                    rollout = await self._play(prompt, None, episode)
                else:
                    env = self._env and Environment(self._env, episode.thread, episode.step_rewards, self._kept)
                    # A task, so that it is guarded. A group shares the prompt, which users' code may change.
                    rollout = await asyncio.create_task(self._play(deepcopy(prompt), env, episode))
        except (Exception, asyncio.CancelledError) as error:
            if is_cancellation(error):
                raise
            rollout = _failed(user_traceback(error))
        finally:
            episode.end()
            closing_error = await self._close(env) if env is not None else None
            episode.thread.release()
        if episode.engine_failure is not None:
            raise episode.engine_failure
        if limit.timeout.expired():
            late = f"the episode took longer than rollout.episode_timeout = {limit.seconds:g} seconds"
            return _failed(_with_place(late, limit, episode.thread.stuck_at))
        return _failed(closing_error) if closing_error and not rollout.error else rollout

    async def _play(self, prompt: Prompt, env: Environment | None, episode: Episode) -> Rollout:
        if env is not None:
            await env._open()
        cut = False
        try:
            returned = await episode.thread.call(self._agent, prompt, env, episode.start)
        except (LimitReached, ExceptionGroup) as error:
            # A task group wraps what its tasks raise.
            if isinstance(error, ExceptionGroup) and error.split(LimitReached)[1]:
                raise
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
        return Rollout(segments, sum(rewards) if rewards and segments else None, cut=cut)

    def _note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    def _rendered(self, prompt: Prompt) -> str | None:
        asked = next((message["content"] for message in prompt.messages[:2] if message["role"] == "user"), "")
        return asked if self._chat.is_rendered(asked) else None

    def _kept(self, observation: Any) -> Any:
        """The built-in agent only shows an observation to the model. A user's agent may need the whole."""
        return observation if self._config.agent else clipped_values(observation, self._chat.max_characters)

    async def _close(self, env: Environment) -> str | None:
        """Close `env`, and say what went wrong if anything did. One that is slow goes on in the background."""

        async def close() -> str | None:
            try:
                await env._close()
            except (Exception, asyncio.CancelledError) as error:
                return user_traceback(error)
            return None

        limit = TimeLimit(min(self._config.episode_timeout, _SECONDS_TO_CLOSE))
        try:
            async with self._limits.enforce(limit):
                return await asyncio.shield(close())
        except TimeoutError:
            return _with_place(f"the environment did not close within {limit.seconds:g} seconds", limit)


def _failed(error: str) -> Rollout:
    return Rollout([], error=clipped(error, ERROR_LENGTH))


def _with_place(late: str, limit: TimeLimit, stuck_at: str = "") -> str:
    """The message `late`, below the stack of the user's call that took the time if that is known."""
    if limit.blocks and limit.blocked_at:
        return f"{limit.blocked_at}{late}: it blocked the event loop for {limit.blocked_seconds:.1f} s. {ADVICE}"
    return stuck_at + late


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
