"""What becomes of a finished group, and the advantage of each of its episodes."""

import math
from collections.abc import Callable

import pyarrow as pa

from rollout.code import Code, user_traceback
from storage.errors import RunError
from storage.groups import Group
from storage.ledger import Verdict
from storage.query import Query
from training.algorithms.advantages import has_signal, load_advantage
from training.config.keys import Config
from training.metrics import summary
from training.planning import budget

SUMMARY = pa.schema(
    {"prompt_id": pa.string(), "dataset": pa.string()}
    | dict.fromkeys(("episodes", "scored", "length_max"), pa.int64())
    | dict.fromkeys(("reward_mean", "reward_std", "reward_min", "reward_max", "pass_rate"), pa.float64())
    | dict.fromkeys(("length_mean", "truncated_fraction"), pa.float64())
)
"""What `filter.groups` may ask about a group."""


class Selection:
    """Gives each group its verdict. It owns the advantage function and the filter, and has no other state."""

    def __init__(
        self,
        advantage: str,
        code: Code,
        group_filter: str | None,
        teacher_weight: float = 0,
        weight: Callable[[int], float] = lambda _: 1.0,
    ) -> None:
        """`weight` scales the advantages of a group, by its size."""
        self._weight = weight
        self._advantage, self._name = load_advantage(advantage, code), advantage
        self._filter = None if group_filter is None else Query(group_filter, SUMMARY)
        self._fine_tunes = advantage == "one"
        self._teacher_weight = teacher_weight

    @classmethod
    def of(cls, config: Config, code: Code) -> "Selection":
        objective = config.train.objective
        return cls(objective.advantage, code, config.filter.groups, objective.teacher_weight, budget.weights(config))

    def judge(self, group: Group, oldest: int = 0) -> Verdict:
        """The verdict on a fresh group, of which no token may be older than the version `oldest`."""
        if not group.rows:
            return Verdict(group, "failed" if group.errors() else "rejected")
        if not (group.rewards() or self._teacher_weight):
            return Verdict(group, "failed")
        if any(row.min_version is not None and row.min_version < oldest for row in group.rows) or self.lacks_teacher(
            group
        ):
            return Verdict(group, "stale")
        if self._filter and not len(self._filter.rows(pa.Table.from_pylist([summary(group)], SUMMARY))):
            return Verdict(group, "filtered")
        if self._fine_tunes:
            passed = {row.episode_id: 1.0 for row in group.rows if row.passed}
            return Verdict(group, "trained" if passed else "filtered", passed)
        advantages = self.advantages(group)
        return Verdict(
            group, "trained" if self._teacher_weight or has_signal(advantages.values()) else "no_signal", advantages
        )

    def lacks_teacher(self, group: Group) -> bool:
        """Whether it was stored with no teacher's logprobs, and this run needs them."""
        return bool(self._teacher_weight) and any(row.teacher_kl is None for row in group.rows)

    def replay(self, group: Group, chosen: set[int] | None) -> Verdict | None:
        """The verdict on a stored group, if its `chosen` rows can teach anything. Its baseline is the whole group's."""
        advantages = {row.episode_id: 1.0 for row in group.rows} if self._fine_tunes else self.advantages(group)
        verdict = Verdict(group, "replayed", advantages, chosen)
        own = [advantages[row.episode_id] for row in group.rows if verdict.in_plan(row)]
        teaches = bool(own) and not self.lacks_teacher(group) if self._teacher_weight else has_signal(own)
        return verdict if teaches else None

    def advantages(self, group: Group) -> dict[str, float]:
        """By episode. A teacher has something to say about unscored ones too."""
        unscored = {row.episode_id: 0.0 for row in group.rows if self._teacher_weight}
        return unscored if self._teacher_weight == 1 else unscored | self._of_rewards(group)

    def _of_rewards(self, group: Group) -> dict[str, float]:
        rewards = group.rewards()
        if not rewards:
            return {}
        try:
            values = [float(value) for value in self._advantage(list(rewards.values()))]
        except Exception as error:
            raise RunError(f"train.advantage failed on {list(rewards.values())}:\n{user_traceback(error)}") from None
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise RunError(f"{self._name} must give a finite number for each of {list(rewards.values())}, not {values}")
        weight = self._weight(len(group.episodes()) + len(group.missing))
        return {episode: weight * value for episode, value in zip(rewards, values, strict=True)}
