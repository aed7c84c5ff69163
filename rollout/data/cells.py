"""What a row's cells hold, whichever format they were saved in, and how a column is found by its name."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rollout.data.formats import Row
from rollout.records import Message, Schema

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

KeyPath = tuple[str, ...]
"""A column, then keys inside it."""


def message_of(item: Any) -> Message:
    item = decoded(item)
    if not isinstance(item, dict) or item.get("role") not in _ROLES:
        raise ValueError(f"a message needs a role (system, user, assistant or tool) and content, unlike {item!r:.80}")
    content = item.get("content")
    if len(item) == 2 and isinstance(content, str):
        return {"role": item["role"], "content": content}
    if isinstance(content, list) and all(isinstance(value_at(part, ("text",)), str) for part in content):
        content = "".join(value_at(part, ("text",)) for part in content)
    elif content is None and (item.get("tool_calls") or item.get("function_call")):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f"a message's content should be text, not {content!r:.80}")
    return _without_nulls(item) | {"content": content}


def schemas_of(cell: Any) -> list[Schema]:
    """The tools that a cell describes, as OpenAI's or Anthropic's APIs do. A cell of anything else describes none."""
    schemas = []
    for item in cell if isinstance(cell, list) else [cell]:
        item = _without_nulls(decoded(item))
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return []
        parameters = decoded(function.get("parameters", function.get("input_schema")))
        if parameters is None and "description" not in function:
            return []
        parameters = parameters if isinstance(parameters, dict) else {}
        if not isinstance(parameters.get("type"), str) and "properties" not in parameters:
            parameters = {"type": "object", "properties": parameters}  # Some data sets list just the arguments.
        parameters.setdefault("properties", {})
        own = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
        schemas.append({"type": "function", "function": own})
    return schemas


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct of a column the same keys, and chat templates ask whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def decoded(value: Any) -> Any:
    """The list or dict that a cell spells as JSON or, as pandas writes CSV, as Python. Anything else is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _python_literal(text: str) -> Any:
    # Set notation and LaTeX are far commoner than Python in a cell, and parsing them prints warnings.
    if not re.match(r"[\[{\s]+'", text):
        raise ValueError(text)
    return json.loads(json.dumps(ast.literal_eval(text.strip())))


def canonical(value: Any) -> Any:
    """What is left of a value whichever format it is saved in: text, with no nulls or empty cells."""
    value = decoded(value)
    if isinstance(value, dict):
        return {key: text for key, item in value.items() if (text := canonical(item)) != ""}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    text = text_of(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    # pandas turns whole numbers into floats when their column has a gap.
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def text_of(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def key_path(names: Iterable[str], row: Row) -> KeyPath:
    """Where the first of `names` that `row` has is, or () if it has none. Dots lead into a column."""
    for name in names:
        if (column := _column(name, row)) is not None:
            return (column,)
        head, _, rest = name.partition(".")
        column = _column(head, row)
        inner = None if column is None else decoded(row[column])
        if column and isinstance(inner, dict) and (inside := key_path([rest], inner)):
            return (column, *inside)
    return ()


def _column(name: str, row: Row) -> str | None:
    matches = [name] if name in row else [column for column in row if folded(column) == folded(name)]
    if len(matches) > 1:
        raise ValueError(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}; rename one")
    return matches[0] if matches else None


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def value_at(value: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(value, dict) and not isinstance(value := decoded(value), dict):
            return None
        value = value.get(key)
    return value if path else None


def listed(row: Row) -> str:
    return f"the columns are {list(row)!r:.300}"
