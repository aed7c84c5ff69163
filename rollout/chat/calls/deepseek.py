"""DeepSeek V3 and R1: markers around `add`, a separator and `{"a": 1}`.

Before V3.1, the word `function` stands in the name's place, and the name is followed by fenced JSON.
"""

from rollout.chat.calls import Parsed, json_arguments

MARK, _LAST, _BEGIN, _SEPARATOR, _END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "sep", "call end")
)
CALL = rf"{MARK}.*?(?:{_LAST}|\Z)"


def read(block: str) -> list[Parsed]:
    calls = []
    for call in block.split(_BEGIN)[1:]:
        name, arguments = call.partition(_END)[0].split(_SEPARATOR, 1)
        if name == "function" and not arguments.lstrip().startswith("{"):
            name, arguments = arguments.rstrip().removesuffix("```").split("```json", 1)
        calls.append((name.strip(), json_arguments(arguments)))
    return calls
