"""From the name of a model to its files, and to the pins by which a resumed run knows it again."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from rollout.chat.template import Chat
from rollout.model.source import check_model, starting_folder
from storage import lineage
from storage.errors import InputError
from storage.events import Pins
from storage.folder import Folder
from storage.models import has_weights, model_folder, weights_fingerprint


class Pinned(NamedTuple):
    pins: Pins
    chat: Chat


def pin(
    key: str,
    name: str,
    before: Pins | None,
    weights: bool,
    template: str | None = None,
    template_args: dict[str, Any] | None = None,
    image_args: dict[str, Any] | None = None,
) -> Pinned:
    """The model that the config's `key` names. A hub id or a run means what it meant `before`, if that was pinned.

    Without `weights`, they are not downloaded and need not be there.
    """
    try:
        found = _identify(name, before, weights)
        folder = starting_folder(found.model, found.revision, weights)
        chat = Chat.load(str(folder), template, template_args, image_args)
        if not before or before.model != found.model:
            check_model(found.model, folder, chat.tokenizer)
    except InputError as error:
        raise InputError(str(error).replace("model.name", key)) from None
    # Weights that are not at hand are taken to be those that were pinned.
    fingerprint = before.weights if before and not has_weights(folder) else weights_fingerprint(folder)
    return Pinned(found.model_copy(update={"weights": fingerprint, "tokenizer": chat.fingerprint}), chat)


def pin_teacher(name: str, before: Pins | None, weights: bool, student: Chat, sees: bool) -> Pins:
    """It is given the student's token ids, so each must mean the same to it."""
    pins, chat = pin("teacher.name", name, before, weights)
    if sees and chat.images.why_not:
        raise InputError(f"teacher.name: the run has images, and {chat.images.why_not}")
    own = chat.tokenizer.get_vocab()
    if differing := [(n, token) for token, n in student.tokenizer.get_vocab().items() if own.get(token) != n]:
        raise InputError(
            f"teacher.name: {name} has another tokenizer than the student, so it cannot score the student's tokens: "
            f"{len(differing):,} of them differ, such as {min(differing)[1]!r}. Train on its answers instead. Sample "
            "the teacher, export its rows, and use them as demonstrations:\n"
            f"  rollbook eval {pins.model} RECIPE data.eval=PROMPTS --out runs/teacher\n"
            "  rollbook export rows runs/teacher --out answers.jsonl\n"
            "  rollbook train model.name=STUDENT data.demonstrations=answers.jsonl"
        )
    return pins


def _identify(name: str, before: Pins | None, weights: bool) -> Pins:
    """Pins with no fingerprints yet."""
    if before and before.parent and (name == before.model or _place(name) == before.parent.named):
        if not Folder(before.model).names() and not before.revision:
            raise InputError(
                f"model.name: this run began from {before.model}, which is gone. Put it back, or name a copy of it. "
                f"To make one: rollbook export model {before.parent.run} --step {before.parent.step} --out DIR"
            )
        return before
    try:
        model, revision, parent = lineage.resolve(name)
    except InputError as error:
        raise InputError(f"model.name: {error}") from None
    if Path(model).expanduser().is_dir():
        model = os.path.abspath(os.path.expanduser(model))
    elif "://" not in model:
        revision = before.revision if before and before.model == model else revision
        revision = model_folder(model, revision, weights).name
    parent = parent and parent.model_copy(update={"named": _place(name)})
    return Pins(model=model, revision=revision, parent=parent, weights="", tokenizer="")


def _place(name: str) -> str:
    """`name`, the same from whichever folder it is typed."""
    run = lineage.without_step(name)
    return Folder(run).url + name.removeprefix(run).lstrip("/")
