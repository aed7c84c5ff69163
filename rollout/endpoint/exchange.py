"""A request and its answer, in no API's spelling, and the pieces from which each API's module makes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, BeforeValidator, Field

from rollout.images.given import image_of
from rollout.records import Message, Schema
from storage.errors import InputError
from storage.images import MARK, MARK_LENGTH, Image

KEEP_IMAGE: ContextVar[Callable[[Image], object]] = ContextVar("keep_image")
"""While a request is parsed, what holds its images for its episode."""
Event = tuple[str | None, Any]
"""One server-sent event: its name if it has one, and its data."""
TokenLimit = Annotated[int | None, Field(ge=1)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given or []),
]


class ApiError(Exception):
    """What the client is told. `code` is OpenAI's."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class ContextError(ApiError):
    """Clients tell this by its wording, and then shorten their history."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} "
            "tokens, which exceeds the context window (context_length_exceeded).",
            code="context_length_exceeded",
        )
        self.tokens, self.limit = tokens, limit


class Body(BaseModel):
    """What every API's request has. Fields that no subclass names, such as the temperature, are ignored."""

    model: str = "policy"
    stream: bool | None = False


@dataclass(frozen=True)
class Request:
    model: str
    messages: list[Message]
    """With text for content. A reply may have `reasoning_content` and `tool_calls`, and a result a `tool_call_id`.

    A reply with `refers_to` stands for the text of the answer, or for the call, that has that id.
    """
    tools: list[Schema] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """The tool that is required, if the client has named one."""
    several_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    previous_id: str | None = None
    """An answer whose conversation stands before the `messages`."""
    instructions: str = ""
    """A system message that stands before all of them."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the model was made to call a tool and wrote something else."""

    def spelt(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Answer:
    id: str
    reasoning: str | None
    content: str
    calls: list[ToolCall]
    is_cut: bool
    """Whether a limit on tokens ended it."""
    stop: str | None
    """The request's stop string that ended it."""
    prompt_tokens: int
    completion_tokens: int


class Api(Protocol):
    """What each API's module defines. A body is an instance of its `Asked`."""

    def parse(self, given: Any) -> tuple[Any, Request]:
        """The body, and what it asks. Raises ApiError, or pydantic's ValidationError."""

    def reply(self, body: Any, answer: Answer) -> dict[str, Any]: ...

    def events(self, body: Any, answer: Answer) -> Iterator[Event]:
        """The same as a stream."""

    def error(self, error: ApiError) -> dict[str, Any]: ...


def text_of(content: Any) -> str:
    """The text of a message's content, which may come in parts."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "image" | "image_url" | "input_image"}:
                texts.append(_mark_of(part))
            case {"text": str(text)} | {"refusal": str(text)} | str(text):
                texts.append(text)
            case {"type": str(kind)}:
                raise ApiError(f"content of the type {kind!r:.80} is not supported: send text or images")
            case _:
                raise ApiError(f"content should be text, or a list of parts with text, not {part!r:.80}")
    return reduce(partial(_side_by_side, "\n"), texts) if texts else ""


def _side_by_side(gap: str, first: str, second: str) -> str:
    """An image needs no gap: the template frames it."""
    return first + gap * (not (MARK.fullmatch(first[-MARK_LENGTH:]) or MARK.match(second))) + second


def _mark_of(part: dict[str, Any]) -> str:
    try:
        image = image_of(part)
    except InputError as error:
        raise ApiError(str(error)) from None
    if image is None:
        raise ApiError("an image part has no image: send it as a data URL")
    KEEP_IMAGE.get()(image)
    return str(image)


def call_of(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    """A call in a client's history."""
    if not isinstance(name, str) or not isinstance(call_id, str | None):
        raise ApiError("a tool call's name and id should be text")
    return ToolCall(call_id or "", name, arguments if isinstance(arguments, str) else json.dumps(arguments)).spelt()


def arguments_of(text: str) -> dict[str, Any]:
    """A call's arguments as an object. If they are not one, clients send back an empty one."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def result_of(call_id: Any, content: Any) -> Message:
    return {"role": "tool", "content": text_of(content), "tool_call_id": str(call_id)}


def schema_of(function: Any, parameters_key: str = "parameters") -> Schema:
    """A tool as chat templates take one."""
    match function:
        case {"name": str(name)} if name:
            parameters = function.get(parameters_key) or {}
            if isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict):
                description = str(function.get("description") or "")
                parameters = {"type": "object", "properties": {}} | parameters
                return {
                    "type": "function",
                    "function": {"name": name, "description": description, "parameters": parameters},
                }
    raise ApiError(f"a tool should have a name, and a JSON schema of an object in {parameters_key}: {function!r:.80}")


def refuse(**given: Any) -> None:
    """Raise if any of these fields is set."""
    for name in filter(given.get, given):
        raise ApiError(f"{name} cannot be honoured while the model is being trained: leave it out")


def joined(messages: Iterable[Message]) -> list[Message]:
    """With each run of one role's messages made into one, as many templates demand. Tools' results stay apart."""
    whole: list[Message] = []
    for message in messages:
        if not whole or whole[-1]["role"] != message["role"] or message["role"] == "tool":
            whole.append(message)
            continue
        before, gap = whole[-1], "" if message["role"] == "assistant" else "\n\n"
        texts = before["content"], message["content"]
        whole[-1] = before | message | {"content": _side_by_side(gap * all(texts), *texts)}
        if "tool_calls" in before:
            whole[-1]["tool_calls"] = before["tool_calls"] + message.get("tool_calls", [])
    return whole
