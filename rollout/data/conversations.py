"""From a row to a demonstration: messages, a prompt with its completion, ShareGPT's layout or Alpaca's."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from rollout.data import layout
from rollout.data.cells import KeyPath, decoded, folded, key_path, listed, message_of, schemas_of, text_of, value_at
from rollout.data.config import DataConfig, Source
from rollout.data.formats import Row
from rollout.data.layout import ANSWER_COLUMNS, PROMPT_COLUMNS, RowLayout
from rollout.data.pictures import placed
from rollout.records import Demonstration, Message, Prompt, is_imitated

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("completion", "response", "output")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_SPEAKERS |= {"model": "assistant", "observation": "tool", "function_response": "tool"}


def is_header(cells: list[str], source: Source, config: DataConfig) -> bool:
    own = {*CONVERSATION_COLUMNS, "instruction", *PROMPT_COLUMNS}
    return not own.isdisjoint(map(folded, cells)) or layout.is_header(cells, source, config)


class ConversationLayout:
    """How one table's rows become demonstrations. Its methods raise ValueError, and the caller says where."""

    def __init__(self, first: Row, source: Source, config: DataConfig) -> None:
        self._config, self._answers = config, list(filter(None, [source.answer_column, config.answer_column]))
        # The section's two names may be meant for the run's prompts, so they count only where they are there.
        asked = [source.prompt_column] if source.prompt_column else [config.prompt_column, *PROMPT_COLUMNS]
        asked_at = key_path(filter(None, asked), first) or key_path(["instruction"] * (not source.prompt_column), first)
        named = [source.prompt_column] if source.prompt_column else CONVERSATION_COLUMNS
        self._whole_at = () if source.answer_column else key_path(named, first)
        said = [*COMPLETION_COLUMNS, config.answer_column, "solution", *ANSWER_COLUMNS]
        self._reply_at = key_path([source.answer_column] if source.answer_column else filter(None, said), first)
        for name, found in (("prompt_column", asked_at), ("answer_column", self._reply_at)):
            if getattr(source, name) and not found:
                raise ValueError(f"{name} {getattr(source, name)!r} is not there; {listed(first)}")
        self._reply_at = self._reply_at if asked_at or config.prompt_template else ()
        if not (self._whole_at or self._reply_at):
            raise ValueError(
                "found no messages, conversations, prompt with completion, or instruction with output; give the source "
                f"a prompt_column and an answer_column; {listed(first)}"
            )
        self._is_alpaca = [*map(folded, asked_at)] == ["instruction"]
        own = source.model_copy(update={"prompt_column": ".".join(asked_at) or None, "answer_column": None})
        plain = config.model_copy(update={"last_reply": None, "answer_column": None, "prompt_column": None})
        self._new_layout = partial(RowLayout, source=own, config=plain)
        self._prompts: RowLayout | None = None
        self._asked_at: KeyPath = asked_at

    @property
    def identity(self) -> object:
        return [self._whole_at or self._asked_at, self._reply_at]

    def has_completion(self, row: Row) -> bool:
        """Whether `row` ends with a reply that the settings do not take for an answer to score against."""
        if self._is_whole(row):
            return not self._config.last_reply and _ends_with_reply(value_at(row, self._whole_at))
        return folded(self._reply_at[0]) in COMPLETION_COLUMNS and not key_path(self._answers, {self._reply_at[0]: ""})

    def check(self, row: Row) -> None:
        if self._is_whole(row):
            self._split(row)
        else:
            self._prompts = self._prompts or self._new_layout(row)
            self._prompts.check(self._with_input(row))
            self._replies(row)
            self._history(row)
        self._tools(row)

    def finished(self) -> "ConversationLayout":
        self._prompts = self._prompts and self._prompts.finished()
        return self

    def demonstration(self, row: Row, dataset: str) -> Demonstration:
        if self._prompts and not self._is_whole(row):
            prompt, replies = self._prompts.prompt(self._with_input(row), dataset), self._replies(row)
            *before, asked = prompt.messages
            messages = [*before, *self._history(row), asked]
        else:
            messages, replies = self._split(row)
            identity = hashlib.sha256(json.dumps([messages, replies], sort_keys=True).encode()).hexdigest()[:16]
            prompt = Prompt(identity, dataset, [])
        has_system = any(message["role"] == "system" for message in messages[:1])
        if system := self._config.system_prompt or (
            "" if has_system else text_of(_cell(row, "system", "system_prompt"))
        ):
            messages = [{"role": "system", "content": system}, *messages[has_system:]]
        # The conversation is stored as it was rendered, so the row need not hold it again.
        others = {key: cell for key, cell in row.items() if (key,) not in (self._whole_at, self._reply_at)}
        return Demonstration(replace(prompt, messages=messages, row=others, tools=self._tools(row)), replies)

    def _split(self, row: Row) -> tuple[list[Message], list[Message]]:
        """What comes before the assistant's first answer, and the rest."""
        turns = decoded(value_at(row, self._whole_at))
        if not isinstance(turns, list):
            raise ValueError(f"{'.'.join(self._whole_at)!r} should be a list of messages, not {turns!r:.60}")
        messages = _joined(placed(list(map(_turn, turns)), row, self._config.image_column))
        first = next((at for at, message in enumerate(messages) if at and is_imitated(message)), len(messages))
        return messages[:first], messages[first:]

    def _is_whole(self, row: Row) -> bool:
        """Messages that end with a question are only a prompt, if a column has the reply."""
        if not (self._whole_at and self._reply_at and text_of(value_at(row, self._reply_at)).strip()):
            return bool(self._whole_at)
        return _ends_with_reply(value_at(row, self._whole_at))

    def _replies(self, row: Row) -> list[Message]:
        """A completion may itself be JSON with a key called role."""
        turns = decoded(said := value_at(row, self._reply_at))
        turns = turns if isinstance(turns, list) else [turns]
        roles = [one.get("role") if isinstance(one, dict) else None for one in turns]
        if all(roles) and "assistant" in roles:
            return _joined(list(map(_turn, turns)))
        return [{"role": "assistant", "content": text_of(said)}]

    def _with_input(self, row: Row) -> Row:
        given = text_of(_cell(row, "input", "context")) if self._is_alpaca and not self._config.prompt_template else ""
        if not given.strip():
            return row
        return row | {self._asked_at[0]: f"{text_of(value_at(row, self._asked_at))}\n\n{given}"}

    def _history(self, row: Row) -> list[Message]:
        pairs = (decoded(_cell(row, "history")) or []) if self._is_alpaca else []
        if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
            raise ValueError(f"history should be a list of pairs, each a question and its answer, not {pairs!r:.60}")
        roles = ("user", "assistant")
        return [{"role": r, "content": text_of(text)} for pair in pairs for r, text in zip(roles, pair, strict=True)]

    def _tools(self, row: Row) -> list[dict[str, Any]]:
        cell = decoded(_cell(row, self._config.tools_column)) if self._config.tools_column else None
        if cell and not schemas_of(cell):
            raise ValueError(
                f"{self._config.tools_column!r} is not a list of tools' schemas: {cell!r:.60}. "
                'To leave that column out, set data.tools_column=""'
            )
        return schemas_of(cell) if cell else []


