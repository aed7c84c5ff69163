"""Tool-call formats, one to a module. `replies.FORMATS` lists them, and `Format` says what each defines."""

import json
from typing import Any, Protocol

Parsed = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""

JSON = r'(?:"(?:[^"\\]|\\.)*+"?|[^"<\\])*+'
"""As much as could be JSON: it runs over a marker inside a string, and stops at one outside."""

_DECODER = json.JSONDecoder(strict=False)


class Format(Protocol):
    MARK: str
    """A chat template that holds this text is taken to use the format."""
    CALL: str
    """Matches a block of calls, well formed or not. A model writes the text, so it must take linear time."""

    def read(self, block: str) -> list[Parsed]:
        """The calls in a match of `CALL`. A malformed one raises ValueError, LookupError or TypeError."""


class Untyped(str):
    """An argument in a format that has no types, where only the tool's schema tells the text "7" from the number."""


def json_at(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends. Its strings may hold raw line breaks."""
    return _DECODER.raw_decode(text, start)


def json_arguments(given: Any) -> dict[str, Any]:
    """Arguments that are an object, an object's JSON, or empty."""
    return {**(_DECODER.decode(given.strip() or "{}") if isinstance(given, str) else given or {})}


def json_call(call: Any) -> Parsed:
    return str(call["name"]), json_arguments(call.get("arguments", call.get("parameters")))
