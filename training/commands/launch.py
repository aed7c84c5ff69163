"""Submit a run to Slurm: scheduler, driver and workers in one job.

  rollbook launch gsm8k run.dir=runs/big --nodes 2 --gpus-per-node 8 --time 4:00:00
  rollbook launch my.toml --container "apptainer exec --nv rollbook.sif" --sbatch=--mem=200G

The recipe and overrides are those of `rollbook train`. The job's exit status is the run's, and a requeued job resumes.
"""

import argparse
import json
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from dataflow import sbatch, slurm
from dataflow.errors import ClusterError
from storage.errors import InputError
from storage.terminal import plain
from training.commands.train import split_recipe
from training.commands.worker import count
from training.config.keys import Config
from training.config.loading import load_config, recipes

CPUS_PER_GPU = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="[RECIPE] KEY=VALUE", help="a value is TOML, or else text")
    add("--nodes", type=count, default=1, metavar="N", help="(default: 1)")
    add("--gpus-per-node", type=int, choices=range(65), metavar="N", help="(default: 0)")
    add("--cpus-per-node", type=count, metavar="N", help=f"(default: {CPUS_PER_GPU} a GPU, or with no GPU all)")
    for name in ("partition", "account", "time"):
        add(f"--{name}", help="as for sbatch")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="another option, as in --sbatch=--mem=200G")
    add("--container", default="", metavar="PREFIX", help="a command that runs what follows it in a container")
    add("--dry-run", action="store_true", help="print the script, and submit nothing")


def run(args: argparse.Namespace) -> int:
    recipe, *overrides = split_recipe(args.overrides)
    config = load_config(recipe, *overrides)
    if config.cluster.address:
        raise InputError("cluster.address is set, and the job has a scheduler of its own: use `rollbook train`")
    from storage.folder import Folder, unique
    from storage.writer import check_target, new_directory

    folder = Folder(config.run.dir or f"{new_directory('run')}-{unique()}")
    check_target(folder)
    name = folder.url.rpartition("/")[2]
    home = folder.url if folder.is_local else os.path.abspath(f"runs/{name}")
    # A file may be edited while the job waits, so its settings are written into the script.
    arguments = args.overrides if recipe is None or recipe in recipes() else _overrides(config)
    try:
        sbatch.check_gpus(args.sbatch, args.gpus_per_node)
        text = _script(args, config, home, [*arguments, f"run.dir={_toml(folder.url)}"])
        if args.dry_run:
            print(text, end="")
            return 0
        if not args.container:
            from training.driver import prepare

            prepare(load_config(config, f"run.dir={_toml(folder.url)}"))
        if not os.access(parent := next(p for p in (Path(home), *Path(home).parents) if p.exists()), os.W_OK):
            raise InputError(f"{home} is to hold the job's log, and {parent} cannot be written")
        job = sbatch.submit(text, _options(args), args.gpus_per_node or 0)
    except ClusterError as error:
        raise InputError(str(error)) from None
    print(plain(f"Submitted job {job}\nRun:  {folder.url}\nLog:  {home}/logs/slurm-{job}.log"))
    return 0


def _options(args: argparse.Namespace) -> list[str]:
    """What the flags ask of sbatch."""
    given = {
        "nodes": args.nodes,
        "ntasks-per-node": 1,
        "partition": args.partition,
        "account": args.account,
        "time": args.time,
        "gpus-per-node": args.gpus_per_node,
        "cpus-per-task": args.cpus_per_node,
    }
    return [f"--{name}={value}" for name, value in given.items() if value] + args.sbatch


def _script(args: argparse.Namespace, config: Config, home: str, arguments: list[str]) -> str:
    gpus = args.gpus_per_node or 0
    needs = config.needs(config.fresh_per_step > 0, bool(config.data.eval) and not config.eval.external)
    pools = slurm.divide(needs, args.nodes, gpus)
    arguments = [*arguments, f"cluster.workers={sum(len(pool.workers()) for pool in pools)}"]
    if "timeout" not in config.cluster.model_fields_set:
        arguments.append(f"cluster.timeout={slurm.START_SECONDS}")
    # These are only in the script, so the user's SBATCH_* variables win over them.
    defaults = ["--job-name=rollbook", "--requeue"]
    if not args.cpus_per_node:
        defaults.append(f"--cpus-per-task={CPUS_PER_GPU * gpus}" if gpus else "--exclusive")
    try:
        container = shlex.split(args.container)
    except ValueError as error:
        raise InputError(f"--container {args.container}: {error}") from None
    python = ["python3" if container else sys.executable, "-u", "-P", "-m"]
    worker, driver = [*python, "training.cli", "worker"], [*python, "training.commands.launch"]
    return slurm.script(defaults + _options(args), pools, home, os.getcwd(), container, worker, driver, arguments)


def _overrides(config: Config) -> list[str]:
    tree = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    # Without this key, overrides would apply to the quick start.
    tree.setdefault("data", {}).setdefault("train", [])
    return [f"{name}.{key}={_toml(value)}" for name, section in tree.items() for key, value in section.items()]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _drive(private: str, host: str, *arguments: str) -> None:
    """The job's main process."""
    from dataflow.tls import private_scheduler
    from training.cli import main
    from training.workers.connecting import dashboard_address

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    dashboard = dashboard_address(load_config(*split_recipe(list(arguments))).cluster)
    with private_scheduler(Path(private), host, dashboard) as address:
        main(["train", *arguments, f"cluster.address={address}"])


if __name__ == "__main__":
    _drive(*sys.argv[1:])
