"""Tool calls as text: reading them from a reply, and teaching them to a model whose template does not."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from rollout.records import Message

Schema = dict[str, Any]

_EXAMPLE = '<tool_call>{"name": "tool_name", "arguments": {"argument_name": "value"}}</tool_call>'
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_LLAMA = re.compile(
    r'\s*(?:<\|python_tag\|>)?(\{(?:"type": "function", )?"name": "\w+",\s*"parameters".*\})', re.DOTALL
)
_XML_NAME = re.compile(r"\s*<function=([^>\n]+)>.*</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def find_calls(reply: str) -> list[str]:
    """The text of each call in `reply`, well formed or not. A call that the model only thinks about is none."""
    said = reply.rpartition("</think>")[2].partition("<think>")[0]
    return [bare[1]] if (bare := _LLAMA.match(said)) else _TAGGED.findall(said)


def read_call(text: str, schemas: Sequence[Schema]) -> tuple[str, dict[str, Any]]:
    """The tool's name and arguments, or a ValueError that tells the model what is wrong."""
    known = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in schemas}
    if xml := _XML_NAME.match(text):
        # The pattern would search to the end once for each parameter that is never closed.
        closed = "".join(text.rpartition("</parameter>")[:2])
        name, arguments = xml[1], dict(_XML_ARGUMENT.findall(closed))
        # XML has no types, so only the schema tells the text "7" from the number.
        for key, value in arguments.items():
            wanted = known.get(name, {}).get(key, {})
            if all(option.get("type") != "string" for option in wanted.get("anyOf", [wanted])):
                with suppress(ValueError, RecursionError):
                    arguments[key] = json.loads(value)
    else:
        try:
            call = json.loads(text, strict=False)
            name, arguments = str(call["name"]), call.get("arguments", call.get("parameters")) or {}
            arguments = {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"malformed tool call; write it as {_EXAMPLE}") from None
    if name not in known:
        raise ValueError(f"there is no tool {name!r}; the tools are {', '.join(known)}")
    return name, arguments


def spell_out_tools(messages: list[Message], schemas: Sequence[Schema]) -> list[Message]:
    """The conversation with the tools described in its first message, and their results as the user's messages."""
    spelt: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            spelt.append({"role": "user", "content": "\n".join(results)})
        else:
            spelt += run
    listing = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    guide = f"You can use these tools:\n{listing}\nTo use one, write {_EXAMPLE}\n\n"
    return [{**spelt[0], "content": guide + spelt[0]["content"]}, *spelt[1:]]
