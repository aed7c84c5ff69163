"""A trajectory as a conversation whose sampled tokens carry their numbers."""

import base64
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, dropwhile, groupby, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from storage import images
from storage.errors import DamageError, InputError, nearest
from storage.history import History
from storage.tensors import open_group
from storage.views.overview import clip
from storage.views.pages import render
from storage.views.rollouts import Rollout, Rollouts
from storage.views.text import rollout_text

COLOURS = ("logprob", "gap", "version", "teacher")
# Bytes that never make a character must not swallow the rest of a turn.
MAX_JOINED = 32
THUMBNAIL = 256


class Piece(NamedTuple):
    """Whole characters: one sampled token, the few that share a character, or a stretch that was not sampled."""

    speaker: Literal["given", "model", "shown", "skipped"]
    text: str
    logprob: float | None = None
    gap: float | None = None
    """The trainer's logprob minus the sampler's, if the trainer computed it."""
    version: int | None = None
    teacher: float | None = None
    """The teacher's logprob minus the sampler's, if there was a teacher."""
    picture: str | None = None
    """If the text is an image's mark, that image, small, as a data URL."""

    def shades(self) -> str:
        """The CSS variables from which each colouring takes its strength or its hue."""
        unlikely, apart = 1 - math.exp(min(0.0, self.logprob or 0.0)), math.sqrt(min(1.0, abs(self.gap or 0.0)))
        shades = f"--l:{unlikely:.2f};--g:{apart:.2f};--v:{(210 + 67 * (self.version or 0)) % 360}"
        if self.teacher is None:
            return shades
        return f"{shades};--t:{1 - math.exp(-abs(self.teacher) / 2):.2f};--h:{150 if self.teacher > 0 else 350}"


@dataclass(frozen=True, repr=False)
class Conversation:
    """One trajectory, which displays in a notebook's cell and prints as text."""

    rollout: Rollout
    pieces: list[Piece]
    colour: str = "logprob"

    def turns(self) -> list[tuple[str, list[Piece]]]:
        return [(speaker, list(pieces)) for speaker, pieces in groupby(self.pieces, lambda piece: piece.speaker)]

    def __repr__(self) -> str:
        return rollout_text(self.rollout, [(who, "".join(one.text for one in own)) for who, own in self.turns()])

    def _repr_html_(self) -> str:
        return render("cell.html", conversation=self)


def conversation(history: History, trajectory_id: str, colour: str) -> Conversation:
    if colour not in COLOURS:
        raise InputError(f"there is no colour {colour!r}; {nearest(str(colour), COLOURS)}")
    rollout = Rollouts(history).named(trajectory_id)
    return Conversation(rollout, Reader(history).pieces(rollout), colour)


