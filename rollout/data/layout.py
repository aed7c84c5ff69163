"""From a row to a prompt: which columns to read, the messages in them, the prompt template and the id."""

import ast
import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rollout.data.config import DataConfig, Source
from rollout.data.formats import Row
from rollout.records import Message, Prompt, Schema

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_TEMPLATE_PART = re.compile(
    r"""\{\{(?P<escaped>[^{}]*)\}\}
    | \\[A-Za-z]{2,}(?:\{[^{}]*\})+  # LaTeX: \boxed{answer} must not give the answer away
    | \{(?P<column>[^\W\d][\w .-]*)\}""",
    re.VERBOSE,
)

KeyPath = tuple[str, ...]
"""A column, then keys inside it."""


def is_header(cells: list[str], source: Source, config: DataConfig) -> bool:
    """Whether a line of a CSV file names a column that the prompt is made from."""
    named = source.prompt_column or config.prompt_column
    wanted = [named] if named else [*_PROMPT_COLUMNS, *_placeholders(config.prompt_template)]
    return not {_folded(name) for name in wanted}.isdisjoint(map(_folded, cells))


class RowLayout:
    """How one table's rows become prompts. Its methods raise ValueError, and the caller says where."""

    def __init__(self, first: Row, source: Source, config: DataConfig) -> None:
        self._config = config
        self._named_prompt = source.prompt_column or config.prompt_column
        self._named_answer = source.answer_column or config.answer_column
        self._placeholders: dict[str, KeyPath] = dict.fromkeys(_placeholders(config.prompt_template), ())
        self.prompt_at = _key_path([self._named_prompt] if self._named_prompt else _PROMPT_COLUMNS, first)
        self.answer_at: KeyPath = ()
        self.tools_at: KeyPath = ()
        self.columns: Row = {}
        """Every column seen, with its first value that is not null."""
        self._filled: set[str] = set()
        if config.prompt_template and not self._placeholders:
            raise ValueError(f"data.prompt_template has no placeholder such as {{prompt}}; {_listed(first)}")
        if not self.prompt_at and self._named_prompt:
            raise ValueError(f"prompt_column {self._named_prompt!r} is not there; {_listed(first)}")
        if not self.prompt_at and (not self._placeholders or "prompt" in self._placeholders):
            raise ValueError(f"found no prompt, question or problem; set data.prompt_column; {_listed(first)}")
        # A chat data set's `messages` end with the reference answer, which the model would be asked to continue.
        self._may_continue = bool(self._named_prompt) or [*map(_folded, self.prompt_at)] != ["messages"]

    def check(self, row: Row) -> None:
        """Refuse a row with no prompt, and note its columns."""
        if not self._filled.issuperset(row):
            for column in row:
                if column not in self._filled:
                    self.columns[column] = row[column]
                    if row[column] is not None:
                        self._filled.add(column)
        if self.prompt_at:
            self._messages(row)
        elif not any(_text(_value(row, _key_path([name], row))).strip() for name in self._placeholders):
            raise ValueError("the row has no prompt: every column of data.prompt_template is empty")

    def finished(self) -> "RowLayout":
        """Find the columns that the first row need not have."""
        self.answer_at = _key_path([self._named_answer] if self._named_answer else _ANSWER_COLUMNS, self.columns)
        if self._named_answer and not self.answer_at:
            raise ValueError(f"answer_column {self._named_answer!r} is not there; {_listed(self.columns)}")
        if (named := self._config.tools_column) not in ("", "tools") and not _key_path([named], self.columns):
            raise ValueError(f"data.tools_column {named!r} is not there; {_listed(self.columns)}")
        for name in self._placeholders:
            self._placeholders[name] = self.prompt_at if name == "prompt" else _key_path([name], self.columns)
            if not self._placeholders[name]:
                raise ValueError(
                    f"data.prompt_template has {{{name}}}, which is not a column (write {{{{{name}}}}} to keep "
                    f"the braces); {_listed(self.columns)}"
                )
        with suppress(ValueError):  # Two columns that could be it are no reason to refuse data that needs neither.
            tools_at = _key_path([named], self.columns) if named else ()
            self.tools_at = () if tools_at in self._placeholders.values() else tools_at
        return self

    def prompt(self, row: Row, dataset: str) -> Prompt:
        row = dict.fromkeys(self.columns) | row
        messages, is_text = self._messages(row) if self.prompt_at else ([], True)
        answer = _value(row, self.answer_at)
        if self._config.last_reply and messages and messages[-1]["role"] == "assistant":
            reply = messages.pop()
            answer = reply["content"] or reply.get("tool_calls") if self._config.last_reply == "answer" else answer
        others = {_folded(key): value for key, value in row.items() if (key,) not in (self.prompt_at, self.answer_at)}
        identity = json.dumps([messages, _canonical(answer), _canonical(others)], sort_keys=True)
        if template := self._config.prompt_template:
            messages = messages or [{"role": "user", "content": ""}]
            asked = next(message for message in reversed(messages) if message["role"] == "user")
            asked["content"] = self._fill(template, row, asked["content"])
        if system := self._config.system_prompt:
            messages = [{"role": "system", "content": system}, *messages[messages[0]["role"] == "system" :]]
        prompt_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return Prompt(prompt_id, dataset, messages, answer, row, is_text, self.tools(row) or [])

    def tools(self, row: Row) -> list[Schema] | None:
        """The schemas of the row's tools, or None if its cell holds something else."""
        cell = _decoded(_value(row, self.tools_at))
        return (_schemas(cell) or None) if cell else []

    def _messages(self, row: Row) -> tuple[list[Message], bool]:
        """The row's messages, as new objects, and whether it gave plain text."""
        value = _value(row, self.prompt_at)
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            value = _decoded(value)
            if isinstance(value, str):
                raise ValueError("the prompt begins as a list of messages but is not valid JSON")
        if isinstance(value, str):
            if value and not value.isspace():
                return [{"role": "user", "content": value}], True
        elif isinstance(value, list):
            messages = [_message(item) for item in value]
            if self._placeholders and not any(message["role"] == "user" for message in messages):
                raise ValueError("the prompt has no user message for data.prompt_template to replace")
            has_reply = bool(messages) and messages[-1]["role"] == "assistant"
            if has_reply and not (self._may_continue or self._config.last_reply):
                raise ValueError(
                    "the messages end with an answer; set data.last_reply=answer to score against it, or "
                    'data.last_reply=drop to leave it out. To continue it, set data.prompt_column="messages"'
                )
            for message in messages[:-1] if has_reply and self._config.last_reply else messages:
                if message["content"].strip():
                    return messages, False
        elif value is not None:
            raise ValueError(f"the prompt should be text or a list of messages, not {value!r:.60}")
        raise ValueError(f"the row has no prompt: {'.'.join(self.prompt_at)!r} is empty or missing")

    def _fill(self, template: str, row: Row, asked: str) -> str:
        def replacement(match: re.Match[str]) -> str:
            if match["column"]:
                path = self._placeholders[match["column"]]
                return asked if path == self.prompt_at else _text(_value(row, path))
            return match[0] if match["escaped"] is None else match[0][1:-1]

        return _TEMPLATE_PART.sub(replacement, template)


