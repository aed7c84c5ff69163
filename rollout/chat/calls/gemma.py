"""Gemma 4: `<|tool_call>call:add{a:1,unit:<|"|>km<|"|>}<tool_call|>`."""

import json
import re

from rollout.chat.calls import Parsed, json_arguments

MARK = "<|tool_call>"
CALL = r"<\|tool_call>.*?(?:<tool_call\|>|(?=<\|tool_call>)|\Z)"
_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]++):')


def read(block: str) -> list[Parsed]:
    name, rest = block.removeprefix(MARK).removesuffix("<tool_call|>").split("{", 1)
    pieces = ("{" + rest).split(_QUOTE)
    pieces[::2] = (_BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", piece) for piece in pieces[::2])
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [(name.strip().removeprefix("call:"), json_arguments("".join(pieces)))]
