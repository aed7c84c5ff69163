"""Going on with a run that is already there: what may not change, and what is said about the rest."""

from collections.abc import Iterator

from storage.errors import InputError
from storage.events import Origin
from storage.history import History
from storage.writer import check_resumable
from training import project
from training.inputs import Inputs


def check_resume(inputs: Inputs, history: History, forks: bool = False) -> None:
    """Refuse whatever would change the meaning of the rows and checkpoints that are already there.

    A run that `forks` from `history` may have a seed of its own.
    """
    if history.record.parent and len(history.starts) < 2 and not (history.ended or forks):
        raise InputError(f"{history.folder.url} is a fork whose copying did not finish: delete it, and fork again")
    url, first = history.folder.url, history.record.config
    old, new, config = check_resumable(history.record, url), inputs.pins, inputs.config
    rank, seed = first["model"]["lora_rank"], first["run"]["seed"]
    refused = {
        f"model.name: its model was {old.model}, and {new.model} has other weights": old.weights != new.weights,
        f"model.name: the tokenizer of {new.model} is not the one it began with": old.tokenizer != new.tokenizer,
        f"model.lora_rank was {rank}": rank != config.model.lora_rank,
        "model.vision: its tower was frozen, or else trained": (first["model"].get("vision") == "trained")
        != (config.model.vision == "trained"),
        f"model.image_args was {(sizes := first['model'].get('image_args', {}))}": sizes != config.model.image_args,
        f"run.seed was {seed}": seed != config.run.seed and not forks,
    }
    if found := [message for message, differs in refused.items() if differs]:
        way_on = f". Choose another run.dir, or go on with its own settings: {history.resume_command()}" * (not forks)
        raise InputError(
            f"{url} cannot be {'forked' if forks else 'resumed'} with these settings: {'; '.join(found)}{way_on}"
        )
    if new.data not in (None, _prompts(history)) and not config.data.accept_changes:
        raise InputError(
            f"{url} cannot be resumed: data.train holds other prompts than it was trained on. "
            "To go on with the new ones, add data.accept_changes=true"
        )
    shown = next((start.demonstrations for start in reversed(history.starts) if start.demonstrations), None)
    if (
        shown
        and inputs.demonstrations
        and inputs.demonstrations.fingerprint != shown
        and not config.data.accept_changes
    ):
        raise InputError(
            f"{url} cannot be resumed: data.demonstrations holds other conversations than it was trained on, or "
            "others are held out. To go on with the new ones, add data.accept_changes=true"
        )


def changes(old: Origin, new: Origin, history: History) -> Iterator[str]:
    """A line for each thing that differs between two starts of the run, other than where it runs."""
    for section, values in new.config.items():
        for key, value in values.items():
            was = old.config.get(section, {}).get(key, value)
            if was != value and section != "cluster" and key not in ("dir", "accept_changes"):
                yield f"{section}.{key} was {was!r:.60} and is now {value!r:.60}."
    if new.prompts not in (None, _prompts(history, until=old)):
        yield "data.train holds other prompts."
    if old.demonstrations and new.demonstrations not in (None, old.demonstrations):
        yield "data.demonstrations holds other conversations."
    if old.teacher and new.teacher and old.teacher.weights != new.teacher.weights:
        yield f"The teacher was {old.teacher.model}, and {new.teacher.model} has other weights."
    yield from project.changes(old, new)


def _prompts(history: History, until: Origin | None = None) -> str | None:
    """The fingerprint of the prompts that the run last drew from, as of the start `until` or else of now."""
    found = history.record.pins.data if history.record.pins else None
    for start in history.starts:
        found = start.prompts or found
        if start is until:
            break
    return found
