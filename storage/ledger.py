"""The ledger: what became of each group, and of each of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from storage import tables
from storage.folder import File, Folder
from storage.groups import Group, Row


@dataclass
class Verdict:
    """A group's fate at one step, and the advantages of its episodes."""

    group: Group
    fate: str
    """The group's. A row that cannot be trained has a fate of its own."""
    advantages: dict[str, float] = field(default_factory=dict)
    """By episode, for those that are to be in the plan."""
    chosen: set[int] | None = None
    """If only some of the group's rows are, their numbers in its file."""
    replaced: bool = False
    """Whether the step took another group instead."""
    too_long: set[int] = field(default_factory=set)
    """The numbers of the rows that the trainer's memory cannot hold."""
    is_demonstration: bool = False

    def in_plan(self, row: Row) -> bool:
        wanted = (self.chosen is None or row.index in self.chosen) and row.index not in self.too_long
        return wanted and not self.replaced and row.episode_id in self.advantages and row.completion_tokens != 0

    def fate_of(self, row: Row) -> str:
        has_lesson = row.reward is not None or row.episode_id in self.advantages
        if self.fate != "replayed" and not (has_lesson and row.completion_tokens):
            return "failed"
        if row.index in self.too_long:
            return "too_long"
        return "filtered" if self.fate == "trained" and not self.in_plan(row) else self.fate


def write_ledger(folder: Folder, step: int, verdicts: Sequence[Verdict]) -> File:
    entries = [entry for verdict in verdicts for entry in _entries(step, verdict)]
    return tables.write(folder, tables.new_path("ledger", step), pa.Table.from_pylist(entries, tables.LEDGER))


def _entries(step: int, verdict: Verdict) -> Iterator[dict[str, Any]]:
    group, replayed = verdict.group, verdict.fate == "replayed"
    of_group = {"step": step, "group_id": group.id, "prompt_id": group.prompt_id}
    rows = [row for row in group.rows if not replayed or verdict.in_plan(row)]
    if not rows:
        yield of_group | {"fate": verdict.fate}
    for row in rows:
        yield of_group | {
            "trajectory_id": row.trajectory_id,
            "fate": verdict.fate_of(row),
            "advantage": verdict.advantages.get(row.episode_id),
            # Versions compare only within a run.
            "staleness": None if replayed or row.min_version is None else step - 1 - row.min_version,
        }
