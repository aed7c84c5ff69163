"""Mistral: `[TOOL_CALLS]add[ARGS]{"a": 1}`, or in older models `[TOOL_CALLS][{"name": "add", "arguments": {}}]`."""

import re

from rollout.chat.calls import JSON, Parsed, json_arguments, json_at, json_call

MARK = "[TOOL_CALLS]"
CALL = re.escape(MARK) + JSON
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*+(?:(?P<name>[\w.-]++)\s*+(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?\s*+)?")


def read(block: str) -> list[Parsed]:
    calls, end = list[Parsed](), 0
    while head := _HEAD.search(block, end):
        value, end = json_at(block, head.end())
        calls += [(head["name"], json_arguments(value))] if head["name"] else map(json_call, value)
    return calls
