"""Between a reply as the model wrote it and as clients spell it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rollout.chat.calls import hermes
from rollout.chat.dialect import KEY, NAME, VALUE, Dialect
from rollout.chat.replies import Call, Reader
from rollout.endpoint.exchange import ApiError, Request, arguments_of
from rollout.records import Message, Schema
from rollout.text import clipped_values

Gist = tuple[Any, ...]
"""What is left of a message without all that a client may respell. It begins with the role."""


def gist_of(message: Message, reader: Reader) -> Gist:
    """Clients drop a reply's reasoning or put it in the text, trim the text, and write the arguments anew."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(function["name"], arguments_of(function["arguments"])) for function in functions]
    return "assistant", squeezed(reader.split(message["content"])[1]), calls


def has_other_thought(ours: Message, theirs: Message) -> bool:
    """To leave a thought out is no edit, and to rewrite it is one."""
    thought, sampled = theirs.get("reasoning_content") or "", ours.get("reasoning_content") or ""
    return thought not in ("", sampled) and squeezed(thought) != squeezed(sampled)


def ids_of(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def with_results_named(messages: list[Message]) -> list[Message]:
    """Each reply's results in the order of its calls, and with their tools' names. The model sees no ids."""
    found: list[Message] = []
    calls: dict[str, tuple[int, str]] = {}
    results: list[Message] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            results.append(message)
            continue
        for result in sorted(results, key=lambda one: calls.get(one.get("tool_call_id", ""), (len(calls),))):
            call = calls.get(result.get("tool_call_id", ""))
            found.append({"role": "tool", "name": call[1], "content": result["content"]} if call else result)
        calls = {call["id"]: (n, call["function"]["name"]) for n, call in enumerate(message.get("tool_calls", ()))}
        found.append(message)
        results = []
    return found[:-1]


def as_context(message: Message) -> Message:
    """A message that the model did not sample, as templates take it. Some accept only ids of their own form."""
    plain = {key: value for key, value in message.items() if key != "tool_call_id"}
    if "tool_calls" in message:
        plain["tool_calls"] = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
    return plain


def required_tool(request: Request) -> Schema | None:
    """The function that the reply must call, if there is no choice."""
    if request.tool_choice != "required":
        return None
    allowed = [tool["function"] for tool in request.tools if request.tool_name in (None, tool["function"]["name"])]
    if not allowed:
        raise ApiError(f"tool_choice asks for {request.tool_name or 'a tool'}, which is not among the request's tools")
    return allowed[0] if len(allowed) == 1 else None


def start_of_call(dialect: Dialect, function: Schema | None) -> str:
    """A call in the model's format, as far as there is no choice. That may be up to the first argument's value."""
    before, _, after = (dialect.call or hermes.write(NAME, {KEY: VALUE})).partition(NAME)
    if function is None:
        return before
    match function["parameters"]:
        case {"required": [str(first), *_], "properties": properties}:
            to_key, _, to_value = after.partition(VALUE)[0].partition(KEY)
            is_text = isinstance(properties.get(first), dict) and properties[first].get("type") == "string"
            return before + function["name"] + to_key + first + to_value * is_text
    return before + function["name"]


def calls_in(calls: Sequence[Call | None], length: int) -> Iterator[tuple[str, str]]:
    """The name and the arguments' JSON of each call that is well formed."""
    for call in filter(None, calls):
        with suppress(ValueError):  # JSON has no NaN.
            yield call.name, json.dumps(clipped_values(call.arguments, length), ensure_ascii=False, allow_nan=False)


def malformed_call(function: Schema | None, sampled: str) -> tuple[str, str]:
    """The call that a client was promised, from the text after `start_of_call`. The client's tool then refuses it."""
    word = re.match(r"[\w.-]{1,64}", sampled, re.ASCII)
    return function["name"] if function else word[0] if word else "unknown", sampled


def squeezed(text: str) -> str:
    return "".join(text.split())