class Reader:
    """Turns a run's stored rows into conversations. It owns the run's tokenizer, if that can be found."""

    def __init__(self, history: History) -> None:
        self._history, self._tokenizer = history, _tokenizer(history)
        self._step: int | None = None
        self._thumbnail = lru_cache(256)(self._read_thumbnail)
        self._trained: dict[str, np.ndarray] = {}
        self.missing: set[str] = set()
        """What is wrong with each step's tensors, and each image, that could not be read."""

    def pieces(self, rollout: Rollout, limit: int | None = None) -> list[Piece]:
        """With a `limit`, only that many sampled tokens, from both ends, and long given stretches are clipped."""
        row, characters = rollout.row, limit and 4 * limit
        if self._tokenizer and row["token_ids"]:
            pieces = self._decode(rollout, self._tokenizer, limit)
        else:
            pieces = (Piece(speaker, text) for speaker, text in self.turns(rollout))
        pieces = self._with_pictures(pieces, row["images"]) if row["images"] else pieces
        return [piece._replace(text=clip(piece.text, characters)) for piece in pieces]

    def turns(self, rollout: Rollout) -> list[tuple[Literal["given", "model"], str]]:
        """The prompt, and then what the model wrote and what it was told in between, as whole texts."""
        row, turns = rollout.row, list[tuple[Literal["given", "model"], str]]()
        runs = [(own, len(list(run))) for own, run in groupby(row["versions"] or (), lambda version: version >= 0)]
        if self._tokenizer and len(runs) > 2:
            spans = pairwise(accumulate((length for _, length in runs), initial=0))
            texts = (_text(self._tokenizer, row, *span) for span in spans)
            return [("model" if own else "given", text) for (own, _), text in zip(runs, texts, strict=True)]
        # With no tokens to go by, what the model was told is sought in the text.
        rest, messages = row["completion"] or "", json.loads(row["messages"] or "[]") if len(runs) != 2 else []
        later = dropwhile(
            lambda one: one["role"] != "assistant" or str(one.get("content") or "\0") in row["prompt"], messages
        )
        for said, told in pairwise(later):
            if told["role"] != "assistant" and isinstance(told.get("content"), str) and told["content"]:
                own = str(said.get("content") or "") if said["role"] == "assistant" else ""
                start = len(own) * rest.startswith(own)
                if (at := rest.find(told["content"], start)) >= 0:
                    end = at + len(told["content"])
                    turns, rest = (
                        [*turns, ("model", rest[: start or at]), ("given", rest[start or at : end])],
                        rest[end:],
                    )
        return [("given", row["prompt"] or ""), *turns, ("model", rest)]

    def _decode(self, rollout: Rollout, tokenizer: Tokenizer, limit: int | None) -> Iterator[Piece]:
        ids, logprobs, versions = (rollout.row[column] for column in ("token_ids", "logprobs", "versions"))
        teacher = rollout.row["teacher_logprobs"]
        trained, own = self._trainers(rollout), [version >= 0 for version in versions]
        sampled = np.flatnonzero(own).tolist()
        skipped = range(sampled[limit // 2], sampled[-limit // 2]) if limit and len(sampled) > limit else range(0)
        before = start = 0
        while start < len(ids):
            first = skipped.stop if start in skipped else start + 1 if own[start] else [*own, True].index(True, start)
            # The piece before is decoded too, since some tokenizers drop a space that begins a text.
            for end in range(first, first + MAX_JOINED):
                text = tokenizer.decode(ids[before:end], skip_special_tokens=False)
                if not text.endswith("\ufffd") or end == len(ids) or own[end] != own[start]:
                    break
            known = tokenizer.decode(ids[before:start], skip_special_tokens=False)
            text = text[len(known) :] if text.startswith(known) else tokenizer.decode(ids[start:end], False)
            if start in skipped:
                yield Piece("skipped", f"{end - start:,} tokens are left out")
            elif own[start]:
                logprob, trainers = (
                    sum(logprobs[start:end]),
                    math.nan if trained is None else float(trained[start:end].sum()),
                )
                if math.isnan(logprob):
                    yield Piece("shown", text, _known(trainers))
                else:
                    taught = sum(teacher[start:end]) if teacher else math.nan
                    yield Piece(
                        "model", text, logprob, _known(trainers - logprob), versions[end - 1], _known(taught - logprob)
                    )
            else:
                yield Piece("given", _text(tokenizer, rollout.row, start, end) if rollout.row["images"] else text)
            before, start = start, end

    def _with_pictures(self, pieces: Iterator[Piece], names: list[str]) -> Iterator[Piece]:
        marks = re.compile(f"<image:({'|'.join(map(re.escape, names))})>")
        for piece in pieces:
            for number, part in enumerate(marks.split(piece.text) if piece.speaker == "given" else [piece.text]):
                if number % 2:
                    yield Piece("given", f"<image:{part}>", picture=self._thumbnail(part))
                elif part or piece.speaker != "given":
                    yield piece._replace(text=part)

    def _read_thumbnail(self, name: str) -> str | None:
        try:
            picture = images.read(self._history.folder, name).open()
        except DamageError as error:
            self.missing.add(error.fault)
            return None
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.save(file := io.BytesIO(), "WEBP")
        return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _trainers(self, rollout: Rollout) -> np.ndarray | None:
        """The trainer's logprob of each token. One step's are kept, since rollouts come in step order."""
        outcome = self._history.outcomes.get(rollout.step or 0) if rollout.fate else None
        if outcome is None or not any(file.path.startswith("tensors/") for file in outcome.files):
            return None
        if self._step != outcome.step:
            self._step, self._trained = outcome.step, {}
            try:
                self._history.folder.verify(next(file for file in outcome.files if file.path.startswith("tensors/")))
                group = open_group(self._history.folder, outcome.files)
                ids, offsets, logprobs = (
                    np.asarray(group[f"steps/{outcome.step}/{name}"])
                    for name in ("trajectory_id", "offsets", "logprobs")
                )
                self._trained = dict(zip(ids, np.split(logprobs, offsets[1:]), strict=False))
            except DamageError as error:
                self.missing.add(error.fault)
            except FileNotFoundError:
                self.missing.add("the index of tensors/ is missing")
        return self._trained.get(rollout.row["trajectory_id"])


def _text(tokenizer: Tokenizer, row: dict[str, Any], start: int, end: int) -> str:
    """That of a stretch of a row's tokens, with a mark in place of each image's."""
    text, index = "", np.asarray(row["image_index"] or (), np.int32)
    for number in np.unique(index[start:end][index[start:end] >= 0]):
        first, last = np.flatnonzero(index == number)[[0, -1]]
        text += tokenizer.decode(row["token_ids"][start:first], False) + f"<image:{row['images'][number]}>"
        start = last + 1
    return text + tokenizer.decode(row["token_ids"][start:end], False)


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _tokenizer(history: History) -> Tokenizer | None:
    """That of the newest export, or of the base model if it is on this machine. Nothing is fetched from the hub."""
    models, pins, name = history.saved["model"], history.record.pins, "tokenizer.json"
    for file in models[max(models)].files if models else ():
        # A run is often copied without its models.
        with suppress(DamageError):
            if file.path.endswith(f"/{name}"):
                return Tokenizer.from_buffer(history.folder.read(file))
    path = pins and (try_to_load_from_cache(pins.model, name, revision=pins.revision) if pins.revision else None)
    path = path or (pins and f"{pins.model}/{name}")
    with suppress(OSError, ValueError):
        return Tokenizer.from_buffer(Path(path).read_bytes()) if isinstance(path, str) else None
    return None
