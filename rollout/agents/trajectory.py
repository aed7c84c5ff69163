"""A conversation with the model, kept as the token ids that the model saw and sampled."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from rollout.agents.guard import guarded_by
from rollout.agents.thread import EpisodeThread, is_cancellation
from rollout.agents.tools import Tools
from rollout.chat import reasoning
from rollout.engines import LISTENER, Sampler
from rollout.images.given import with_marks
from rollout.images.ids import images_in
from rollout.limits import TimeLimit
from rollout.records import CacheKey, Completion, FinishReason, Message, Sampling, Segment, SegmentReason, derive_seed
from rollout.text import clipped_values
from storage.errors import InputError
from storage.images import Image

if TYPE_CHECKING:
    from rollout.chat.template import Chat


class LimitReached(Exception):
    """A trajectory has used up `max_turns` or the model's context. Uncaught, it ends the episode as `length`."""

    _tokens: int | None = None
    """How many the messages have at least, if it is the context that is full."""


class AgentError(Exception):
    """An episode has failed in a way of which our own traceback would say nothing."""


@dataclass
class Episode:
    """What the trajectories of one episode share."""

    chat: "Chat"
    generator: Sampler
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
    numbers: Iterator[int] = field(default_factory=itertools.count)
    """For its trajectories."""
    cache_keys: dict[int, CacheKey] | None = None
    """By trajectory. None if each has only one turn."""
    secret: str = ""
    """Its key to the endpoint, which no error may show."""
    output: str = ""
    """What its program has printed, to be kept if it fails."""
    images: set[Image] = field(default_factory=set)
    """Those that it has been given. Their marks mean something only while they are held."""

    def start(self, messages: list[Message], tools: Iterable[Callable] | None = None) -> "Trajectory":
        """Begin a trajectory from a copy of `messages`, with the run's tools unless others are given."""
        self.trajectories.append(Trajectory(self, self.copy(messages), self.tools if tools is None else Tools(tools)))
        return self.trajectories[-1]

    def copy(self, messages: list[Message]) -> list[Message]:
        """`messages` as JSON values that can be rendered, sent to a reward and stored."""
        match json.loads(json.dumps(clipped_values(with_marks(messages, self.images.add), self.chat.max_characters))):
            case [_, *_] as copy if all(isinstance(one, dict) and "role" in one for one in copy):
                return copy
        raise TypeError(f"messages should be a list of dicts with a role and a content, not {messages!r:.200}")

    def end(self) -> None:
        """Refuse further samples, and let go of the trajectories, which as a cycle would keep their text."""
        self.over, self.trajectories, self.cache_keys = True, [], None

    async def sample(
        self, ids: list[int], trajectory: int, turn: int, max_tokens: int | None, stop: tuple[str, ...]
    ) -> Completion:
        """`max_tokens` and `stop` can only end the reply sooner than the run's settings would."""
        if self.over:
            raise RuntimeError("the episode is over")
        room = min(self.sampling.max_new_tokens, self.chat.context_length - len(ids))
        sampling = replace(
            self.sampling,
            max_new_tokens=min(room, max_tokens or room),
            seed=derive_seed(self.sampling.seed, trajectory, turn),
            stop_ids=self.chat.stop_ids,
            stop=self.sampling.stop + stop,
            cache_key=None if self.cache_keys is None else self.cache_keys.setdefault(trajectory, CacheKey()),
            images=images_in(ids) if self.images else (),
        )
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


class Turn(NamedTuple):
    sampled: str
    """The text of the sampled tokens, without a stop token."""
    prompt_tokens: int
    completion_tokens: int


