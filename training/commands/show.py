"""Show how a run is doing, or print some of its rollouts.

rollbook show RUN                                   status, reward, evaluations, time and warnings
rollbook show RUN --step 12                         that step's rollouts, then its evaluation's
rollbook show RUN --query 'not passed and epoch>0'  the newest rollouts that match
rollbook show RUN --verify                          check the log and every committed file; exits with 1 on damage
"""

import argparse
import gc
import sys

from storage.errors import InputError
from storage.terminal import plain

CHARACTERS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, by path or URL")
    parser.add_argument("--query", help="print the rollouts that match this, such as 'reward < 1'")
    parser.add_argument("--step", type=int, help="print the rollouts of this step")
    parser.add_argument("--limit", type=int, default=10, help="how many to print at most (default: 10)")
    parser.add_argument("--verify", action="store_true", help="check the size and checksum of every committed file")


def run(args: argparse.Namespace) -> int:
    from storage.completeness import missing_commits, way_on
    from storage.run import Run
    from storage.views.overview import Overview
    from storage.views.text import rollout_text, summary

    searches = args.query is not None or args.step is not None
    if args.limit < 1:
        raise InputError(f"--limit must be at least 1, not {args.limit}")
    if args.verify and searches:
        raise InputError("--verify checks the whole run: leave out --query and --step")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # A long log is a million small objects and no garbage, and collecting would double the time to read it.
    gc.disable()
    try:
        opened = Run(args.run)
        gc.freeze()
    finally:
        gc.enable()
    history = opened._now()
    incomplete = missing_commits(history)
    if args.verify:
        faults, count = opened.verify(), len(set(history.files()))
        damaged = sum(fault != incomplete for fault in faults)
        print(plain("\n".join([*faults, f"{damaged or 'None'} of {count:,} committed files are damaged."])))
        if faults:
            print(plain(way_on(history)))
        return int(bool(faults))
    if incomplete:
        print(plain(f"Warning: {incomplete}. {way_on(history)}"), file=sys.stderr)
    if not searches:
        print(summary(Overview(history)))
        return 0
    from storage.views.rollouts import Rollouts
    from storage.views.tokens import Reader

    count, reader = 0, Reader(history)
    for count, rollout in enumerate(Rollouts(history).matching(args.query, args.step), 1):
        print(rollout_text(rollout, reader.turns(rollout), CHARACTERS), end="\n\n", flush=True)
        if count == args.limit:
            print(f"Stopped at {count}. Raise --limit for more.")
            return 0
    print(f"{count} rollout(s) match.")
    return 0
