"""From a recipe and overrides to a checked `Config`."""

import difflib
import glob
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollout.adapters import MCP
from rollout.code import is_code, target_of
from rollout.code.search import has_module
from storage.errors import InputError, nearest
from training.config.keys import Config, known_keys
from training.config.overrides import Override, from_mapping, parse

RECIPES = Path(__file__).parents[1] / "recipes"
QUICK_START = "quickstart"
MAX_BYTES = 1 << 20
DATA_KEYS = {"data.train", "data.demonstrations", "replay.sources"}
# Keys whose values may name files that lie beside the recipe.
_FILE_KEYS = {"model.name", "teacher.name", "data.train", "data.demonstrations", "data.eval", "data.chat_template"}
_CODE_KEYS = {"reward.functions", "rollout.agent", "rollout.env", "rollout.tools", "train.advantage", "train.loss"}

Recipe = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def recipes() -> dict[str, str]:
    """The shipped recipes, each with its first line."""
    return {path.stem: path.read_text().partition("\n")[0].lstrip("# ") for path in sorted(RECIPES.glob("*.toml"))}


def load_config(recipe: Recipe = None, *overrides: str) -> Config:
    """A config from a shipped recipe's name, a TOML file, a dict or a `Config`, changed by `key=value` overrides.

    With no recipe, and none of `data.train`, `data.demonstrations` and `replay.sources`, it is the quick start's.

        load_config("gsm8k", "train.lr=1e-6")
        load_config({"model": {"name": "my-model"}, "data.train": "prompts.jsonl"})
    """
    changes = [parse(override) for override in overrides]
    if isinstance(recipe, Config):
        recipe = recipe.model_dump(exclude_unset=True)
    if recipe is None or isinstance(recipe, Mapping):
        changes = [*from_mapping(recipe or {}), *changes]
        has_data = any(".".join(change.path[:2]) in DATA_KEYS for change in changes)
        tree = {} if has_data else _read(QUICK_START)
    else:
        tree = _read(os.fspath(recipe))
    return _validate(tree, changes)


def config_from(
    settings: Mapping[str, Any], overrides: Iterable[str], typed_in: Path | None = None, same_run: bool = False
) -> Config:
    """A config from `settings`, such as a run's stored ones, and `key=value` overrides. No recipe is involved.

    The cluster that a run ran on does not carry over, though the `same_run` keeps its limits on time and restarts. If
    the config is to be used in another folder than the one it was `typed_in`, the overrides' files are found from that.
    """
    limits = {key: value for key, value in settings.get("cluster", {}).items() if key not in ("address", "workers")}
    changes = [parse(override) for override in overrides]
    if typed_in:
        changes = [change._replace(value=_files_in(typed_in, change.path, change.value)) for change in changes]
    return _validate({}, [*from_mapping({**settings, "cluster": limits if same_run else {}}), *changes])


def _validate(tree: dict[str, Any], changes: Sequence[Override]) -> Config:
    for change in changes:
        change.apply(tree)
    typed = {change.path: change.text for change in changes if change.text is not None}
    while True:
        try:
            config = Config.model_validate(tree)
            # Both say how long fine-tuning goes on, so a number of steps replaces the epochs that were given before it.
            lengths = [change.path for change in changes if change.path in (("run", "steps"), ("train", "epochs"))]
            by_steps = config.fine_tunes and lengths[-1:] == [("run", "steps")]
            return config.replace("train", epochs=None) if by_steps else config
        except ValidationError as error:
            problems = error.errors()
        # `run.dir=2024` is a number to TOML, and means a folder.
        mistyped = [path for path in typed if any(p["loc"] == path and p["type"] == "string_type" for p in problems)]
        if not mistyped:
            problems.sort(key=lambda problem: problem["type"] != "extra_forbidden")
            raise InputError("\n".join(dict.fromkeys(map(_explain, problems[:5]))))
        for path in mistyped:
            Override(path, typed.pop(path)).apply(tree)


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
        if isinstance(section, dict):
            tree[title] = {key: _files_in(path.parent, (title, key), value) for key, value in section.items()}
    return tree


def _files_in(folder: Path, path: Sequence[str], value: Any) -> Any:
    """The `value` of the key at `path`, with the files that it names in `folder` made to start from there."""
    key = ".".join(path[:2])
    if key == "rollout.command":
        return _arguments_beside(folder, value)
    return _beside(folder, value, key in _CODE_KEYS) if key in _FILE_KEYS | _CODE_KEYS else value


def _arguments_beside(folder: Path, command: Any) -> Any:
    """An argument that names a file beside the recipe means that file."""
    if isinstance(command, str):
        with suppress(ValueError):  # Its key says what is wrong with it.
            return shlex.join(_arguments_beside(folder, shlex.split(command)))
    if not isinstance(command, list):
        return command
    paths = [os.path.join(folder, word) if isinstance(word, str) else "" for word in command]
    return [path if os.path.isfile(path) else word for word, path in zip(command, paths, strict=True)]


def _beside(folder: Path, value: Any, only_code: bool) -> Any:
    """A relative path or a module in a recipe means the one beside the recipe, if there is one."""
    if isinstance(value, list):
        return [_beside(folder, item, only_code) for item in value]
    if isinstance(value, dict):
        keys = ["path"] if "path" in value else list(value)
        return value | {key: _beside(folder, value[key], only_code) for key in keys}
    if only_code and isinstance(value, str) and value.startswith(MCP) and "://" not in value.partition(" ")[0]:
        return MCP + _arguments_beside(folder, value.removeprefix(MCP))
    if not isinstance(value, str) or not 0 < len(value) < 256 or (only_code and not is_code(value)):
        return value
    is_there = bool(glob.glob(re.sub(r"@\w+$", "", value), root_dir=folder, recursive=True))
    if is_code(value) and not is_there:
        target = target_of(value)
        is_there = os.path.exists(folder / target) if target.endswith(".py") else has_module(folder, target)
    return str(folder / value) if is_there else value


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