class Trajectory:
    """One conversation. Change `messages` as you like between replies, and set `reward` if you have one."""

    def __init__(self, episode: Episode, messages: list[Message], tools: Tools) -> None:
        self.messages = messages
        self.reward: float | None = None
        self._episode, self._tools, self._index = episode, tools, next(episode.numbers)
        self._reason: SegmentReason = "conversation" if self._index else "start"
        self._segments: list[Segment] = []
        self._turns = 0
        self._text = ""  # What the last segment spells, without its final stop token.
        self._stop: tuple[int, ...] = ()  # That token, if it has one.
        self._reply_at = 0  # Where in that text the last reply begins.
        self._schemas = tools.schemas  # Those that the last reply was shown.
        self._opened: dict[int, _Opened] = {}  # By the index of the message.

    @property
    def finish_reason(self) -> FinishReason | None:
        """`stop` if the model ended its last reply, `length` if a limit did, and None before the first."""
        return self._segments[-1].finish_reason if self._segments else None

    async def generate(self) -> str:
        """Sample a reply, add it to `messages` and return its text. A last message of the assistant's is continued."""
        return (await self._take_turn()).sampled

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
            result = await self._tools.answer(
                call, self._episode.thread, chat.max_characters, chat.dialect.example, self._episode.images.add
            )
            self.messages.append(result)
        return True

    async def _take_turn(self, max_tokens: int | None = None, stop: tuple[str, ...] = (), begin: str = "") -> Turn:
        """`begin` is written for the model, at the start of its answer."""
        chat, turn, messages = self._episode.chat, self._turns, self._episode.copy(self.messages)
        self._check_turns()
        # A template that knows nothing of thoughts got the opening from an earlier message, and still has it there.
        whole = [self._whole(messages, index) for index in range(len(messages))] if chat.dialect.marks else messages
        rendered = is_kept_as_rendered(messages, self._episode.rendered)
        text = chat.render(whole, self._tools.schemas, rendered=rendered, any_text=True)
        begin = begin and reasoning.closing(text) + begin
        earlier, added, shown = self._context(text + begin)
        ids = [*(earlier.token_ids if earlier else ()), *added]
        self._check_context(len(ids))
        self._episode.images.update(images_in(added))
        sampled = await self._episode.sample(ids, self._index, turn, max_tokens, stop)
        if turn != self._turns:
            raise RuntimeError("a trajectory takes one reply at a time; start another to sample side by side")

        self._stop = tuple(sampled.token_ids[-1:]) if sampled.token_ids[-1] in chat.stop_ids else ()
        written = chat.decode(sampled.token_ids[: len(sampled.token_ids) - len(self._stop)])
        if earlier is None:
            earlier, shown = Segment([], [], [], shown, "", [], "length", self._why_new(messages)), ""
            self._segments.append(earlier)
        reply, self._schemas = begin + written, self._tools.schemas
        self._turns, self._text, self._reply_at = turn + 1, text + reply, len(text)
        if messages[-1]["role"] != "assistant" or not messages[-1].get("content"):
            self._note_opening(len(messages) - (messages[-1]["role"] == "assistant"), text, reply)
        for conversation in (messages, self.messages):
            _add_reply(conversation, reply, text)
        earlier.token_ids = ids + sampled.token_ids
        if self._episode.images:
            earlier.images, earlier.image_token = images_in(ids), chat.images.token
        earlier.logprobs += [0.0] * len(added) + sampled.logprobs
        earlier.versions += [-1] * len(added) + sampled.versions
        earlier.completion += shown + written
        earlier.messages, earlier.finish_reason, earlier.tools = messages, sampled.finish_reason, self._schemas
        return Turn(written, len(ids), len(sampled.token_ids))

    def _why_new(self, messages: list[Message]) -> SegmentReason:
        if not self._segments:
            return self._reason
        if messages[: len(before := self._segments[-1].messages)] != before:
            return "edit"
        return "template" if self._tools.schemas == self._schemas else "tools"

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

    def _context(self, text: str) -> tuple[Segment | None, tuple[int, ...], str]:
        """The segment that `text` goes on from, with the ids and the text to add to it. Or none, and all of both."""
        chat = self._episode.chat
        self._check_context(chat.overflow(text))
        if self._segments and (end := self._end_of_reply(text)) is not None:
            added = chat.tokenize(text[end:], continues=True)
            if added[: len(self._stop)] == self._stop:
                return self._segments[-1], added[len(self._stop) :], chat.shown(text[end:])
        return None, chat.tokenize(text), chat.shown(text)

    def _end_of_reply(self, text: str) -> int | None:
        """Where the last reply ends in `text`, if that has changed nothing up to there."""
        return len(self._text) if text.startswith(self._text) else None

    def _check_turns(self) -> None:
        if self._turns >= self._episode.max_turns:
            self._cut(f"the model has given rollout.max_turns = {self._turns} replies")

    def _check_context(self, tokens: int) -> None:
        if tokens >= (limit := self._episode.chat.context_length):
            self._cut(f"the messages leave no room for a reply in the model's context of {limit} tokens", tokens)

    def _cut(self, reason: str, tokens: int | None = None) -> None:
        if self._segments:
            self._segments[-1].finish_reason = "length"
        limit = LimitReached(reason)
        limit._tokens = tokens
        raise limit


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
