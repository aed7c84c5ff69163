"""Groups of stored trajectories, without their text and tokens: what the driver knows about rollouts."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from storage import tables
from storage.events import Missing, Part
from storage.folder import File, Folder


@dataclass(slots=True)
class Row:
    """One stored trajectory: where it is, and the few columns that the driver decides by."""

    file: File
    index: int
    trajectory_id: str
    episode_id: str
    reward: float | None
    passed: bool | None
    components: list[tuple[str, float]] | None
    error: str | None
    finish_reason: str | None
    min_version: int | None
    completion_tokens: int | None
    score_seconds: float | None
    segment_reason: str | None = None
    prompt_tokens: int | None = None
    teacher_kl: float | None = None


@dataclass(slots=True)
class Group:
    """The episodes that were sampled together for one prompt."""

    id: str
    position: int
    prompt_id: str
    dataset: str
    rows: list[Row] = field(default_factory=list)
    missing: list[Missing] = field(default_factory=list)

    def episodes(self) -> list[Row]:
        """The last row of each episode. Reward and outcome are the episode's, so that row stands for it."""
        return list({row.episode_id: row for row in self.rows}.values())

    def rewards(self) -> dict[str, float]:
        """The reward of each scored episode, by its id."""
        return {row.episode_id: row.reward for row in self.rows if row.reward is not None}

    def lengths(self) -> list[int]:
        """How many tokens each episode sampled."""
        lengths: dict[str, int] = {}
        for row in self.rows:
            lengths[row.episode_id] = lengths.get(row.episode_id, 0) + (row.completion_tokens or 0)
        return list(lengths.values())

    def errors(self) -> list[str]:
        return [row.error for row in self.episodes() if row.error] + [lost.error for lost in self.missing if lost.error]


_GROUP_COLUMNS = ["group_id", "position", "prompt_id", "dataset"]
COLUMNS = _GROUP_COLUMNS + list(Row.__dataclass_fields__)[2:]


def group_id(run_id: str, position: int) -> str:
    return f"{run_id}-g{position}"


def summarise(part: Part, table: pa.Table, run_id: str) -> list[Group]:
    """The groups of `part`, given its rows, in the order of their positions."""
    groups: dict[str, Group] = {}
    for index, values in enumerate(zip(*(table[name].to_pylist() for name in COLUMNS), strict=True)):
        if values[0] not in groups:
            groups[values[0]] = Group(*values[: len(_GROUP_COLUMNS)])
        groups[values[0]].rows.append(Row(part.file, index, *values[len(_GROUP_COLUMNS) :]))
    for lost in part.missing:
        key = group_id(run_id, lost.position)
        groups.setdefault(key, Group(key, lost.position, lost.prompt_id, lost.dataset)).missing.append(lost)
    return sorted(groups.values(), key=lambda group: group.position)


def read_groups(folder: Folder, parts: Iterable[Part], run_id: str) -> Iterable[Group]:
    for part in parts:
        yield from summarise(part, tables.read(folder, part.file, columns=COLUMNS), run_id)
