"""From a row to a prompt: which columns to read, the messages in them, the prompt template and the id."""

import hashlib
import json
import re
from contextlib import suppress

from rollout.data.cells import (
    KeyPath,
    canonical,
    decoded,
    folded,
    key_path,
    listed,
    message_of,
    schemas_of,
    text_of,
    value_at,
)
from rollout.data.config import DataConfig, Source
from rollout.data.formats import Row
from rollout.data.pictures import placed
from rollout.records import Message, Prompt, Schema

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_TEMPLATE_PART = re.compile(
    r"""\{\{(?P<escaped>[^{}]*)\}\}
    | \\[A-Za-z]{2,}(?:\{[^{}]*\})+  # LaTeX: \boxed{answer} must not give the answer away
    | \{(?P<column>[^\W\d][\w .-]*)\}""",
    re.VERBOSE,
)


def is_header(cells: list[str], source: Source, config: DataConfig) -> bool:
    """Whether a line of a CSV file names a column that the prompt is made from."""
    named = source.prompt_column or config.prompt_column
    wanted = [named] if named else [*PROMPT_COLUMNS, *_placeholders(config.prompt_template)]
    return not {folded(name) for name in wanted}.isdisjoint(map(folded, cells))


class RowLayout:
    """How one table's rows become prompts. Its methods raise ValueError, and the caller says where."""

    def __init__(self, first: Row, source: Source, config: DataConfig) -> None:
        self._config = config
        self._named_prompt = source.prompt_column or config.prompt_column
        self._named_answer = source.answer_column or config.answer_column
        self._placeholders: dict[str, KeyPath] = dict.fromkeys(_placeholders(config.prompt_template), ())
        self.prompt_at = key_path([self._named_prompt] if self._named_prompt else PROMPT_COLUMNS, first)
        self.answer_at: KeyPath = ()
        self.tools_at: KeyPath = ()
        self.columns: Row = {}
        """Every column seen, with its first value that is not null."""
        self._filled: set[str] = set()
        if config.prompt_template and not self._placeholders:
            raise ValueError(f"data.prompt_template has no placeholder such as {{prompt}}; {listed(first)}")
        if not self.prompt_at and self._named_prompt:
            raise ValueError(f"prompt_column {self._named_prompt!r} is not there; {listed(first)}")
        if not self.prompt_at and (not self._placeholders or "prompt" in self._placeholders):
            raise ValueError(f"found no prompt, question or problem; set data.prompt_column; {listed(first)}")
        # A chat data set's `messages` end with the reference answer, which the model would be asked to continue.
        self._may_continue = bool(self._named_prompt) or [*map(folded, self.prompt_at)] != ["messages"]

    @property
    def identity(self) -> object:
        return [self.prompt_at, self.answer_at]

    def check(self, row: Row) -> None:
        """Refuse a row with no prompt, and note its columns."""
        if not self._filled.issuperset(row):
            for column in row:
                if column not in self._filled:
                    self.columns[column] = row[column]
                    if row[column] is not None:
                        self._filled.add(column)
        if self.prompt_at:
            messages = self._messages(row)[0]
            # The template may have the places for its images.
            placed(
                [*messages, {"role": "user", "content": self._config.prompt_template or ""}],
                row,
                self._config.image_column,
            )
        elif not any(text_of(value_at(row, key_path([name], row))).strip() for name in self._placeholders):
            raise ValueError("the row has no prompt: every column of data.prompt_template is empty")

    def finished(self) -> "RowLayout":
        """Find the columns that the first row need not have."""
        self.answer_at = key_path([self._named_answer] if self._named_answer else ANSWER_COLUMNS, self.columns)
        if self._named_answer and not self.answer_at:
            raise ValueError(f"answer_column {self._named_answer!r} is not there; {listed(self.columns)}")
        if (named := self._config.tools_column) not in ("", "tools") and not key_path([named], self.columns):
            raise ValueError(f"data.tools_column {named!r} is not there; {listed(self.columns)}")
        for name in self._placeholders:
            self._placeholders[name] = self.prompt_at if name == "prompt" else key_path([name], self.columns)
            if not self._placeholders[name]:
                raise ValueError(
                    f"data.prompt_template has {{{name}}}, which is not a column (write {{{{{name}}}}} to keep "
                    f"the braces); {listed(self.columns)}"
                )
        with suppress(ValueError):  # Two columns that could be it are no reason to refuse data that needs neither.
            tools_at = key_path([named], self.columns) if named else ()
            self.tools_at = () if tools_at in self._placeholders.values() else tools_at
        return self

    def prompt(self, row: Row, dataset: str) -> Prompt:
        row = dict.fromkeys(self.columns) | row
        messages, is_text = self._messages(row) if self.prompt_at else ([], True)
        answer = value_at(row, self.answer_at)
        if self._config.last_reply and messages and messages[-1]["role"] == "assistant":
            reply = messages.pop()
            answer = reply["content"] or reply.get("tool_calls") if self._config.last_reply == "answer" else answer
        others = {folded(key): value for key, value in row.items() if (key,) not in (self.prompt_at, self.answer_at)}
        identity = json.dumps([messages, canonical(answer), canonical(others)], sort_keys=True)
        if template := self._config.prompt_template:
            messages = messages or [{"role": "user", "content": ""}]
            asked = next(message for message in reversed(messages) if message["role"] == "user")
            asked["content"] = self._fill(template, row, asked["content"])
        messages = placed(messages, row, self._config.image_column)
        if system := self._config.system_prompt:
            messages = [{"role": "system", "content": system}, *messages[messages[0]["role"] == "system" :]]
        prompt_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return Prompt(prompt_id, dataset, messages, answer, row, is_text, self.tools(row) or [])

    def tools(self, row: Row) -> list[Schema] | None:
        """The schemas of the row's tools, or None if its cell holds something else."""
        cell = decoded(value_at(row, self.tools_at))
        return (schemas_of(cell) or None) if cell else []

    def _messages(self, row: Row) -> tuple[list[Message], bool]:
        """The row's messages, as new objects, and whether it gave plain text."""
        value = value_at(row, self.prompt_at)
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            value = decoded(value)
            if isinstance(value, str):
                raise ValueError("the prompt begins as a list of messages but is not valid JSON")
        if isinstance(value, str):
            if value and not value.isspace():
                return [{"role": "user", "content": value}], True
        elif isinstance(value, list):
            messages = [message_of(item) for item in value]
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
                return asked if path == self.prompt_at else text_of(value_at(row, path))
            return match[0] if match["escaped"] is None else match[0][1:-1]

        return _TEMPLATE_PART.sub(replacement, template)


def _placeholders(template: str | None) -> list[str]:
    return [match["column"] for match in _TEMPLATE_PART.finditer(template or "") if match["column"]]
