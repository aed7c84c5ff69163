"""Write one HTML page about one or several runs, which opens with no network."""

import argparse
from pathlib import Path

from storage.errors import InputError
from storage.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, by path or URL; curves are overlaid")
    parser.add_argument("--out", metavar="FILE", default="report.html", help="where to write (default: report.html)")
    parser.add_argument("--trace", action="append", default=[], metavar="QUERY", help="add a behaviour's trace")


def run(args: argparse.Namespace) -> int:
    from storage.folder import Folder
    from storage.history import History
    from storage.views.report import COLOURS, report

    if len(args.runs) > len(COLOURS):
        raise InputError(f"a report holds up to {len(COLOURS)} runs, and {len(args.runs)} were given")
    if "://" in args.out:
        raise InputError(f"--out must be a local file, not {args.out}")
    page, out = report([History(Folder(path)) for path in args.runs], args.trace).encode(), Path(args.out).expanduser()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(page)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    print(plain(f"Wrote {out} ({len(page) / 1e6:.1f} MB)."))
    return 0
