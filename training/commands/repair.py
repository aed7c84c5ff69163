"""Save what can be saved of a damaged run.

  rollbook repair RUN --dry-run    say what would be kept, and change nothing
  rollbook repair RUN              then `rollbook resume RUN` goes on with it

It keeps the longest start of the log that training can go on from, and deletes nothing. If RUN is an unfinished copy,
finish copying instead. A driver that is still running stops at its next commit.
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from storage.terminal import plain

if TYPE_CHECKING:
    from storage.repair import Repair

NAMED_FILES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, by path or URL")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")


def run(args: argparse.Namespace) -> int:
    from storage.folder import Folder
    from storage.repair import repair

    done = repair(Folder(args.run), args.dry_run)
    url = done.history.folder.url
    lines = list(_lines(done, url)) if done.causes else [f"{url} is sound, so nothing was changed."]
    if done.causes and args.dry_run:
        lines.append("That was a dry run, so nothing was changed.")
    elif done.causes and done.history.record.trains:
        lines.append(f"To go on: {done.history.resume_command()}")
    print(plain("\n".join(lines)))
    return 0


def _lines(done: "Repair", url: str) -> Iterator[str]:
    yield from (f"Found: {cause}." for cause in done.causes)
    yield f"Kept: the run up to step {done.history.step}."
    aside = [f"the log from manifest {done.cut_at} on"] * (done.cut_at is not None)
    aside += [f"{len(done.moved):,} file(s) of tables and tensors"] * bool(done.moved)
    if aside:
        yield f"Set aside in {url}/{done.aside}: {', and '.join(aside)}."
    if done.lost:
        more = f" and {len(done.lost) - NAMED_FILES:,} more" if len(done.lost) > NAMED_FILES else ""
        yield f"Going on without: {', '.join(done.lost[:NAMED_FILES])}{more}"
    yield from (f"Damaged, and no longer part of the run: {url}/{saved.path}" for saved in done.dropped)
    yield from (f"Brought back: {url}/{saved.path}" for saved in done.restored)
    yield from (f"Intact, but past the cut: {url}/{path}" for path in done.past_the_cut)
    if done.past_the_cut:
        yield "Those stay where they are, and are never pruned. A model's folder can be the model.name of a new run."
