"""One episode's requests: which conversation each goes on with, and which are only retries."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter

from rollout.agents.trajectory import Episode, LimitReached, Trajectory
from rollout.endpoint import spelling
from rollout.endpoint.conversation import Conversation
from rollout.endpoint.exchange import Answer, ApiError, ContextError, Request
from rollout.endpoint.hearing import Heard, Hearing
from rollout.endpoint.spelling import Gist
from rollout.records import Message, SegmentReason, derive_seed
from storage.images import Image


@dataclass(eq=False)
class _Attempt:
    """The sampling for one request. It goes on if the client hangs up, for the retry to find."""

    task: asyncio.Task[tuple[Conversation, Answer]]
    listeners: int = 0
    was_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not (self.listeners or self.was_delivered)


class Session:
    """Owns an episode's conversations, and the sampling for each of its requests."""

    def __init__(self, episode: Episode, side_models: Sequence[str]) -> None:
        self._episode, self._side_models = episode, side_models
        self._trained: list[Conversation] = []
        self._side: list[Conversation] = []
        self._attempts: dict[bytes, list[_Attempt]] = {}
        self._hearing = Hearing(episode.chat)
        self._numbers, self._deliveries = itertools.count(), itertools.count()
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
        conversation, answer = attempt.task.result()
        conversation.delivered_at = next(self._deliveries)
        return answer

    def keep(self, image: Image) -> None:
        self._episode.images.add(image)

    def count_tokens(self, request: Request) -> int:
        chat, heard = self._episode.chat, self._hearing.hear(request)
        messages = [self._as_written(self._trained, *pair) for pair in zip(heard.messages, heard.gists, strict=True)]
        text = chat.render(messages, heard.request.tools, any_text=True)
        return chat.overflow(text) or len(chat.tokenize(text))

    def close(self) -> list[Trajectory]:
        """Stop sampling, and give the trajectories to train on. The last has the answer that a client got last."""
        for attempt in itertools.chain(*self._attempts.values()):
            attempt.task.cancel()
        self._attempts.clear()
        return [one for one in sorted(self._trained, key=attrgetter("delivered_at")) if one.replies]

    async def _sample(self, request: Request) -> tuple[Conversation, Answer]:
        is_side = any(fnmatchcase(request.model, pattern) for pattern in self._side_models)
        conversations, heard = self._side if is_side else self._trained, self._hearing.hear(request)
        conversation = self._continued(conversations, heard) or self._begin(conversations, heard)
        # Some agents show ids to the model, so they must be the same in every run.
        answer_id = f"{derive_seed(self._episode.sampling.seed, 'answer', next(self._numbers)):016x}"
        conversation.is_busy, self.limit = True, self.limit if is_side else None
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
        self._hearing.note(request, answer, conversation.spelt)
        return conversation, answer

    def _continued(self, conversations: list[Conversation], heard: Heard) -> Conversation | None:
        """The longest that `heard` only adds to. Two may read alike in other tokens, and the calls' ids tell which."""
        whole = [one for one in conversations if not one.is_busy and one.shared_with(heard) == len(one.gists)]

        def rank(one: Conversation) -> tuple[int, bool]:
            return len(one.gists), spelling.ids_of(one.spelt[-1]) == spelling.ids_of(heard.messages[len(one.gists) - 1])

        return max(reversed(whole), key=rank, default=None)

    def _begin(self, conversations: list[Conversation], heard: Heard) -> Conversation:
        """One that takes up another's history takes over its count of turns, so that `max_turns` holds."""
        related = [found for one in reversed(conversations) if one.replies and (found := one.turns_behind(heard))]
        unrelated: tuple[SegmentReason, int] = ("conversation" if conversations else "start", 0)
        reason, turns = max(related, key=lambda found: found[0] == "resample", default=unrelated)
        conversations.append(Conversation(self._episode, reason, turns))
        return conversations[-1]

    def _as_written(self, conversations: list[Conversation], message: Message, gist: Gist) -> Message:
        """A reply of ours as the model wrote it, wherever it turns up. Any other message as it is."""
        alike = [
            (other, index)
            for other in (reversed(conversations) if message["role"] == "assistant" else ())
            for index in other.replies
            if other.gists[index] == gist and not spelling.has_other_thought(other.spelt[index], message)
        ]
        if not alike:
            return spelling.as_context(message)
        ids = spelling.ids_of(message)
        other, index = max(alike, key=lambda found: spelling.ids_of(found[0].spelt[found[1]]) == ids)
        return other.as_sampled(index)