def _message(item: Any) -> Message:
    item = _decoded(item)
    if not isinstance(item, dict) or item.get("role") not in _ROLES:
        raise ValueError(f"a message needs a role (system, user, assistant or tool) and content, unlike {item!r:.80}")
    content = item.get("content")
    if len(item) == 2 and isinstance(content, str):
        return {"role": item["role"], "content": content}
    if isinstance(content, list) and all(isinstance(_value(part, ("text",)), str) for part in content):
        content = "".join(_value(part, ("text",)) for part in content)
    elif content is None and (item.get("tool_calls") or item.get("function_call")):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f"a message's content should be text, not {content!r:.80}")
    return _without_nulls(item) | {"content": content}


def _schemas(cell: Any) -> list[Schema]:
    """The tools that a cell describes, as OpenAI's or Anthropic's APIs do. A cell of anything else describes none."""
    schemas = []
    for item in cell if isinstance(cell, list) else [cell]:
        item = _without_nulls(_decoded(item))
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return []
        parameters = _decoded(function.get("parameters", function.get("input_schema")))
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


def _decoded(value: Any) -> Any:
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


def _canonical(value: Any) -> Any:
    """What is left of a value whichever format it is saved in: text, with no nulls or empty cells."""
    value = _decoded(value)
    if isinstance(value, dict):
        return {key: text for key, item in value.items() if (text := _canonical(item)) != ""}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    text = _text(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    # pandas turns whole numbers into floats when their column has a gap.
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _placeholders(template: str | None) -> list[str]:
    return [match["column"] for match in _TEMPLATE_PART.finditer(template or "") if match["column"]]


def _key_path(names: Iterable[str], row: Row) -> KeyPath:
    """Where the first of `names` that `row` has is, or () if it has none. Dots lead into a column."""
    for name in names:
        if (column := _column(name, row)) is not None:
            return (column,)
        head, _, rest = name.partition(".")
        column = _column(head, row)
        inner = None if column is None else _decoded(row[column])
        if column and isinstance(inner, dict) and (inside := _key_path([rest], inner)):
            return (column, *inside)
    return ()


def _column(name: str, row: Row) -> str | None:
    matches = [name] if name in row else [column for column in row if _folded(column) == _folded(name)]
    if len(matches) > 1:
        raise ValueError(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}; rename one")
    return matches[0] if matches else None


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _value(value: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(value, dict) and not isinstance(value := _decoded(value), dict):
            return None
        value = value.get(key)
    return value if path else None


def _listed(row: Row) -> str:
    return f"the columns are {list(row)!r:.300}"
