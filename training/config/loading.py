"""From a recipe and overrides to a checked `Config`."""

import difflib
import glob
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rollout.code import is_code
from storage.errors import InputError, nearest
from training.config.keys import Config

RECIPES = Path(__file__).parents[1] / "recipes"
QUICK_START = "quickstart"
MAX_BYTES = 1 << 20
# Keys whose values may name files that lie beside the recipe.
_FILE_KEYS = {"name", "train", "eval", "chat_template"}
_CODE_KEYS = {"functions", "agent", "env", "tools", "advantage", "loss"}

Recipe = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def recipes() -> dict[str, str]:
    """The shipped recipes, each with its first line."""
    return {path.stem: path.read_text().partition("\n")[0].lstrip("# ") for path in sorted(RECIPES.glob("*.toml"))}


def load_config(recipe: Recipe = None, *overrides: str) -> Config:
    """A config from a shipped recipe's name, a TOML file, a dict or a `Config`, changed by `key=value` overrides.

    With no recipe, and neither `data.train` nor `replay.sources`, it is the quick start's.

        load_config("gsm8k", "train.lr=1e-6")
        load_config({"model": {"name": "my-model"}, "data.train": "prompts.jsonl"})
    """
    changes = [_parse(override) for override in overrides]
    if isinstance(recipe, Config):
        recipe = recipe.model_dump(exclude_unset=True)
    if recipe is None or isinstance(recipe, Mapping):
        changes = [*_leaves(recipe or {}), *changes]
        own = any(path[:2] in (["data", "train"], ["replay", "sources"]) for path, _ in changes)
        tree = {} if own else _read(QUICK_START)
    else:
        tree = _read(os.fspath(recipe))
    return validate(tree, changes)


def changed(config: Mapping[str, Any], overrides: Iterable[str]) -> Config:
    """A run's stored config with `key=value` overrides. The cluster that it ran on does not carry over."""
    kept = {section: values for section, values in config.items() if section != "cluster"}
    return validate({}, [*_leaves(kept), *map(_parse, overrides)])


def keys_of(overrides: Iterable[str]) -> set[str]:
    """The keys that `overrides` set, as section.key."""
    return {".".join(_parse(override)[0][:2]) for override in overrides}


def validate(tree: dict[str, Any], changes: Iterable[tuple[list[str], Any]]) -> Config:
    typed = {}
    for path, value in changes:
        if isinstance(value, _Typed):
            typed[tuple(path)], value = value.text, value.value
        _put(tree, path, value)
    while True:
        try:
            return Config.model_validate(tree)
        except ValidationError as error:
            problems = error.errors()
        # `run.dir=2024` is a number to TOML, and means a folder.
        mistyped = [key for key in typed if any(p["loc"] == key and p["type"] == "string_type" for p in problems)]
        if not mistyped:
            problems.sort(key=lambda problem: problem["type"] != "extra_forbidden")
            raise InputError("\n".join(dict.fromkeys(map(_explain, problems[:5]))))
        for key in mistyped:
            _put(tree, list(key), typed.pop(key))


class _Typed:
    """An override's value, and how it was typed."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            (self.value,) = tomllib.loads(f"value = {text}").values()
        except (ValueError, RecursionError):
            self.value = {"True": True, "False": False, "None": None, "null": None}.get(text, text)
            # A shell takes the quotes out of ["a","b"].
            if text.startswith("[") and text.endswith("]"):
                self.value = [_Typed(item.strip()).value for item in text[1:-1].split(",")]


def _parse(override: str) -> tuple[list[str], _Typed]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} should be key=value, as in train.lr=1e-6; a recipe goes first")
    return key.strip().lstrip("-").split("."), _Typed(text)


def _leaves(tree: Mapping[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """The keys of each section, whether nested or dotted."""
    for key, value in tree.items():
        value = value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        if "." not in key and isinstance(value, Mapping) and value:
            yield from (([key, *inner.split(".")], item) for inner, item in value.items())
        elif value != {}:
            yield key.split("."), value


def _put(tree: dict[str, Any], path: list[str], value: Any) -> None:
    for name in path[:-1]:
        # A copy, because the table may be the caller's.
        tree[name] = dict(tree[name]) if isinstance(tree.get(name), dict) else {}
        tree = tree[name]
    tree[path[-1]] = value


def _read(name: str) -> dict[str, Any]:
    path = RECIPES / f"{name}.toml" if name in recipes() else Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{name} is neither a TOML file nor a shipped recipe; {nearest(name, recipes())}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES:,} bytes, so it is not a recipe")
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read as TOML: {error}") from None
    for title, section in tree.items():
        if isinstance(section, dict) and title in ("model", "data", "reward", "rollout", "train"):
            for key in section.keys() & (_FILE_KEYS | _CODE_KEYS):
                section[key] = _beside(path.parent, section[key], key in _CODE_KEYS)
    return tree


def _beside(folder: Path, value: Any, only_code: bool) -> Any:
    """A relative path in a recipe means the file beside the recipe, if there is one."""
    if isinstance(value, list):
        return [_beside(folder, item, only_code) for item in value]
    if isinstance(value, dict):
        keys = ["path"] if "path" in value else list(value)
        return value | {key: _beside(folder, value[key], only_code) for key in keys}
    if not isinstance(value, str) or not 0 < len(value) < 256 or (only_code and not is_code(value)):
        return value
    file = value.rpartition(":")[0] if is_code(value) else value
    return str(folder / value) if glob.glob(file, root_dir=folder, recursive=True) else value


def known_keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from known_keys(kind, f"{prefix}{name}.")


def _explain(problem: ErrorDetails) -> str:
    known = list(known_keys())
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and "[" not in part)
    if problem["type"] == "extra_forbidden":
        given = problem["input"]
        key += f".{next(iter(given))}" if isinstance(given, dict) and given and "." not in key else ""
        alike = [other for other in known if other.count(".") == 1 and other.endswith("." + key.rpartition(".")[2])]
        return f"unknown key {key}; did you mean {difflib.get_close_matches(key.lower(), alike or known, 1, 0)[0]}?"
    if problem["type"] == "missing":
        return "model.name is needed: a Hugging Face hub id, or a folder" if key[:5] == "model" else f"{key} is needed"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "value_error":
        return f"{key}: {message}" if key else message
    return f"{key}={problem['input']!r:.80}: {message[0].lower()}{message[1:]}"
