"""Free the disk of a run's older checkpoints and models.

  rollbook prune RUN --dry-run                    say what would be freed, and what that would cost
  rollbook prune RUN                              keep the newest checkpoint, and the newest and best models
  rollbook prune RUN --checkpoints 0 --models 0   keep only the rollouts and the log

Any step's weights can still be had, by training the stored steps again from an earlier checkpoint or the start.
"""

import argparse

from storage.errors import InputError
from storage.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, by path or URL")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")
    parser.add_argument("--checkpoints", type=int, default=1, metavar="N", help="keep the newest N (default: 1)")
    parser.add_argument(
        "--models", type=int, default=1, metavar="N", help="keep the newest N and the best (default: 1)"
    )


def run(args: argparse.Namespace) -> int:
    from storage import pruning
    from storage.folder import Folder
    from storage.history import History
    from storage.views.overview import duration, in_bytes

    if min(args.checkpoints, args.models) < 0:
        raise InputError("--checkpoints and --models are at least 0")
    history = History(Folder(args.run))
    freed, lines = pruning.choose(history, args.checkpoints, args.models), []
    sizes = [sum(file.size for file in one.saved.files) for one in freed]
    for (saved, start, seconds), size in zip(freed, sizes, strict=True):
        origin = f"the checkpoint of step {start}" if start else "the starting model"
        again = f"{saved.step - start} step(s) of training from {origin}, about {duration(seconds)}"
        cost = again if start < saved.step else f"an export from {origin}"
        lines.append(f"The {saved.what} of step {saved.step}, {in_bytes(size)}. To have it again takes {cost}.")
    if any(one.saved.what == "model" for one in freed):
        lines.append("A run that began from one of these models needs it to resume.")
    print(plain("\n".join(lines or [f"{history.folder.url} has nothing to prune."])), flush=True)
    if not args.dry_run:
        pruning.check_what_stays(history, freed)
        pruning.prune(history, freed)
    if freed:
        print(f"{'This would free' if args.dry_run else 'Freed'} {in_bytes(sum(sizes))}.")
    return 0
