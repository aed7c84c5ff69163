"""Llama 3.1 and later: a reply that is `{"name": "add", "parameters": {"a": 1}}`, or several joined by `;`."""

import re

from rollout.chat.calls import JSON, Parsed, json_at, json_call

MARK = "<|start_header_id|>"
_START = r"(?:\A|(?<=</think>))\s*+"
_HEAD = r'(?:"type"\s*:\s*"function"\s*,\s*)?(?:"name"\s*:\s*"[\w.-]+"\s*,\s*)?"(?:parameters|arguments)"'
CALL = rf"(?:<\|python_tag\|>|{_START}(?=\{{\s*{_HEAD})){JSON}"
AS_TEMPLATE = rf'{_START}(?:<\|python_tag\|>)?(?=\{{(?:"type": "function", )?"name": "\w+",\s*"parameters"){JSON}'
"""Only the template's own spelling. From another family's model, any other JSON is more likely to be its answer."""
_NEXT = re.compile(r"[\s;,]*+(?=\{)")


def read(block: str) -> list[Parsed]:
    calls, end, text = [], 0, block.lstrip().removeprefix("<|python_tag|>")
    while following := _NEXT.match(text, end):
        call, end = json_at(text, following.end())
        calls.append(json_call(call))
    if not calls:
        raise ValueError("the call is not JSON")
    return calls
