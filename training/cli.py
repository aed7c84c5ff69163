"""The `rollbook` command. Exit status: 0 done; 1 the run failed, or `diff` found a difference; 2 bad input."""

# Nothing slow is imported here, because Ctrl-C gives a traceback until `main` has begun.
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    import argparse

COMMANDS = (
    "train",
    "check",
    "resume",
    "eval",
    "diff",
    "trace",
    "fork",
    "reproduce",
    "worker",
    "launch",
    "show",
    "report",
    "rescore",
    "import",
    "export",
    "prune",
    "repair",
)
INTERRUPTED = 130


def parser() -> "argparse.ArgumentParser":
    import argparse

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
    from storage.errors import InputError, RunError
    from storage.terminal import plain

    root = parser()
    args, rest = root.parse_known_args(arguments)
    # argparse takes a list of positionals only in one piece, and overrides may stand on both sides of a flag.
    if rest and not (hasattr(args, "overrides") and all("=" in item for item in rest)):
        root.error(f"unrecognized arguments: {plain(' '.join(rest))}")
    if rest:
        args.overrides += rest
    try:
        return args.handler(args)
    except BrokenPipeError:
        raise
    except (InputError, RunError, OSError) as error:
        print(f"rollbook: {plain(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        import signal

        # A shell starts a background job with Ctrl-C ignored.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = _unraisable
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A model writes characters that the locale may lack.
            sys.stdout.reconfigure(errors="backslashreplace")
        status = execute(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


def interrupt(number: int, frame: FrameType | None) -> NoReturn:
    """Raise KeyboardInterrupt, so that the command cleans up, unless a module is being imported.

    There a library may swallow the exception, turn it into another, or abort. So the process ends at once, as a run
    allows at any moment, and its workers end with it.
    """
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(128 + number)
        frame = frame.f_back
    raise KeyboardInterrupt


def _unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finaliser, and the command would go on as if Ctrl-C had not been pressed."""
    if failure.exc_type is KeyboardInterrupt:
        os._exit(INTERRUPTED)
    sys.__unraisablehook__(failure)


if __name__ == "__main__":
    main()
