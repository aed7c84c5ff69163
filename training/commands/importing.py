"""Turn verl's or TRL's rollout dumps into a run.

  rollbook import rollouts/ --out runs/verl                      verl's trainer.rollout_data_dir
  rollbook import output/ --out runs/trl --weight format=0.5     TRL's output_dir, with log_completions=True

A reward is verl's score, or the sum of TRL's reward columns.
"""

import argparse
import math

from storage.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, folder or glob of .jsonl or .parquet dumps")
    parser.add_argument("--out", required=True, metavar="DIR", help="the new run directory")
    parser.add_argument(
        "--weight", action="append", type=weight, default=[], metavar="NAME=NUMBER", help="a column's weight in the sum"
    )
    parser.add_argument("--pass-threshold", type=number, default=1.0, metavar="R", help="the least reward that passes")


def run(args: argparse.Namespace) -> int:
    from training.derived.importing import import_dumps

    print(plain("\n".join(import_dumps(args.path, args.out, dict(args.weight), args.pass_threshold))))
    return 0


def number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def weight(text: str) -> tuple[str, float]:
    name, value = text.rsplit("=", 1)
    return name, number(value)
