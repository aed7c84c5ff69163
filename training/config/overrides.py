"""Changes to single settings, typed as `key=value` or given in a dict."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from storage.errors import InputError

_WORDS = {"True": True, "False": False, "None": None, "null": None}


class Override(NamedTuple):
    """A new value for one key."""

    path: tuple[str, ...]
    value: Any
    text: str | None = None
    """How the value was typed, if it was."""

    def apply(self, tree: dict[str, Any]) -> None:
        *tables, key = self.path
        for name in tables:
            # A copy, because the table may be the caller's.
            tree[name] = dict(tree[name]) if isinstance(tree.get(name), dict) else {}
            tree = tree[name]
        tree[key] = self.value


def parse(override: str) -> Override:
    """`train.lr=1e-6`. The value is TOML, or else text."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} should be key=value, as in train.lr=1e-6; a recipe goes first")
    return Override(tuple(key.strip().lstrip("-").split(".")), _value(text), text)


def from_mapping(settings: Mapping[str, Any]) -> Iterator[Override]:
    """One override for each key of each section, whether the keys are nested or dotted."""
    for key, value in settings.items():
        value = value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        if "." not in key and isinstance(value, Mapping) and value:
            yield from (Override((key, *inner.split(".")), item) for inner, item in value.items())
        elif value != {}:
            yield Override(tuple(key.split(".")), value)


def keys_of(overrides: Iterable[str]) -> set[str]:
    """The keys that `overrides` set, as section.key."""
    return {".".join(parse(override).path[:2]) for override in overrides}


def _value(text: str) -> Any:
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        # A shell takes the quotes out of ["a","b"].
        if text.startswith("[") and text.endswith("]"):
            return [_value(item.strip()) for item in text[1:-1].split(",")]
        return _WORDS.get(text, text)
    return value