def _cell(row: Row, *names: str) -> Any:
    return value_at(row, key_path(names, row))


def _turn(item: Any) -> Message:
    """A message, or a turn of ShareGPT's."""
    item = decoded(item)
    if not isinstance(item, dict):
        return message_of(item)
    speaker = str(item.get("role") or item.get("from")).lower()
    rest = {key: cell for key, cell in item.items() if key not in ("role", "from", "value")}
    rest |= {"content": item["value"]} if item.get("value") is not None else {}
    if speaker != "function_call":
        thinks = any(rest.get(key) for key in _THOUGHTS)
        rest |= {"content": ""} if thinks and rest.get("content") is None else {}
        return message_of({"role": _SPEAKERS.get(speaker, speaker), **rest})
    calls = decoded(rest.get("content"))
    if not isinstance(calls, list | dict):
        raise ValueError(f"a function_call should be JSON with a name and arguments, not {calls!r:.80}")
    calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _joined(messages: list[Message]) -> list[Message]:
    """Some data sets give a turn's thought, text and calls as several messages. A model writes them in one go."""
    joined: list[Message] = []
    for (role, _), run in groupby(messages, lambda one: (one["role"], one.get("weight") == 0)):
        if len(parts := list(run)) == 1 or role != "assistant":
            joined += parts
            continue
        texts = {key: "\n\n".join(str(one[key]) for one in parts if one.get(key)) for key in ("content", *_THOUGHTS)}
        calls = [decoded(one.get("tool_calls") or one.get("function_call") or []) for one in parts]
        own = texts | {"tool_calls": [call for some in calls for call in (some if isinstance(some, list) else [some])]}
        joined.append(parts[0] | {key: value for key, value in own.items() if value})
    return joined


def _ends_with_reply(cell: Any) -> bool:
    turns = decoded(cell)
    try:
        return isinstance(turns, list) and len(turns) > 1 and _turn(turns[-1])["role"] == "assistant"
    except ValueError:
        return False
