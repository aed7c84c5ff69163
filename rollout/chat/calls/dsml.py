"""DeepSeek V4: tags named `calls`, `invoke` and `parameter`, each after the token DSML."""

import json
import re

from rollout.chat.calls import Parsed

MARK = "\uff5cDSML\uff5c"
CALL = rf"<{MARK} ?\w*calls>.*?(?:</{MARK} ?\w*calls>|\Z)"
_TAG = re.compile(
    rf'<{MARK} ?invoke name="(?P<name>[^"<]++)">|</{MARK} ?invoke>'
    rf'|<{MARK} ?parameter name="(?P<key>[^"<]++)" string="(?P<is_text>\w++)">'
    rf"(?P<value>.*?)(?:</{MARK} ?parameter>|\Z)",
    re.DOTALL,
)


def read(block: str) -> list[Parsed]:
    calls: list[Parsed] = []
    is_closed = False
    for tag in _TAG.finditer(block):
        is_closed = not (tag["name"] or tag["key"])
        if tag["name"]:
            calls.append((tag["name"], {}))
        elif tag["key"]:
            calls[-1][1][tag["key"]] = tag["value"] if tag["is_text"] == "true" else json.loads(tag["value"])
    if not is_closed:
        raise ValueError("the call is never closed")
    return calls
