"""Train again from a run's log, with no generation.

It reports the distance from the original's weights. With overrides, such as train.lr=1e-5 or train.workers=2, it is
an experiment on identical data. It evaluates only if an override names data.eval or a key of the eval section.

  rollbook reproduce RUN --out NEW --without '"sorry" in completion' eval.every=10

leaves the rows that match out of every step, to test whether they taught the model that behaviour.

It runs the loss and the advantage function that are stored in the run, if it has any, and names those files first.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="DIR", help="the new run directory")
    parser.add_argument("--without", metavar="QUERY", help="leave out the rows that match")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def run(args: argparse.Namespace) -> int:
    from dataflow.devices import hide_gpus
    from storage.folder import Folder
    from storage.history import History
    from storage.run import Run
    from training.commands.foreground import run_in_foreground
    from training.derived import reproducing

    def closing(again: Run) -> list[str]:
        report = reproducing.distance(History(Folder(args.run)), History(Folder(again.path)))
        return [
            "",
            report,
            *(effect(again) if args.without is not None else ()),
            f"Run:    {again.path}",
            f"Model:  {again.model_path()}",
        ]

    def effect(again: Run) -> list[str]:
        ours, theirs = ({e.step: e.rate for e in one.trace(args.without).evaluations} for one in (again, Run(args.run)))
        if again.step not in ours:
            return [f"To see whether its model still does that: rollbook eval {again.path}"]
        there = f", against {theirs[again.step]:.1%} in the original" if again.step in theirs else ""
        return [f"At step {again.step}, {ours[again.step]:.1%} of held-out episodes match the query{there}."]

    hide_gpus()
    return run_in_foreground(
        lambda: reproducing.prepare(args.run, args.out, args.overrides, without=args.without), closing
    )
