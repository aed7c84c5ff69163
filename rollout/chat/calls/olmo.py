"""OLMo 3: `<function_calls>add(a=1)</function_calls>`, with a call to a line and values as in JSON or Python."""

import ast
import json
import re
from typing import Any

from rollout.chat.calls import Parsed

MARK = "<function_calls>"
CALL = r"<function_calls>.*?(?:</function_calls>|\Z)"
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_PIECE = re.compile(rf"{_STRING}|[\[\](){{}},]|[^\"'\[\](){{}},]++", re.DOTALL)


def read(block: str) -> list[Parsed]:
    calls: list[Parsed] = []
    depth, pieces = 0, list[str]()
    for piece in _PIECE.findall(block.removeprefix(MARK).removesuffix("</function_calls>")):
        if (depth, piece) == (0, "("):
            calls.append(("".join(pieces).strip(" \n,;"), {}))
            pieces = []
        elif depth == 1 and piece in ",)":
            if argument := "".join(pieces).strip():
                key, value = argument.split("=", 1)
                calls[-1][1][key.strip()] = _value(value.strip())
            pieces = []
        else:
            pieces.append(piece)
        depth += (piece in "([{") - (piece in ")]}")
    if depth or "".join(pieces).strip():
        raise ValueError("a call is never closed")
    return calls


def _value(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (SyntaxError, MemoryError, OverflowError) as error:
            raise ValueError(error) from None
