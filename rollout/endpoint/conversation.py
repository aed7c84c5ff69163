"""A trajectory that a client drives, by sending its whole history again with each request."""

import re
from collections.abc import Callable

from rollout.agents.tools import Tools
from rollout.agents.trajectory import Episode, Trajectory, Turn
from rollout.chat import reasoning
from rollout.endpoint import spelling
from rollout.endpoint.exchange import Answer, ApiError, Request, ToolCall, joined
from rollout.endpoint.hearing import Heard
from rollout.endpoint.spelling import Gist
from rollout.records import Message, SegmentReason
from rollout.text import common_length

_SPACE = re.compile(r"\s*")


class Conversation(Trajectory):
    """Owns the history as clients spell it, beside `messages`, in which each reply is as the model wrote it."""

    def __init__(self, episode: Episode, reason: SegmentReason, turns: int) -> None:
        super().__init__(episode, [], Tools([]))
        self._reason, self._turns = reason, turns
        self.spelt: list[Message] = []
        self.gists: list[Gist] = []
        self.replies: list[int] = []
        """The indexes of the messages that it has sampled."""
        self.is_busy = False
        self.delivered_at = -1
        """How many answers of the episode had reached a client before its last."""

    def shared_with(self, heard: Heard) -> int:
        """How many messages `heard` begins with that are this conversation's."""
        count = common_length(self.gists, heard.gists)
        rethought = (
            n for n in self.replies if n < count and spelling.has_other_thought(self.spelt[n], heard.messages[n])
        )
        return next(rethought, count)

    def turns_behind(self, heard: Heard) -> tuple[SegmentReason, int] | None:
        """If `heard` takes up this history without going on from its end: how, and how many turns it has used."""
        shared, first = self.shared_with(heard), self.replies[0]
        asked = len(heard.gists) - (heard.gists[-1][0] == "assistant")
        if shared >= asked and (asked in self.replies or asked == len(self.gists)):
            return "resample", self._turns - sum(index >= asked for index in self.replies)
        replies = [gist for gist in heard.gists if gist[0] == "assistant"]
        # If a client drops the first reply, its next message is joined to the question.
        has_grown = shared == first - 1 < len(heard.gists) and heard.gists[shared][1].startswith(self.gists[shared][1])
        if shared >= first or has_grown or any(self.gists[index] in replies for index in self.replies):
            is_summary = len(heard.gists) < self.replies[-1]
            return "edit", min(self._turns, len(replies)) if is_summary else self._turns
        return None

    def as_sampled(self, index: int) -> Message:
        return self._whole(self.messages, index) if self._episode.chat.dialect.marks else self.messages[index]

    async def answer(self, heard: Heard, answer_id: str, respell: Callable[[Message, Gist], Message]) -> Answer:
        """Go on with `heard`, which begins with this conversation. If that fails, nothing has changed."""
        request, chat, known = heard.request, self._episode.chat, len(self.gists)
        is_begun, function = heard.messages[-1]["role"] == "assistant", spelling.required_tool(request)
        begin = spelling.start_of_call(chat.dialect, function) if request.tool_choice == "required" else ""
        if is_begun and (begin or "tool_calls" in heard.messages[-1]):
            raise ApiError("the last message is the assistant's, so it can have no tool calls, and none be required")
        before = self.messages, self._tools
        self.messages = [*self.messages, *map(respell, heard.messages[known:], heard.gists[known:])]
        self._tools = Tools([]).showing(request.tools)
        try:
            turn = await self._take_turn(request.max_tokens, request.stop, begin)
        except BaseException:
            self.messages, self._tools = before
            raise
        answer = self._read(request, turn, answer_id, function)
        said: Message = {"role": "assistant", "content": answer.content, "reasoning_content": answer.reasoning}
        said |= {"tool_calls": [call.spelt() for call in answer.calls]} if answer.calls else {}
        self.spelt = joined([*self.spelt, *heard.messages[known:], said])
        self.gists += heard.gists[known:]
        self.gists[len(self.spelt) - 1 :] = [spelling.gist_of(self.spelt[-1], chat.dialect.reader)]
        self.replies.append(len(self.spelt) - 1)
        return answer

    def _read(self, request: Request, turn: Turn, answer_id: str, function: Message | None) -> Answer:
        """The last reply for the client, which gets neither its stop string nor the text that it began itself."""
        chat, whole = self._episode.chat, self._whole(self.messages, len(self.messages) - 1)["content"]
        reader, given = chat.dialect.reader, whole.removesuffix(turn.sampled)
        found = [(turn.sampled.index(stop), stop) for stop in request.stop if stop in turn.sampled]
        end, stop = min(found, default=(None, None))
        thought, content = reader.split(given + turn.sampled[:end])
        calls: list[tuple[str, str]] = []
        if request.tools and request.tool_choice != "none":
            reply = reader.read(given + turn.sampled[:end], request.tools)
            calls = list(spelling.calls_in(reply.calls, chat.max_characters))
            if request.tool_name:
                calls = [call for call in calls if call[0] == request.tool_name]
            if not calls and request.tool_choice == "required":
                calls = [spelling.malformed_call(function, turn.sampled[:end])]
            content = reply.content if calls else content
        if chat.dialect.marks and chat.dialect.marks.answer:
            content = content.replace(chat.dialect.marks.answer, "")
        # What the client began may have run into a call, and is then not all in the content.
        content = content[common_length(reader.split(given)[1], content) :]
        calls = calls if request.several_calls else calls[:1]
        return Answer(
            id=answer_id,
            reasoning=thought or None,
            content=content,
            calls=[ToolCall(f"call_{answer_id}{n}", name, arguments) for n, (name, arguments) in enumerate(calls)],
            is_cut=self.finish_reason == "length",
            stop=stop,
            prompt_tokens=turn.prompt_tokens,
            completion_tokens=turn.completion_tokens,
        )

    def _end_of_reply(self, text: str) -> int | None:
        """A template respells a past reply too, if all that it does is to space it anew or drop an empty thought."""
        if (end := super()._end_of_reply(text)) is not None:
            return end
        marks = self._episode.chat.dialect.marks or reasoning.THINK
        asked = reasoning.before_thought(self._text[: self._reply_at], marks)
        if not text.startswith(asked):
            return None
        reply = self._text[len(asked) :]
        thoughtless = re.sub(rf"^\s*{re.escape(marks.begin)}\s*{re.escape(marks.end)}", "", reply)
        return _end_of_words(reply, text, len(asked)) or _end_of_words(thoughtless, text, len(asked))


def _end_of_words(words: str, text: str, at: int) -> int | None:
    """Where `words` and the space after them end in `text`, if they stand at `at` with any spacing."""
    for word in [*words.split(), ""]:
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if not text.startswith(word, at):
            return None
        at += len(word)
    return at
