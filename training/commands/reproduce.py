"""Train again from a run's log, with no generation.

It reports the distance from the original's weights. With overrides, such as train.lr=1e-5 or train.workers=2, it is
an experiment on identical data. It evaluates only if an override names data.eval or a key of the eval section.

It runs the loss and the advantage function that are stored in the run, if it has any, and names those files first.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="DIR", help="the new run directory")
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
        return ["", report, f"Run:    {again.path}", f"Model:  {again.model_path()}"]

    hide_gpus()
    return run_in_foreground(lambda: reproducing.prepare(args.run, args.out, args.overrides), closing)
