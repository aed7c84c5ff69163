"""The user's own code in a run: which of it the run needs, and how it has changed since the last start."""

from collections.abc import Iterator, Sequence

from rollout.code import Code
from rollout.data.config import Source
from storage.events import Origin
from training.config.keys import Config


def read_code(config: Config, sources: Sequence[Source], recorded: dict[str, str]) -> Code:
    """The user's files that this run needs. With no `sources` it plays no episode, and needs no reward or agent."""
    rollout, objective = config.rollout, config.train.objective
    specs = [source.path for source in sources]
    if sources:
        specs += [*config.reward.functions, rollout.agent or "", rollout.env or "", *rollout.tools]
    specs += [objective.advantage, objective.loss]
    fresh = Code.read(spec for spec in specs if spec.rpartition(":")[0] not in recorded)
    return Code(recorded | fresh.files)


def recorded_code(stored: Origin, overrides: Sequence[str]) -> dict[str, str]:
    """A run's own copies of the user's files, but for those that `overrides` name, which are read afresh."""
    return {path: text for path, text in stored.code.items() if path not in " ".join(overrides)}


def code_for_plan(code: Code, loss: str) -> dict[str, str]:
    """What a plan holds, so that its step can be taken again whatever has become of the user's files."""
    file = loss.rpartition(":")[0]
    return {file: code.files[file]} if file else {}


def changes(old: Origin, new: Origin) -> Iterator[str]:
    """A line for each change in the user's code from one start of a run to the next."""
    return (f"{path} has changed." for path, text in new.code.items() if old.code.get(path, text) != text)
