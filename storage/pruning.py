"""`rollbook prune`: which checkpoints and models a run can do without, and what their loss costs."""

from typing import NamedTuple

from storage import events, leftovers
from storage.errors import InputError, RunError
from storage.history import History
from storage.views.overview import Overview


class Freed(NamedTuple):
    saved: events.Saved
    start: int
    """The step of the checkpoint from which its weights would be rolled forward again. 0 is the starting model."""
    seconds: float
    """How long those steps took to train."""


def choose(history: History, checkpoints: int, models: int) -> list[Freed]:
    """All but the newest so many. Unless no models are kept, the best and those awaiting evaluation are too."""
    run = Overview(history)
    if not history.ended and not run.gone():
        raise InputError(f"{history.folder.url} is still running, and prunes itself by checkpoint.keep. Stop it first")
    if history.lost:
        raise InputError(f"{history.folder.url} has lost files, so what is pruned might not be rolled forward to again")
    kept = {
        what: set(sorted(history.saved[what], reverse=True)[:count])
        for what, count in zip(history.saved, (checkpoints, models), strict=True)
    }
    # It pins an adapter's first weights.
    kept["checkpoint"].add(0)
    if models:
        awaited = (
            n for n, one in history.saved["model"].items() if one.evaluate and not history.evaluations.finished(n)
        )
        kept["model"] |= {history.best() or 0, *awaited}
    freed = []
    for what, by_step in history.saved.items():
        for step in sorted(by_step.keys() - kept[what]):
            start = max(at for at in kept["checkpoint"] if at <= step)
            seconds = sum(run.metrics["train_seconds"].get(at, 0) for at in range(start + 1, step + 1))
            freed.append(Freed(by_step[step], start, seconds))
    return freed


def check_what_stays(history: History, freed: list[Freed]) -> None:
    """Raise DamageError unless the checkpoints that are to stand in for the freed files are whole."""
    for start in sorted({one.start for one in freed} | {max(history.saved["checkpoint"], default=0)} if freed else ()):
        saved = history.saved["checkpoint"].get(start)
        for file in saved.files if saved and all(saved is not one.saved for one in freed) else ():
            history.folder.verify(file)


def prune(history: History, freed: list[Freed]) -> None:
    """Each is taken out of the log before its files go, so the run verifies wherever this is stopped."""
    if history.pruning:
        leftovers.remove_saved(history.folder, history.pruning)
    for saved, _, _ in freed:
        if not history.append(events.Removed(what=saved.what, step=saved.step)):
            raise RunError(f"another process is writing to {history.folder.url}: stop it, and prune again")
        leftovers.remove_saved(history.folder, saved)
