"""From a request's messages to a whole history that any chat template takes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rollout.chat.template import Chat
from rollout.endpoint import spelling
from rollout.endpoint.exchange import Answer, ApiError, Request, arguments_of, joined
from rollout.endpoint.spelling import Gist
from rollout.records import Message
from rollout.text import clipped_values


@dataclass(frozen=True)
class Heard:
    """A request, with its history made whole, and the gist of each message."""

    request: Request
    messages: list[Message]
    gists: list[Gist]


class _Previous(NamedTuple):
    history: list[Message]
    instructions: str


class Hearing:
    """Owns what an episode's clients have been told, so that they can refer to it, or send it back changed."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._previous: dict[str, _Previous] = {}
        self._items: dict[str, Message] = {}
        self._malformed: dict[str, str] = {}
        """The arguments of calls that had none to parse, by id. Each client puts something else in their place."""
        self._without_stop: dict[str, str] = {}
        """Replies, by their squeezed text with the stop string that some clients put back."""

    def note(self, request: Request, answer: Answer, history: list[Message]) -> None:
        """`history` ends with the answer."""
        self._previous[answer.id] = _Previous(history, request.instructions)
        self._items[answer.id] = {"role": "assistant", "content": answer.content}
        for call in answer.calls:
            self._items[call.id] = {"role": "assistant", "content": "", "tool_calls": [call.spelt()]}
            if call.arguments != "{}" and not arguments_of(call.arguments):
                self._malformed[call.id] = call.arguments
        if answer.stop:
            self._without_stop[spelling.squeezed(answer.content + answer.stop)] = answer.content

    def hear(self, request: Request) -> Heard:
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        messages = [*system, *self._before(request.previous_id), *map(self._as_told, request.messages)]
        if not messages:
            raise ApiError("a request needs at least one message")
        messages = self._alternating(spelling.with_results_named(joined(_with_one_system_message(messages))))
        tools = clipped_values(request.tools, self._chat.max_characters)
        gists = [spelling.gist_of(message, self._chat.dialect.reader) for message in messages]
        return Heard(replace(request, tools=tools, stop=tuple(filter(None, request.stop))), messages, gists)

    def _before(self, previous_id: str | None) -> list[Message]:
        """A response's instructions do not carry over to the next."""
        if not previous_id:
            return []
        if previous_id not in self._previous:
            raise ApiError("this episode has no such previous response", code="previous_response_not_found")
        (first, *later), instructions = self._previous[previous_id]
        if not instructions:
            return [first, *later]
        rest = first["content"].removeprefix(instructions).removeprefix("\n\n")
        return [first | {"content": rest}, *later] if rest else later

    def _as_told(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        if (item := message.get("refers_to")) is not None:
            if item not in self._items:
                raise ApiError("an item_reference names no item of this episode")
            return self._items[item]
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = self._malformed.get(call["id"], call["function"]["arguments"])
        said = self._without_stop.get(spelling.squeezed(message["content"])) if self._without_stop else None
        return message if said is None else message | {"content": said}

    def _alternating(self, messages: list[Message]) -> list[Message]:
        """Where results are shown as the user's message, what the user adds to them must be in the same one."""
        if self._chat.dialect.has_tool_format:
            return messages
        found: list[Message] = []
        for message in messages:
            if message["role"] == "user" and found and found[-1]["role"] == "tool":
                found[-1] = found[-1] | {"content": f"{found[-1]['content']}\n\n{message['content']}"}
            else:
                found.append(message)
        return found


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Many templates refuse or drop one that comes later, so that becomes the user's."""
    start = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return messages[:start] + [one | {"role": "user"} if one["role"] == "system" else one for one in messages[start:]]
