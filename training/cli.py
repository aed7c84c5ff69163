"""The `rollbook` command. Exit status: 0 done; 1 the run failed, or `diff` found a difference; 2 bad input."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from storage.errors import InputError, RunError
from storage.terminal import plain

COMMANDS = ("train", "resume", "eval", "diff", "reproduce", "worker", "launch", "show", "report", "rescore", "import")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("rollbook", description="Reinforcement learning for language models, on Dask.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        # `import` cannot name a module.
        module = import_module(f"training.commands.{name.replace('import', 'importing')}")
        text = module.__doc__ or ""
        command = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return root


def execute(arguments: Sequence[str] | None = None) -> int:
    root = parser()
    args, rest = root.parse_known_args(arguments)
    # argparse takes a list of positionals only in one piece, and overrides may stand on both sides of a flag.
    if rest and not (hasattr(args, "overrides") and all("=" in item for item in rest)):
        root.error(f"unrecognized arguments: {plain(' '.join(rest))}")
    if rest:
        args.overrides += rest
    try:
        return args.handler(args)
    except (InputError, RunError) as error:
        print(f"rollbook: {plain(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model writes characters that the locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = execute(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


if __name__ == "__main__":
    main()
