"""GLM: `<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`."""

from rollout.chat.calls import Parsed, Untyped
from rollout.chat.calls.hermes import UNTIL_CLOSED

MARK = "<arg_key>"
CALL = rf"<tool_call>\s*+\w{UNTIL_CLOSED}"


def read(block: str) -> list[Parsed]:
    body = block.removeprefix("<tool_call>").removesuffix("</tool_call>")
    head, mark, rest = body.partition(MARK)
    (name,) = head.split()
    *pairs, left_over = (mark + rest).split("</arg_value>")
    if left_over.strip():
        raise ValueError("an argument is never closed")
    arguments = {}
    for pair in pairs:
        key, value = pair.split("<arg_value>", 1)
        arguments[key.strip().removeprefix(MARK).removesuffix("</arg_key>").strip()] = Untyped(value)
    return [(name, {**arguments})]
