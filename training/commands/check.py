"""Say whether a run will work, with no cluster and no weights.

  rollbook check my.toml train.lr=1e-6            on this machine's GPUs, or its CPU
  rollbook check qwen3-8b --gpus 8 --gpu-memory 80

It checks what `rollbook train` checks, shows a prompt, tries the rewards, and estimates each role's peak memory.
Exits with 0 if the run should work, 1 if it does not fit or cannot learn, and 2 if its input is refused.
"""

import argparse
import sys

from storage.terminal import plain
from training.commands.train import split_recipe
from training.config.loading import load_config

MOST_GPUS, MOST_GIB = 4096, 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="[RECIPE] KEY=VALUE", help="as for `rollbook train`")
    add("--gpus", type=gpu_count, metavar="N", help="0 for the CPU; over 8, in machines of 8 (default: this machine's)")
    add("--gpu-memory", type=gibibytes, metavar="GIB", help="of each GPU (default: as this machine's, or else 80)")
    add("--json", action="store_true", help="print the result as JSON")


def gpu_count(text: str) -> int:
    if not 0 <= int(text) <= MOST_GPUS:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and {MOST_GPUS}")
    return int(text)


def gibibytes(text: str) -> float:
    if not 1 <= float(text) <= MOST_GIB:
        raise argparse.ArgumentTypeError(f"{text} is not between 1 and {MOST_GIB} GiB")
    return float(text)


def run(args: argparse.Namespace) -> int:
    from contextlib import redirect_stdout

    from dataflow.collector import collecting_rarely
    from dataflow.devices import hide_gpus
    from training.sizing.hardware import Hardware

    config, hardware = load_config(*split_recipe(args.overrides)), Hardware.of(args.gpus, args.gpu_memory)
    hide_gpus()
    # Users' code may print as it is imported.
    with collecting_rarely(), redirect_stdout(sys.stderr):
        from training.checking import check, report

        findings = check(config, hardware)
    if text := report.as_json(findings) if args.json else plain(report.as_text(findings)):
        print(text, flush=True)
    for refusal in findings.refusals:
        print(f"rollbook: {plain(refusal)}", file=sys.stderr)
    return 2 if findings.refusals else int(bool(findings.problems))
