"""Score a run's stored rollouts with another reward, into a new run.

rollbook rescore runs/a --reward my.py:strict --out runs/a-strict
rollbook rescore runs/a --reward math --reward length --out runs/b reward.weights=[1,0.5]

It runs the advantage function that is stored in the run, if it has one, and names those files first.
"""

import argparse

from storage.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run directory, which stays as it is")
    parser.add_argument("--reward", action="append", required=True, metavar="F", help="built in, or my.py:score")
    parser.add_argument("--out", required=True, metavar="DIR", help="the new run directory")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="keys of the reward and cluster sections")


def run(args: argparse.Namespace) -> int:
    from training.derived.rescoring import rescore

    print(plain("\n".join(rescore(args.source, args.out, args.reward, args.overrides))))
    return 0
