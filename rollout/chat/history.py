"""A conversation, respelt as one chat template wants it.

A past reply comes in one of two shapes: the text that a model sampled, all in `content`, or a client's message with
its reasoning and `tool_calls` in fields of their own.
"""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile, zip_longest
from typing import Any

from rollout.chat import reasoning
from rollout.chat.calls import hermes
from rollout.chat.dialect import CALL_ID, KEY, NAME, REASONING_FIELDS, VALUE, Dialect
from rollout.records import Message, Schema
from storage.errors import InputError

_SECRET = f"rollbook{secrets.token_hex(8)}"
"""What stand-ins begin with, so that no text can spell one. It never reaches the model."""
HERE = f"{_SECRET}_here"
"""Content that shows where a message lands in the rendered text."""
_TEXT = f"{_SECRET}_text"
_STAND_IN = re.compile(rf"{_SECRET}_\d+_")
Turn = tuple[Message, list[Message]]
"""A message, and the tools' results that follow it."""


class History:
    """Owns the `messages` and `tools` to give the template, and the texts for which they have stand-ins."""

    def __init__(self, dialect: Dialect, messages: list[Message], tools: Sequence[Schema] | None) -> None:
        self._dialect, self._texts = dialect, dict[str, tuple[str, str]]()
        self._falls_back = bool(tools) and not dialect.has_tool_format
        self._has_tools = bool(tools)
        self.messages = [new for turn in _turns(messages) for new in self._respelt(*turn)]
        self.tools = tools
        if tools and not (dialect.has_tool_format and dialect.lists_tools):
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            guide = f"You can use these tools:\n{listing}\nTo use one, write {dialect.example}\n\n"
            self.messages[0], self.tools = self.messages[0] | {"content": guide + self.messages[0]["content"]}, None

    def _stand_in(self, text: str, around: str = VALUE) -> str:
        """A name for `text`. `restored` puts the text in place of `around`, which has VALUE where the name stands."""
        name = f"{_SECRET}_{len(self._texts)}_"
        self._texts[name] = around.replace(VALUE, name), text
        return name

    def hide_texts(self) -> None:
        """Leave the template nothing to refuse but the order of the roles."""
        for index, message in enumerate(self.messages):
            # Some templates refuse an empty reply. The content beside sampled calls is a stand-in already.
            keys = REASONING_FIELDS if "tool_calls" in message else ("content", *REASONING_FIELDS)
            shown = {key: message[key] for key in keys if isinstance(message.get(key), str)}
            self.messages[index] = message | {key: self._stand_in(text) for key, text in shown.items()}

    def restored(self, rendered: str) -> str:
        """The template's output, with each text in its stand-in's place."""
        pieces, end = [], 0
        for found in _STAND_IN.finditer(rendered):
            around, text = self._texts[found[0]]
            start = found.start() - around.index(found[0])
            if not rendered.startswith(around, start):
                raise InputError("the chat template spells a tool call in more than one way")
            pieces += [rendered[end:start], text]
            end = start + len(around)
        return "".join(pieces) + rendered[end:]

    def _respelt(self, message: Message, results: list[Message]) -> Iterator[Message]:
        dialect = self._dialect
        as_fields = dialect.writes_calls and not self._falls_back
        if message["role"] == "assistant":
            message = self._with_thought_placed(_with_standard_fields(message))
            if dialect.gap and isinstance(message.get("content"), str):
                message = message | {"content": message["content"].removeprefix(dialect.gap)}
        if (calls := message.get("tool_calls")) and as_fields:
            yield from self._with_calls(message, results)
            return
        if calls:
            written = [hermes.write(call["function"]["name"], _arguments(call["function"])) for call in calls]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        elif results and message["role"] == "assistant" and dialect.call and not self._is_shown_as_it_is():
            yield from self._with_sampled_calls(message, results)
            return
        yield message
        if results and (self._falls_back or not dialect.shows_results):
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from results

    def _is_shown_as_it_is(self) -> bool:
        return self._dialect.shows_results and not self._has_tools

    def _with_thought_placed(self, reply: Message) -> Message:
        """`reply` with its thought in the template's own field, or else whole in its content."""
        dialect, marks, text = self._dialect, self._dialect.marks, reply["content"]
        given = next((reply[key] for key in REASONING_FIELDS if isinstance(reply.get(key), str)), None)
        if not marks or not isinstance(text, str):
            return reply
        thought, said = dialect.reader.split(text) if given is None else (given, text)
        if dialect.has_reasoning_field:
            fields = {} if thought is None else dict.fromkeys(REASONING_FIELDS, thought)
            return reply | fields | {"content": said.removeprefix(marks.answer)}
        whole = dialect.whole_thought(text) if given is None else dialect.opened(given + marks.end + text)
        return reply | {"content": whole + marks.end * reasoning.is_only_thought(whole)} if whole else reply

    def _with_sampled_calls(self, reply: Message, results: list[Message]) -> Iterator[Message]:
        """The template frames one stand-in call, and the model's own text takes its place.

        Parsed and rendered again, the calls would not match their tokens, and a malformed one could not be shown.
        """
        dialect, text = self._dialect, reply["content"]
        said = dialect.reader.split(text)[1] if dialect.marks and not dialect.has_reasoning_field else text
        name = str(results[0].get("name"))
        name = name if "name" in results[0] and re.fullmatch(r"[\w.-]+", name, re.ASCII) else "unknown"
        content, around = text.removesuffix(said) if dialect.keeps_thoughts else "", dialect.call.replace(NAME, name)
        # Templates space a call differently after text.
        if dialect.before_call is not None and not dialect.reader.begins_with_call(said):
            content, around = content + _TEXT, _TEXT + dialect.before_call + around
        function = {"name": name, "arguments": {KEY: self._stand_in(said.lstrip("\n"), around)}}
        call = {"type": "function", "id": CALL_ID.format(0), "function": function}
        yield reply | {"content": content, "tool_calls": [self._with_arguments(call)]}
        yield results[0] | {"tool_call_id": call["id"]}
        yield from results[1:]

    def _with_calls(self, reply: Message, results: list[Message]) -> Iterator[Message]:
        calls = [{"id": CALL_ID.format(n)} | self._with_arguments(call) for n, call in enumerate(reply["tool_calls"])]
        paired = zip(calls, results, strict=False)
        results = [{"tool_call_id": call["id"]} | result for call, result in paired] + results[len(calls) :]
        if self._dialect.marks and self._dialect.marks.answer and reply["content"] and reply.get("thinking"):
            # gpt-oss's template shows the text beside a call as a thought, and refuses to be given both.
            thought = f"{reply['thinking']}\n{reply['content']}"
            reply = reply | {"content": ""} | dict.fromkeys(REASONING_FIELDS, thought)
        if self._dialect.writes_several_calls:
            yield from (reply | {"tool_calls": calls}, *results)
            return
        order = {call["id"]: number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for call, result in zip_longest(calls, results):
            yield from filter(None, (call and reply | {"tool_calls": [call]}, result))
            reply = {"role": "assistant", "content": ""}

    def _with_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        """`call` with its arguments as an object or as JSON, whichever the template takes."""
        arguments = call["function"].get("arguments")
        if not (isinstance(arguments, str) and arguments and self._dialect.takes_text_arguments):
            arguments = _arguments(call["function"])
            if self._dialect.needs_text_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def with_results_joined(messages: list[Message]) -> list[Message]:
    """One message for the results of a reply's calls. Some templates allow no more, and the model chooses how many."""
    joined: list[Message] = []
    for are_results, run in groupby(messages, lambda one: one["role"] == "tool" and isinstance(one["content"], str)):
        found = list(run)
        joined += [found[0] | {"content": "\n".join(one["content"] for one in found)}] if are_results else found
    return joined


def _turns(messages: list[Message]) -> Iterator[Turn]:
    index = 0
    while index < len(messages):
        # A result has the role "function" in the API that had one call to a reply.
        roles = ("tool", "function") if messages[index].get("function_call") else ("tool",)
        later = (messages[at] for at in range(index + 1, len(messages)))
        results = [one | {"role": "tool"} for one in takewhile(lambda one: one["role"] in roles, later)]  # noqa: B023
        yield messages[index], results
        index += 1 + len(results)


def _with_standard_fields(reply: Message) -> Message:
    """`reply` with no empty field, and with its calls as transformers spells them."""
    given = reply.get("tool_calls") or ([reply["function_call"]] if reply.get("function_call") else [])
    calls = []
    for call in listed if isinstance(listed := _decoded(given), list) else [listed]:
        call = _decoded(call)
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"a tool call needs a name and arguments, unlike {call!r:.80}")
        arguments = next((function[key] for key in ("arguments", "parameters", "args") if key in function), None)
        own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(own | ({"id": call["id"]} if call.get("id") else {}))
    kept = {key: value for key, value in reply.items() if value is not None and key != "tool_calls"}
    return kept | ({"tool_calls": calls} if calls else {})


def _arguments(function: dict[str, Any]) -> Any:
    return _decoded(function.get("arguments") or {})


def _decoded(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
