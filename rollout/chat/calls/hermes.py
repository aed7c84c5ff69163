"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`.

It is also the format that a model is asked for when its template has none.
"""

import json
from typing import Any

from rollout.chat.calls import JSON, Parsed, json_call

MARK = "<tool_call>"
UNTIL_CLOSED = r".*?(?:</tool_call>|(?=<tool_call>)|\Z)"
CALL = rf"<tool_call>(?:{JSON}</tool_call>|{UNTIL_CLOSED})"


def read(block: str) -> list[Parsed]:
    return [json_call(json.loads(block.removeprefix(MARK).removesuffix("</tool_call>"), strict=False))]


def write(name: str, arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"
