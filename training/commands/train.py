"""Train a model, or resume a run.

  rollbook train                              the quick start
  rollbook train gsm8k train.lr=1e-6          a shipped recipe or a TOML file, then overrides
  rollbook train model.name=M data.train=F    no recipe: plain defaults

The same command resumes a run.dir that is already there. So does `rollbook resume RUN`, which needs no settings.
"""

import argparse
from typing import TYPE_CHECKING

from training.config.keys import Config
from training.config.loading import load_config, recipes

if TYPE_CHECKING:
    from storage.history import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="[RECIPE] KEY=VALUE", help="a value is TOML, or else text")
    parser.epilog = "recipes:\n" + "\n".join(f"  {name:12}{about}" for name, about in recipes().items())


def run(args: argparse.Namespace) -> int:
    return train(load_config(*split_recipe(args.overrides)))


def train(config: Config, history: "History | None" = None) -> int:
    """Train in the foreground, and return the exit status. `history` is that of run.dir, if it has been read."""
    from dataflow.collector import collecting_rarely
    from dataflow.devices import hide_gpus
    from training.workers.head_start import head_start

    hide_gpus()
    with head_start(config):
        with collecting_rarely():
            from training.commands.foreground import run_in_foreground
            from training.driver import prepare
        return run_in_foreground(lambda: prepare(config, history=history))


def split_recipe(arguments: list[str]) -> tuple[str | None, *tuple[str, ...]]:
    named = bool(arguments) and ("=" not in arguments[0] or arguments[0].partition("=")[0].count("/") > 0)
    return (arguments[0], *arguments[1:]) if named else (None, *arguments)
