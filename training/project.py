"""The user's own code in a run: which of it the run needs, how it has changed, and what a stored copy would run."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rollout.adapters import MCP
from rollout.code import Code, is_code, target_of
from rollout.code.graph import Graph
from rollout.data.config import Source
from storage.events import IMPORTS, Origin
from storage.plan import Plan
from storage.terminal import plain
from training.config.keys import Config
from training.config.overrides import keys_of


def read_code(config: Config, sources: Sequence[Source], recorded: dict[str, str]) -> Code:
    """The user's files that this run needs. With no `sources` it plays no episode, and needs no reward or agent."""
    code = Code.read(_specs(config, sources), recorded)
    for path, why in code.left_out.items():
        print(plain(f"{path} is neither recorded nor sent to workers: {why}."), file=sys.stderr)
    return code


def _specs(config: Config, sources: Sequence[Source]) -> list[str]:
    """Data functions come first. They run in the driver, so their data files are the first to be left out."""
    rollout, objective = config.rollout, config.train.objective
    playing = [*config.reward.functions, rollout.agent or "", rollout.env or "", *rollout.tools] if sources else []
    playing = [spec for spec in playing if not spec.startswith(MCP)]
    return [*(source.path for source in sources), objective.advantage, *playing, objective.loss]


def recorded_code(stored: Origin, overrides: Sequence[str]) -> dict[str, str]:
    """A run's own copies of the user's files, but for those that `overrides` name, which are read afresh."""
    graph = Graph.parse(stored.code)
    return graph.only([target for target in graph.targets if not _is_named(target, overrides)]).stored()


def _is_named(target: str, overrides: Sequence[str]) -> bool:
    return any(re.search(rf"""[=,\["'\s]{re.escape(target)}:""", override) for override in overrides)


def with_recorded(code: Code, stored: Origin) -> Code:
    """What a run records that is made from another: its own `code`, and the rest of the other's."""
    return replace(code, files=Graph.parse(code.files).merge(Graph.parse(stored.code)).stored())


def code_for_plan(code: Code, loss: str) -> dict[str, str]:
    """What a plan holds, so that its step can be taken again whatever has become of the user's files."""
    return code.needed_by(loss)


def changes(old: Origin, new: Origin) -> Iterator[str]:
    """A line for each change in the user's code, and in the libraries, from one start of a run to the next."""
    before, after = ({path: text for path, text in start.code.items() if path != IMPORTS} for start in (old, new))
    # The same file may be spelled in two ways, and the same spelling may mean a project that has moved.
    by_place = {_place(old, path): path for path in before}
    was = {path: path if path in before else by_place.get(_place(new, path)) for path in after}
    for path, earlier in was.items():
        if earlier is None:
            yield f"{path} is new to the run."
        elif before[earlier] != after[path]:
            yield f"{path} has changed."
    kept = {_place(old, path) for path in was.values() if path}
    yield from (f"{path} is no longer used." for place, path in by_place.items() if place not in kept)
    for name, version in new.packages.items():
        if old.packages.get(name, version) != version:
            yield f"The library {name} was {old.packages[name]} and is now {version}."


def _place(start: Origin, path: str) -> str:
    return os.path.normpath(os.path.join(start.working_directory or "", os.path.expanduser(path)))


def stored_programs(config: Config, recorded: dict[str, str], overrides: Sequence[str], evaluates: bool) -> list[str]:
    """What a run's stored `config` would have a command run, apart from what the user's own `overrides` name."""
    command = config.eval.command if evaluates else None
    sources = list(config.data.eval.values()) if evaluates and not command else []
    specs = [spec for spec in _specs(config, sources) if not _is_named(target_of(spec), overrides)]
    commands = {"eval.command": [shlex.join(command)] if command else []}
    if sources:
        commands["rollout.command"] = [shlex.join(config.rollout.command)] if config.rollout.command else []
        commands["rollout.tools"] = [spec for spec in config.rollout.tools if spec.startswith(MCP)]
    stored = [line for key, lines in commands.items() if key not in keys_of(overrides) for line in lines]
    return programs_of(specs, recorded) + [f"the command {line}" for line in stored]


def programs_of_plan(plan: Plan) -> list[str]:
    return programs_of([str(plan.settings.get("loss"))], plan.code, whole=True)


def programs_of(specs: Iterable[str], recorded: dict[str, str], whole: bool = False) -> list[str]:
    """The `recorded` files that loading `specs` may run, or the `whole` of them, and the specs that they lack."""
    graph, specs = Graph.parse(recorded), list(filter(is_code, specs))
    files = graph.closure(graph.targets if whole else map(target_of, specs)).difference(graph.data)
    return [*sorted(files), *(f"{spec}, from this machine" for spec in specs if target_of(spec) not in graph.named)]


def announce(url: str, programs: Sequence[str]) -> None:
    """Say what is about to be run on the word of the run in `url`, which may be somebody else's."""
    if programs:
        lines = [f"Running code from {url}:", *(f"  {program}" for program in dict.fromkeys(programs))]
        print("\n".join(plain(line).replace("\n", r"\n") for line in lines), file=sys.stderr, flush=True)
