"""One episode's requests: which conversation each goes on with, and which are only retries."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

from rollout.agents.trajectory import Episode, LimitReached, Trajectory
from rollout.endpoint import spelling
from rollout.endpoint.conversation import Conversation, Heard
from rollout.endpoint.exchange import Answer, ApiError, ContextError, Request, joined
from rollout.endpoint.spelling import Gist
from rollout.records import Message, SegmentReason, derive_seed
from rollout.text import clipped_values


@dataclass(eq=False)
class _Attempt:
    """The sampling for one request. It goes on if the client hangs up, for the retry to find."""

    task: asyncio.Task[Answer]
    listeners: int = 0
    was_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not (self.listeners or self.was_delivered)


class Session:
    """Owns an episode's conversations, with the one that was answered last at the end."""

    def __init__(self, episode: Episode, side_models: Sequence[str]) -> None:
        self._episode, self._side_models = episode, side_models
        self._trained: list[Conversation] = []
        self._side: list[Conversation] = []
        self._attempts: dict[bytes, list[_Attempt]] = {}
        self._answered: dict[str, tuple[Conversation, int]] = {}
        self._numbers = itertools.count()
        self.limit: LimitReached | None = None
        """Why the last request was refused, if that was a limit."""
        self.refusal = ""
        """What the client was last told that it had done wrong."""

    async def answer(self, request: Request, digest: bytes, is_retry: bool) -> Answer:
        """Requests with one `digest` are the same. A client that asks again on purpose gets a new sample."""
        attempts = self._attempts.setdefault(digest, [])
        attempts[:] = [one for one in attempts if not (one.task.done() and one.task.exception())]
        attempt = next((one for one in attempts if one.is_abandoned), attempts[-1] if attempts and is_retry else None)
        if attempt is None:
            attempts.append(attempt := _Attempt(asyncio.create_task(self._sample(request))))
            attempt.task.add_done_callback(lambda done: done.cancelled() or done.exception())
        attempt.listeners += 1
        try:
            await asyncio.wait([attempt.task])
        finally:
            attempt.listeners -= 1
        if attempt.task.cancelled():
            raise ApiError("the episode is over", 401, "invalid_api_key")
        attempt.was_delivered = True
        return attempt.task.result()

    def count_tokens(self, request: Request) -> int:
        chat, heard = self._episode.chat, self._hear(request)
        messages = [self._as_written(self._trained, *pair) for pair in zip(heard.messages, heard.gists, strict=True)]
        text = chat.render(messages, heard.request.tools, any_text=True)
        return chat.overflow(text) or len(chat.tokenize(text))

    def close(self) -> list[Trajectory]:
        """Stop sampling, and give the trajectories to train on."""
        for attempt in itertools.chain(*self._attempts.values()):
            attempt.task.cancel()
        self._attempts.clear()
        return [conversation for conversation in self._trained if conversation.replies]

    async def _sample(self, request: Request) -> Answer:
        is_side = any(fnmatchcase(request.model, pattern) for pattern in self._side_models)
        conversations, heard = self._side if is_side else self._trained, self._hear(request)
        conversation = self._continued(conversations, heard) or self._begin(conversations, heard)
        # Some agents show ids to the model, so they must be the same in every run.
        answer_id = f"{derive_seed(self._episode.sampling.seed, 'answer', next(self._numbers)):016x}"
        conversation.is_busy, self.limit = True, None
        try:
            answer = await conversation.answer(heard, answer_id, partial(self._as_written, conversations))
        except LimitReached as limit:
            self.limit = limit
            if limit._tokens:
                raise ContextError(limit._tokens, self._episode.chat.context_length) from None
            raise ApiError(str(limit), code="max_turns") from None
        finally:
            conversation.is_busy = False
            if not conversation.replies:
                conversations.remove(conversation)
        conversations.remove(conversation)
        conversations.append(conversation)
        self._answered[answer_id] = conversation, len(conversation.spelt)
        return answer

    def _hear(self, request: Request) -> Heard:
        chat, messages = self._episode.chat, request.messages
        if request.previous_id:
            if request.previous_id not in self._answered:
                raise ApiError("this episode has no such previous response", code="previous_response_not_found")
            conversation, length = self._answered[request.previous_id]
            earlier = conversation.spelt[:length]
            system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
            messages = [*system, *earlier[bool(system) and earlier[0]["role"] == "system" :], *messages[len(system) :]]
        if not messages:
            raise ApiError("a request needs at least one message")
        messages = spelling.with_results_named(joined(messages))
        tools, stop = (
            clipped_values(request.tools, chat.max_characters),
            tuple(filter(None, request.stop)),
        )
        gists = [spelling.gist_of(message, chat.dialect.reader) for message in messages]
        return Heard(replace(request, tools=tools, stop=stop), messages, gists)

    def _continued(self, conversations: list[Conversation], heard: Heard) -> Conversation | None:
        """The longest that `heard` only adds to. Two may read alike in other tokens, and the calls' ids tell which."""
        whole = [one for one in conversations if not one.is_busy and one.shared_with(heard) == len(one.gists)]

        def rank(one: Conversation) -> tuple[int, bool]:
            return len(one.gists), spelling.ids_of(one.spelt[-1]) == spelling.ids_of(heard.messages[len(one.gists) - 1])

        return max(reversed(whole), key=rank, default=None)

    def _begin(self, conversations: list[Conversation], heard: Heard) -> Conversation:
        """One that takes up another's history takes over its count of turns, so that `max_turns` holds."""
        reason: SegmentReason = "conversation" if conversations else "start"
        turns, replies = 0, [gist for gist in heard.gists if gist[0] == "assistant"]
        for other in (one for one in reversed(conversations) if one.replies):
            shared = other.shared_with(heard)
            if shared == len(heard.gists) and (shared in other.replies or shared == len(other.gists)):
                reason, turns = "resample", other._turns - sum(index >= shared for index in other.replies)
                break
            if shared >= other.replies[0] or any(other.gists[index] in replies for index in other.replies):
                reason, turns = "edit", other._turns - sum(index >= len(heard.gists) for index in other.replies)
                break
        conversations.append(Conversation(self._episode, reason, turns))
        return conversations[-1]

    def _as_written(self, conversations: list[Conversation], message: Message, gist: Gist) -> Message:
        """A reply of ours as the model wrote it, wherever it turns up. Any other message as it is."""
        for other in reversed(conversations) if message["role"] == "assistant" else ():
            for index in other.replies:
                if other.gists[index] == gist and not spelling.has_other_thought(other.spelt[index], message):
                    return other.as_sampled(index)
        return spelling.as_context(message)
