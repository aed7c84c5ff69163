"""Running episodes, and what a fault costs."""

import asyncio
import math
import time
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from rollout.agents import loading
from rollout.agents.config import AgentConfig
from rollout.agents.environment import Environment
from rollout.agents.guard import ADVICE, LoopGuard
from rollout.agents.thread import EpisodeThread, is_cancellation
from rollout.agents.trajectory import AgentError, Episode, LimitReached, Trajectory, is_kept_as_rendered
from rollout.chat import checks
from rollout.chat.template import Chat
from rollout.code import Code, user_traceback
from rollout.engines import Sampler
from rollout.images.given import with_marks
from rollout.limits import TimeLimit, TimeLimits
from rollout.records import Prompt, Rollout, Sampling, Schema
from rollout.text import ERROR_LENGTH, clipped, clipped_values

_SECONDS_TO_CLOSE = 60


class Episodes:
    """Plays episodes with the agent, environment and tools that a config names."""

    def __init__(self, config: AgentConfig, chat: Chat, code: Code) -> None:
        self._config, self._chat = config, chat
        self.progressed_at = time.monotonic()
        """When an episode was last being sampled."""
        self._limits = TimeLimits() if config.single_turn else LoopGuard(config.episode_timeout)
        self._agent, self._env = loading.load_agent(config, code), loading.load_env(config.env, code)
        self._tools, self._servers = loading.load_tools(config.tools, code)
        if config.tools and config.max_turns > 1:
            checks.check_tools(chat, self._tools.schemas)
        self._calls_tools = bool(config.tools) or (
            config.agent is not None and any("call_tools" in text for text in code.files.values())
        )

    def notes(self, rows_have_tools: bool) -> list[str]:
        """What to tell the user at the start: where these episodes can't follow the model's own chat template."""
        config = self._config
        has_turns = config.max_turns > 1 and bool(config.env or config.agent or config.command)
        return list(checks.notes(self._chat, has_tools=self._calls_tools or rows_have_tools, has_turns=has_turns))

    def render(self, prompt: Prompt) -> str:
        """The prompt in the chat template, with the schemas of its tools."""
        rendered = is_kept_as_rendered(prompt.messages, self._rendered(prompt))
        return self._chat.render(prompt.messages, self.schemas(prompt), rendered=rendered)

    def schemas(self, prompt: Prompt) -> list[Schema]:
        """The tools that the model is shown with `prompt`: its row's, and then the run's."""
        return self._tools.showing(prompt.tools).schemas

    def prompt_tokens(self, prompt: Prompt) -> int:
        """The length of the prompt as the model sees it, tool schemas included. Far past the context, a lower bound."""
        text = self.render(prompt)
        return self._chat.overflow(text) or len(self._chat.tokenize(text))

    async def run(self, prompt: Prompt, generator: Sampler, sampling: Sampling) -> Rollout:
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
            cache_keys=None if self._config.single_turn else {},
            images=set(prompt.images),
        )
        try:
            async with self._limits.enforce(limit):
                if self._config.single_turn:
                    rollout = await self._play(prompt, None, episode)
                else:
                    env = self._env and Environment(
                        self._env, episode.thread, episode.step_rewards, partial(self._kept, episode)
                    )
                    # A task, so that it is guarded. A group shares the prompt, which users' code may change.
                    rollout = await asyncio.create_task(self._play(deepcopy(prompt), env, episode))
        except (Exception, asyncio.CancelledError) as error:
            if is_cancellation(error):
                raise
            rollout = _failed(str(error) if isinstance(error, AgentError) else user_traceback(error), episode)
        finally:
            episode.end()
            closing_error = await self._close(env) if env is not None else None
            episode.thread.release()
        if episode.engine_failure is not None:
            raise episode.engine_failure
        if limit.timeout.expired():
            late = f"the episode took longer than rollout.episode_timeout = {limit.seconds:g} seconds"
            return _failed(_with_place(late, limit, episode.thread.stuck_at), episode)
        return _failed(closing_error, episode) if closing_error and not rollout.error else rollout

    async def close(self) -> None:
        if close := getattr(self._agent, "close", None):
            await close()

    async def _play(self, prompt: Prompt, env: Environment | None, episode: Episode) -> Rollout:
        if env is not None:
            await env._open()
        cut = False
        try:
            async with AsyncExitStack() as connections:
                for server in self._servers:
                    episode.tools = episode.tools.calling(await connections.enter_async_context(server.connect()))
                returned = await self._agent(prompt, env, episode)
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

    def _kept(self, episode: Episode, observation: Any) -> Any:
        """The built-in agent only shows an observation to the model. A user's agent may need the whole."""
        if self._config.agent:
            return observation
        return clipped_values(with_marks(observation, episode.images.add), self._chat.max_characters)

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


def _failed(error: str, episode: Episode) -> Rollout:
    error = episode.output + error
    return Rollout([], error=clipped(error.replace(episode.secret, "***") if episode.secret else error, ERROR_LENGTH))


def _with_place(late: str, limit: TimeLimit, stuck_at: str = "") -> str:
    """The message `late`, below the stack of the user's call that took the time if that is known."""
    if limit.blocks and limit.blocked_at:
        return f"{limit.blocked_at}{late}: it blocked the event loop for {limit.blocked_seconds:.1f} s. {ADVICE}"
    return stuck_at + late
