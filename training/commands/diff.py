"""Show where two runs, or two folders of dumps, first differ.

Exits with 0 if they hold the same data, and with 1 if not.
Floats agree if |a - b| <= atol + rtol * max(|a|, |b|).
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run directory or a folder of dumps, by path or URL")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default: 0)")
    parser.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from storage.comparison import compare

    result = compare(args.a, args.b, atol=args.atol, rtol=args.rtol)
    print(result.to_json() if args.json else result)
    return 0 if result.equal else 1
