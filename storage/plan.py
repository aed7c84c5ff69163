"""A step's plan: all that the trainer needs to know, beside the stored rows, to take that step."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import ValidationError

from storage import tables
from storage.events import Metric, Stored
from storage.folder import File, Folder


class PlannedRow(NamedTuple):
    """A stored trajectory to train on, with its advantage."""

    file: int
    """An index into `Plan.files`."""
    row: int
    trajectory_id: str
    episode_id: str
    group_id: str
    advantage: float
    tokens: int
    """How many of its tokens were sampled."""


def by_episode(rows: Iterable[PlannedRow]) -> list[list[PlannedRow]]:
    """The rows of each episode. A plan lists them together."""
    return [list(own) for _, own in groupby(rows, lambda row: row.episode_id)]


class Update(Stored):
    """One move of the optimiser."""

    rows: list[PlannedRow]
    denominator: float


class Plan(Stored):
    """The rows of one step, in order and split into updates, and every setting that is applied to them."""

    step: int
    lr: float
    settings: dict[str, Any]
    """The loss and the optimiser, with presets resolved."""
    code: dict[str, str] = {}
    """The user's file that holds the loss, if there is one."""
    files: list[File]
    updates: list[Update]
    metrics: list[Metric] = []
    """What is known about the step before it is trained."""
    longest_prompt: int = 0
    held_out: dict[str, "Plan"] = {}
    """By data set, the rows whose loss is measured once the step is taken."""

    @property
    def rows(self) -> list[PlannedRow]:
        return [row for update in self.updates for row in update.rows]

    def write(self, folder: Folder) -> File:
        return folder.write(folder.sign(tables.new_path("plans", self.step, "json")), self.model_dump_json().encode())

    @classmethod
    def read(cls, folder: Folder, file: File) -> "Plan":
        try:
            return cls.model_validate_json(folder.read(file))
        except ValidationError as error:
            raise folder.damage(file.path, error.errors()[0]["msg"]) from None
