"""A run's rollouts as a data set: conversations to fine-tune on, or pairs of a chosen and a rejected answer."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

from rollout.chat.pictures import as_parts
from rollout.chat.replies import Reader
from rollout.chat.tokenizer import load_tokenizer
from rollout.model.source import starting_folder
from rollout.records import Message, Schema
from rollout.text import common_length
from storage import images
from storage.errors import InputError
from storage.folder import Folder, unique
from storage.history import History
from storage.images import MARK
from storage.query import Query
from storage.rows import ROWS, sources_to_learn_from
from training.preflight import read_template

Row = dict[str, Any]
_COLUMNS = ["trajectory_id", "episode_id", "group_id", "messages", "task", "tools", "reward", "finish_reason"]


@dataclass(frozen=True)
class _Talk:
    row: Row
    messages: list[Message]
    given: int
    """How many of them are the prompt's, and whole."""
    tools: list[Schema]


def export_rows(history: History, out: Path, text: str | None, pairs: bool) -> list[str]:
    """Write JSON lines to `out`, which appears only once it is whole. Returns what there is to say."""
    if out.suffix != ".jsonl" or out.exists():
        raise InputError(f"--out: {out} " + ("is already there" if out.exists() else "should end in .jsonl"))
    query, (reader, notes) = None if text is None else Query(text, ROWS), _reader(history)
    counts, partial = Counter[str](), out.with_name(f".{out.name}-{unique()}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8") as file:
            for talks in _groups(history, query, reader):
                for line, learnt in _pair(talks) if pairs else map(_conversation, talks):
                    line = _with_images(line, history.folder, out.with_name(f"{out.stem}-images"))
                    file.write(json.dumps(line, ensure_ascii=False) + "\n")
                    counts.update(lines=1, cut=learnt.row["finish_reason"] == "length")
                    counts.update(rendered=not history.record.pins and json.loads(learnt.row["task"])["is_text"])
        if not counts["lines"]:
            what = "group with two rewards and two answers" if pairs else "rollout"
            raise InputError(f"{history.folder.url} has no {what}" + (f" that matches {text!r}" if text else ""))
        os.replace(partial, out)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
    if counts["cut"]:
        notes.append(
            f"{counts['cut']:,} of them were cut off at a limit, and would teach a model to stop there. "
            """To leave them out, add finish_reason == "stop" to the query."""
        )
    if counts["rendered"]:
        notes.append(
            f"{counts['rendered']:,} of them have a prompt that was imported as text, after its chat template. "
            "Fine-tuning on the file would apply a template again, so replay the run instead, with "
            "train.algorithm=sft and replay.sources"
        )
    return [f"Wrote {counts['lines']:,} {'pairs' if pairs else 'conversations'} to {out}.", *notes]


def _reader(history: History) -> tuple[Reader, list[str]]:
    """For the formats in which the run's model writes its thoughts and calls."""
    if not (pins := history.record.pins):
        return Reader(""), []
    try:
        given = read_template(history.origin.config.get("data", {}).get("chat_template"))
        folder = starting_folder(pins.model, pins.revision, weights=False)
        return Reader(given or str(load_tokenizer(str(folder))[1].chat_template)), []
    except InputError as error:
        return Reader(""), [
            f"Only the commonest formats of calls and thoughts were read, for lack of the model: {error}"
        ]


def _groups(history: History, query: Query | None, reader: Reader) -> Iterator[list[_Talk]]:
    """For each group, the conversations of its episodes that have a matching row."""
    for source in sources_to_learn_from(history, query):
        wanted = set(source.read(history.folder, ["episode_id"], query)["episode_id"].to_pylist())
        rows = source.read(history.folder, _COLUMNS).to_pylist() if wanted else []
        for _, own in groupby((row for row in rows if row["episode_id"] in wanted), itemgetter("group_id")):
            stored: list[tuple[Row, list[Message]]] = [*((row, json.loads(row["messages"])) for row in own), ({}, [])]
            talks = []
            for (row, messages), (later, more) in pairwise(stored):
                # A later segment may go on with the same conversation, and then holds all of it.
                if later.get("episode_id") != row["episode_id"] or more[: len(messages)] != messages:
                    talks.append(_talk(row, messages, reader))
            yield talks


def _talk(row: Row, messages: list[Message], reader: Reader) -> _Talk:
    """With thoughts and calls in fields of their own, which any model's template can then spell in its own way."""
    tools, given = json.loads(row["tools"] or "[]"), common_length(json.loads(row["task"])["messages"], messages)
    parsed = list(messages)
    for index in range(given, len(messages)):
        message, is_answered = messages[index], any(one["role"] == "tool" for one in messages[index + 1 :][:1])
        if message["role"] == "assistant" and not message.get("tool_calls") and isinstance(message["content"], str):
            reply = reader.read(message["content"], tools)
            thought, said = reader.split(message["content"])
            if reply.calls and all(reply.calls) and (tools or is_answered):
                parsed[index] = message | reply.message()
            elif thought is not None:
                parsed[index] = message | {
                    "reasoning_content": thought,
                    "content": said if reply.calls else reply.content,
                }
    return _Talk(row, parsed, given, tools)


def _conversation(talk: _Talk) -> tuple[Row, _Talk]:
    messages = [
        message | {"weight": 0} if index < talk.given and message["role"] == "assistant" else message
        for index, message in enumerate(talk.messages)
    ]
    about = {name: talk.row[name] for name in ("trajectory_id", "reward")}
    return {"messages": messages} | ({"tools": talk.tools} if talk.tools else {}) | about, talk


def _pair(talks: list[_Talk]) -> Iterator[tuple[Row, _Talk]]:
    """The group's best and worst, from the reply at which they part."""
    scored = [talk for talk in talks if talk.row["reward"] is not None]
    if not scored:
        return
    best, worst = (pick(scored, key=lambda talk: talk.row["reward"]) for pick in (max, min))
    shared = common_length(best.messages, worst.messages)
    chosen, rejected = best.messages[shared:], worst.messages[shared:]
    part_at_a_reply = all(rest and rest[0]["role"] == "assistant" for rest in (chosen, rejected))
    if best.row["reward"] > worst.row["reward"] and shared and part_at_a_reply:
        line = {"prompt": best.messages[:shared], "chosen": chosen, "rejected": rejected}
        scores = {"score_chosen": best.row["reward"], "score_rejected": worst.row["reward"]}
        yield line | ({"tools": best.tools} if best.tools else {}) | scores, best


def _with_images(line: Row, run: Folder, folder: Path) -> Row:
    """If it has images: with content parts, and their paths in `images`. The files go in `folder`, beside the lines."""
    sides = [side for side in ("messages", "prompt", "chosen", "rejected") if side in line]
    names = [name for side in sides for one in line[side] for name in MARK.findall(str(one.get("content")))]
    shown = [images.read(run, name) for name in names if run.stamp(images.path_of(name))]
    if not shown:
        return line
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{image.id}.{images.suffix_of(image)}" for image in shown]
    for path, image in zip(paths, shown, strict=True):
        path.write_bytes(image.data)
    parts = {side: [one | {"content": as_parts(one.get("content") or "")} for one in line[side]] for side in sides}
    return line | parts | {"images": [f"{folder.name}/{path.name}" for path in paths]}
