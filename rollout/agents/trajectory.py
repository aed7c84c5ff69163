"""A conversation with the model, kept as the token ids that the model saw and sampled."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from rollout.agents.guard import guarded_by
from rollout.agents.thread import EpisodeThread, is_cancellation
from rollout.agents.tools import Tools
from rollout.chat import reasoning
from rollout.engines import LISTENER, Generator
from rollout.limits import TimeLimit
from rollout.records import Completion, FinishReason, Message, Sampling, Segment, derive_seed
from rollout.text import clipped_values
from storage.errors import InputError

if TYPE_CHECKING:
    from rollout.chat.template import Chat


class LimitReached(Exception):
    """A trajectory has used up `max_turns` or the model's context. Uncaught, it ends the episode as `length`."""


@dataclass
class Episode:
    """What the trajectories of one episode share."""

    chat: "Chat"
    generator: Generator
    sampling: Sampling
    max_turns: int
    tools: Tools
    rendered: str | None
    """The prompt's text, if it has met the chat template already."""
    limit: TimeLimit
    thread: EpisodeThread
    progressed: Callable[[], None]
    """Called whenever the generator is seen to work on this episode."""
    trajectories: list["Trajectory"] = field(default_factory=list)
    step_rewards: list[float] = field(default_factory=list)
    engine_failure: BaseException | None = None
    over: bool = False

    def start(self, messages: list[Message], tools: Iterable[Callable] | None = None) -> "Trajectory":
        """Begin a trajectory from a copy of `messages`, with the run's tools unless others are given."""
        self.trajectories.append(Trajectory(self, self.copy(messages), self.tools if tools is None else Tools(tools)))
        return self.trajectories[-1]

    def copy(self, messages: list[Message]) -> list[Message]:
        """`messages` as JSON values that can be rendered, sent to a reward and stored."""
        match json.loads(json.dumps(clipped_values(messages, self.chat.max_characters))):
            case [_, *_] as copy if all(isinstance(one, dict) and "role" in one for one in copy):
                return copy
        raise TypeError(f"messages should be a list of dicts with a role and a content, not {messages!r:.200}")

    def end(self) -> None:
        """Refuse further samples, and let go of the trajectories, which as a cycle would keep their text."""
        self.over, self.trajectories = True, []

    async def sample(self, ids: list[int], seed: int) -> Completion:
        if self.over:
            raise RuntimeError("the episode is over")
        room = min(self.sampling.max_new_tokens, self.chat.context_length - len(ids))
        sampling = replace(self.sampling, max_new_tokens=room, seed=seed, stop_ids=self.chat.stop_ids)
        try:
            with self._listening(), guarded_by(None):  # The engine's tasks serve every episode.
                return await self.generator.generate(ids, sampling)
        except (Exception, asyncio.CancelledError) as error:
            if not is_cancellation(error):
                self.engine_failure = error  # Kept, because the agent may catch it.
            raise

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Have the generator say when the request that is made here is queued."""

        def hear(is_queued: bool) -> None:
            request.set_queued(is_queued)
            if not is_queued:
                self.progressed()

        with self.limit.activity() as request:
            before = LISTENER.get()
            LISTENER.set(hear)
            try:
                yield
            finally:
                LISTENER.set(before)


class _Opened(NamedTuple):
    """A reply that began inside a thought, which its own text does not show."""

    opening: str
    reply: str


class Trajectory:
    """One conversation. Change `messages` as you like between replies, and set `reward` if you have one."""

    def __init__(self, episode: Episode, messages: list[Message], tools: Tools) -> None:
        self.messages = messages
        self.reward: float | None = None
        self._episode, self._tools, self._index = episode, tools, len(episode.trajectories)
        self._segments: list[Segment] = []
        self._turns = 0
        self._text = ""  # What the last segment spells, without its final stop token.
        self._stop: tuple[int, ...] = ()  # That token, if it has one.
        self._opened: dict[int, _Opened] = {}  # By the index of the message.

    @property
    def finish_reason(self) -> FinishReason | None:
        """`stop` if the model ended its last reply, `length` if a limit did, and None before the first."""
        return self._segments[-1].finish_reason if self._segments else None

    async def generate(self) -> str:
        """Sample a reply, add it to `messages` and return its text. A last message of the assistant's is continued."""
        chat, turn, messages = self._episode.chat, self._turns, self._episode.copy(self.messages)
        self._check_turns()
        # A template that knows nothing of thoughts got the opening from an earlier message, and still has it there.
        whole = [self._whole(messages, index) for index in range(len(messages))] if chat.dialect.marks else messages
        rendered = is_kept_as_rendered(messages, self._episode.rendered)
        text = chat.render(whole, self._tools.schemas, rendered=rendered, any_text=True)
        earlier, added = self._context(text)
        ids = [*(earlier.token_ids if earlier else ()), *added]
        self._check_context(len(ids))
        sampled = await self._episode.sample(ids, derive_seed(self._episode.sampling.seed, self._index, turn))
        if turn != self._turns:
            raise RuntimeError("a trajectory takes one reply at a time; start another to sample side by side")

        self._stop = tuple(sampled.token_ids[-1:]) if sampled.token_ids[-1] in chat.stop_ids else ()
        reply = chat.decode(sampled.token_ids[: len(sampled.token_ids) - len(self._stop)])
        self._turns, self._text = turn + 1, text + reply
        if messages[-1]["role"] != "assistant" or not messages[-1].get("content"):
            self._note_opening(len(messages) - (messages[-1]["role"] == "assistant"), text, reply)
        for conversation in (messages, self.messages):
            _add_reply(conversation, reply, text)
        if earlier is None:
            earlier = Segment([], [], [], chat.shown(text), "", [], "length")
            self._segments.append(earlier)
        earlier.token_ids = ids + sampled.token_ids
        earlier.logprobs += [0.0] * len(added) + sampled.logprobs
        earlier.versions += [-1] * len(added) + sampled.versions
        earlier.completion = (chat.shown(text) + reply)[len(earlier.prompt) :]
        earlier.messages, earlier.finish_reason = messages, sampled.finish_reason
        return reply

    async def call_tools(self) -> bool:
        """Run the tool calls of the last reply in order, and add their results to `messages`. False if it has none."""
        chat, last = self._episode.chat, self._whole(self.messages, len(self.messages) - 1)
        if not self._tools.schemas or last["role"] != "assistant":
            return False
        calls = chat.dialect.reader.read(last["content"], self._tools.schemas).calls
        if not self._tools.can_answer(calls):
            return False
        for call in calls:
            self._check_turns()  # A result that the model will never read is not worth a call.
            result = await self._tools.answer(call, self._episode.thread, chat.max_characters, chat.dialect.example)
            self.messages.append(result)
        return True

    def _note_opening(self, index: int, prompt: str, reply: str) -> None:
        opening = reasoning.opening(prompt)
        # A model that ends its turn and never the thought has skipped thinking: what it wrote is its answer.
        has_skipped = bool(self._stop) and reasoning.is_only_thought(opening + reply)
        if opening and not has_skipped and not reply.lstrip().startswith(opening.strip()):
            self._opened[index] = _Opened(opening, reply)
        else:
            self._opened.pop(index, None)

    def _whole(self, messages: list[Message], index: int) -> Message:
        """The message at `index`, with the start of its thought if the prompt held that."""
        message, opened = messages[index], self._opened.get(index)
        text = message.get("content") if message["role"] == "assistant" else None
        if opened and isinstance(text, str) and text.startswith(opened.reply):
            return message | {"content": opened.opening + text}
        return message

    def _context(self, text: str) -> tuple[Segment | None, tuple[int, ...]]:
        """The segment that `text` goes on from and the ids to add to it, or no segment and all the ids."""
        chat = self._episode.chat
        self._check_context(chat.overflow(text))
        if self._segments and text.startswith(self._text):
            added = chat.tokenize(text[len(self._text) :], continues=True)
            if added[: len(self._stop)] == self._stop:
                return self._segments[-1], added[len(self._stop) :]
        return None, chat.tokenize(text)

    def _check_turns(self) -> None:
        if self._turns >= self._episode.max_turns:
            self._cut(f"the model has given rollout.max_turns = {self._turns} replies")

    def _check_context(self, tokens: int) -> None:
        if tokens >= (limit := self._episode.chat.context_length):
            self._cut(f"the messages leave no room for a reply in the model's context of {limit} tokens")

    def _cut(self, reason: str) -> None:
        if self._segments:
            self._segments[-1].finish_reason = "length"
        raise LimitReached(reason)


def is_kept_as_rendered(messages: list[Message], rendered: str | None) -> bool:
    """Whether `messages` begin with the prompt `rendered`. Any other text stays text, whatever it spells."""
    asked = (message.get("content") for message in messages[:2] if message["role"] == "user")
    if rendered is None or not any(isinstance(text, str) and text.startswith(rendered) for text in asked):
        return False
    if messages[0].get("content") != rendered:
        raise InputError(
            "the prompt is already rendered in the chat template's markers, so nothing can be added to it, such as a "
            "system prompt or an environment's first observation; give the prompt as plain text or as messages"
        )
    return True


def _add_reply(messages: list[Message], reply: str, rendered: str) -> None:
    # Tool calls stay in the content as they were written: parsed and rendered again, they would not match their ids.
    last = messages.pop() if messages[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
    # Templates may trim.
    begun = last["content"] if rendered.endswith(last["content"].lstrip()) else last["content"].rstrip()
    messages.append({**last, "content": begun + reply})
