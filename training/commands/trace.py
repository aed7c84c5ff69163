"""Find when a behaviour appeared in a run, and what taught it.

rollbook trace RUN                                       the phrases whose rate rose most
rollbook trace RUN '"sorry" in completion'               one behaviour, as a query
rollbook trace RUN 'matches(completion, "(?i)as an ai")' --json
"""

import argparse
import json
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, by path or URL")
    parser.add_argument("query", nargs="?", metavar="QUERY", help="which rollouts show the behaviour")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from storage.run import Run

    found = Run(args.run).trace(args.query)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    print(json.dumps(vars(found), indent=2) if args.json else found)
    return 0
