"""gpt-oss: `<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}`. The name may come first."""

import re

from rollout.chat.calls import JSON, Parsed, json_arguments

MARK = "<|channel|>"
CALL = rf"(?:<\|channel\|>\w++)? to=[\w.-]++(?:[ \w]|<\|channel\|>|<\|constrain\|>)*+<\|message\|>{JSON}"


def read(block: str) -> list[Parsed]:
    header, _, arguments = block.partition("<|message|>")
    (name,) = re.findall(r" to=(?:functions\.)?([\w.-]*)", header)
    return [(name, json_arguments(arguments))]
