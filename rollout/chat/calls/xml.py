"""Qwen3-Coder, Qwen3.5 and Nemotron 3: `<tool_call><function=add><parameter=a>1</parameter></function></tool_call>`."""

import re

from rollout.chat.calls import Parsed, Untyped
from rollout.chat.calls.hermes import UNTIL_CLOSED

MARK = "<function="
CALL = rf"<tool_call>\s*+<function={UNTIL_CLOSED}"
_TAG = re.compile(
    r"<function=(?P<name>[^<>\n]++)>|<parameter=(?P<key>[^<>\n]++)>(?P<value>.*?)(?:</parameter>|\Z)|</function>",
    re.DOTALL,
)


def read(block: str) -> list[Parsed]:
    calls: list[Parsed] = []
    is_closed = False
    for tag in _TAG.finditer(block):
        is_closed = tag[0] == "</function>"
        if tag["name"]:
            calls.append((tag["name"], {}))
        elif tag["key"]:
            calls[-1][1][tag["key"]] = Untyped(tag["value"].removeprefix("\n").removesuffix("\n"))
    if not (calls and is_closed):
        raise ValueError("the function is never closed")
    return calls
