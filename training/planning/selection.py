"""What becomes of a finished group, and the advantage of each of its episodes."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from rollout.code import user_traceback
from storage.errors import RunError
from storage.groups import Group, Row
from storage.query import Query
from training.config.keys import Config

SUMMARY = pa.schema(
    {"prompt_id": pa.string(), "dataset": pa.string()}
    | dict.fromkeys(("episodes", "scored", "length_max"), pa.int64())
    | dict.fromkeys(("reward_mean", "reward_std", "reward_min", "reward_max", "pass_rate"), pa.float64())
    | dict.fromkeys(("length_mean", "truncated_fraction"), pa.float64())
)


@dataclass
class Verdict:
    group: Group
    fate: str
    """The group's. A row that cannot be trained has a fate of its own."""
    advantages: dict[str, float] = field(default_factory=dict)
    """By episode, for those that are to be in the plan."""
    chosen: set[int] | None = None
    """If only some of the group's rows are, their numbers in its file."""
    replaced: bool = False
    """Whether another group took its place in the step."""

    def plans(self, row: Row) -> bool:
        wanted = self.chosen is None or row.index in self.chosen
        return wanted and not self.replaced and row.episode_id in self.advantages and row.completion_tokens != 0

    def fate_of(self, row: Row) -> str:
        if self.fate != "replayed" and (row.reward is None or not row.completion_tokens):
            return "failed"
        return "filtered" if self.fate == "trained" and not self.plans(row) else self.fate


class Selection:
    def __init__(self, config: Config, advantage: Callable[[Sequence[float]], Sequence[float]]) -> None:
        self._advantage, self._name = advantage, config.train.objective.advantage
        self._filter = None if config.filter.groups is None else Query(config.filter.groups, SUMMARY)
        self.fine_tunes = self._name == "one"

    def judge(self, group: Group, oldest: int = 0) -> Verdict:
        """The verdict on a fresh group, of which no token may be older than the version `oldest`."""
        if not group.rows:
            return Verdict(group, "failed" if group.errors() else "rejected")
        if not group.rewards():
            return Verdict(group, "failed")
        if any(row.min_version is not None and row.min_version < oldest for row in group.rows):
            return Verdict(group, "stale")
        if self._filter and not len(self._filter.rows(pa.Table.from_pylist([summary(group)], SUMMARY))):
            return Verdict(group, "filtered")
        if self.fine_tunes:
            passed = {row.episode_id: 1.0 for row in group.rows if row.passed}
            return Verdict(group, "trained" if passed else "filtered", passed)
        advantages = self.advantages(group)
        return Verdict(group, "trained" if any(advantages.values()) else "no_signal", advantages)

    def replay(self, group: Group, chosen: set[int] | None) -> Verdict | None:
        """The verdict on a stored group, if its `chosen` rows can teach anything. Its baseline is the whole group's."""
        advantages = {row.episode_id: 1.0 for row in group.rows} if self.fine_tunes else self.advantages(group)
        verdict = Verdict(group, "replayed", advantages, chosen)
        return verdict if any(verdict.plans(row) and advantages[row.episode_id] for row in group.rows) else None

    def advantages(self, group: Group) -> dict[str, float]:
        rewards = group.rewards()
        if not rewards:
            return {}
        try:
            values = [float(value) for value in self._advantage(list(rewards.values()))]
        except Exception as error:
            raise RunError(f"train.advantage failed on {list(rewards.values())}:\n{user_traceback(error)}") from None
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise RunError(f"{self._name} must give a finite number for each of {list(rewards.values())}, not {values}")
        return dict(zip(rewards, values, strict=True))


def summary(*groups: Group) -> dict[str, Any]:
    """Numbers about the episodes of `groups`. Rewards and pass rates are over the scored ones."""
    episodes = [row for group in groups for row in group.episodes()]
    rewards = [row.reward for row in episodes if row.reward is not None]
    lengths = [length for group in groups for length in group.lengths()]
    centre = mean(rewards)
    return {
        "prompt_id": groups[0].prompt_id if groups else None,
        "dataset": groups[0].dataset if groups else None,
        "episodes": len(episodes) + sum(len(group.missing) for group in groups),
        "scored": len(rewards),
        "reward_mean": centre,
        "reward_std": statistics.pstdev(rewards) if rewards else math.nan,
        "reward_min": min(rewards, default=math.nan),
        "reward_max": max(rewards, default=math.nan),
        "pass_rate": mean([bool(row.passed) for row in episodes if row.reward is not None]),
        "length_mean": mean(lengths),
        "length_max": max(lengths, default=0),
        "truncated_fraction": mean([row.finish_reason == "length" for row in episodes]),
    }


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan
