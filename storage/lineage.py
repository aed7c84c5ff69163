"""A run as the name of a model: RUN for its newest, RUN@12 for a step's, and RUN@best."""

import re
from typing import Literal

from storage.errors import InputError
from storage.events import Parent
from storage.folder import Folder
from storage.history import History, read_record

_AT = re.compile(r"(.+?)/*@(\w+)")


def model_of(history: History, step: int | Literal["best"] | None) -> tuple[int, str]:
    """The step and the folder of a run's newest model, its best, or that of `step`. Step 0's may be a hub id."""
    url, models, pins = history.folder.url, history.saved["model"], history.record.pins
    number = max(models, default=history.step) if step is None else step_of(history, step)
    if step is not None and not number and pins:
        return 0, pins.model
    if number not in models:
        has = f"no model of step {number}; it has {', '.join(map(str, sorted(models)))}"
        has = has if models else "no saved model: one is written at the last step, and every eval.every"
        export = f". To make it: rollbook export model {url} --step {number} --out DIR"
        raise InputError(f"{url} has {has}{export * (history.record.trains and 0 < number <= history.step)}")
    return number, f"{url}/{models[number].path}"


def step_of(history: History, step: int | Literal["best"]) -> int:
    if (number := history.best() if step == "best" else step) is None:
        raise InputError(f"{history.folder.url} has no evaluation, so it has no best model")
    return number


def without_step(name: str) -> str:
    return found[1] if (found := _AT.fullmatch(name)) else name


def resolve(name: str) -> tuple[str, str | None, Parent | None]:
    """The model that `name` means, with its hub revision if that is fixed, and the run that it comes from if any."""
    found = _AT.fullmatch(name)
    readings: list[tuple[str, str | None]] = [(name, None), *([(found[1], found[2])] if found else [])]
    for url, at in readings:
        if read_record(folder := Folder(url)):
            if not (at is None or at == "best" or at.isdecimal()):
                raise InputError(f"after the @ of {name} comes a step's number, or best")
            history = History(folder, check=False)
            step, model = model_of(history, None if at is None else "best" if at == "best" else int(at))
            revision = history.record.pins.revision if history.record.pins and not step else None
            return model, revision, Parent(run=folder.url, run_id=history.record.run_id, step=step)
    if found and not Folder(name).names():
        raise InputError(f"{found[1]} is not a run directory, and only a run takes @{found[2]}")
    return name, None, None
