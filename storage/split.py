"""How a run's devices would best be divided between training and generating, by what its steps measured."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from storage.events import Trained

WORTHWHILE = 1.05
"""A smaller gain could be noise."""


class Work(NamedTuple):
    """What a step of an asynchronous run takes, in seconds of one device."""

    training: float
    generating: float

    def seconds(self, ranks: int, generators: int) -> float:
        """The two overlap, and each is taken to divide evenly among its devices."""
        return max(self.training / ranks, self.generating / generators)

    def best_ranks(self, devices: int, choices: Iterable[int]) -> int:
        return min(choices, key=lambda ranks: self.seconds(ranks, devices - ranks))


def work_of(outcomes: Iterable[Trained]) -> Work | None:
    """The mean of those steps that had generators."""
    found = []
    for outcome in outcomes:
        own = {name: value for dataset, name, value in outcome.metrics if dataset is None}
        if outcome.execution and own.get("generators"):
            busy = own["seconds"] - own["generators_idle_seconds"]
            found.append((outcome.execution.ranks * own["train_seconds"], own["generators"] * busy))
    return Work(*map(statistics.fmean, zip(*found, strict=True))) if found else None
