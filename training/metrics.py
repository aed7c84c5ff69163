"""The numbers that the driver reports about a step and about an evaluation.

To add one, put it in `episode_metrics` if it describes rollouts: training and evaluation then both give it, for each
data set too. One that needs logprobs or gradients comes from the ranks, in `training.trainer.step`.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from storage.events import Metric
from storage.groups import Group
from storage.ledger import Verdict
from storage.plan import Plan
from training.algorithms.advantages import centred, has_signal

_FROM_SUMMARY = ("reward_mean", "reward_std", "pass_rate", "length_mean", "length_max", "truncated_fraction")
_COUNTED_FATES = ("trained", "filtered", "stale", "failed", "rejected", "replayed")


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


def episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Rewards, lengths and counts of episodes, with the mean of each reward function."""
    overall = summary(*groups)
    numbers = {name: overall[name] for name in _FROM_SUMMARY}
    numbers |= {"episodes": overall["episodes"], "unscored": overall["episodes"] - overall["scored"]}
    numbers |= _segment_metrics(groups)
    components: dict[str, list[float]] = {}
    for episode in (episode for group in groups for episode in group.episodes()):
        for name, value in episode.components or ():
            components.setdefault(f"reward/{name}", []).append(value)
    return numbers | {name: mean(values) for name, values in sorted(components.items())}


def plan_metrics(step: int, verdicts: Sequence[Verdict], extra: Mapping[str, float]) -> list[Metric]:
    """What is known about a step before it is trained. `extra` holds what the verdicts do not tell."""
    verdicts = [verdict for verdict in verdicts if not verdict.is_demonstration]
    fresh = [verdict for verdict in verdicts if verdict.fate != "replayed"]
    # An offline step has only its replayed groups to describe.
    groups = [verdict.group for verdict in fresh or verdicts]
    fates = Counter(verdict.fate for verdict in verdicts)
    rows = [row for verdict in fresh for row in verdict.group.rows]
    planned = [row for verdict in fresh for row in verdict.group.rows if verdict.in_plan(row)]
    ages = [step - 1 - row.min_version for row in planned if row.min_version is not None]
    numbers = {
        **episode_metrics(groups),
        **extra,
        "no_signal_fraction": fates["no_signal"] / len(fresh) if fresh else math.nan,
        "staleness_mean": mean(ages),
        "staleness_max": max(ages, default=math.nan),
        "generated_tokens": sum(row.completion_tokens or 0 for row in rows),
        "score_seconds": mean([row.score_seconds or 0.0 for row in rows]),
        **{f"groups_{fate}": fates[fate] for fate in _COUNTED_FATES},
    }
    metrics = as_metrics(numbers)
    for dataset in sorted({group.dataset for group in groups}):
        metrics += as_metrics(episode_metrics([group for group in groups if group.dataset == dataset]), dataset)
    return metrics


def step_metrics(
    planned: Sequence[Metric], measured: Mapping[str, float], applied: bool, idle_seconds: float | None
) -> list[Metric]:
    """All of a trained step's: its plan's, then what the clock and the ranks `measured`, and what follows from both.

    `idle_seconds` is how long the average generator had nothing to do, or None if none samples for training.
    """
    generated = next((metric.value for metric in planned if metric.name == "generated_tokens"), 0)
    numbers = {
        **measured,
        "applied": float(applied),
        "tokens_per_second": (generated or measured["trained_tokens"]) / measured["seconds"],
    }
    if idle_seconds is not None:
        numbers["generators_idle_seconds"] = min(idle_seconds, measured["seconds"])
    return [*planned, *as_metrics(numbers)]


def held_out_metrics(plan: Plan, totals: Mapping[str, float]) -> list[Metric]:
    """The mean loss of a held-out token, in all and for each data set, from the `totals` of their losses."""
    tokens = {name: sum(row.tokens for row in own.rows) for name, own in plan.held_out.items()}
    overall = [Metric(None, "held_out_loss", sum(totals.values()) / sum(tokens.values()))] if totals else []
    return overall + [Metric(name, "held_out_loss", total / tokens[name]) for name, total in totals.items()]


def evaluation_metrics(groups: Sequence[Group], samples: int) -> dict[str, float]:
    """Means over the prompts that were scored, with their standard errors. Each has up to `samples` episodes."""
    scored = [group for group in groups if group.rewards()]
    rewards = [list(group.rewards().values()) for group in scored]
    by_prompt = {"reward_mean": list(map(mean, rewards))}
    for k in sorted({2**n for n in range(samples.bit_length())} | {samples}):
        by_prompt[f"pass_at_{k}"] = [_pass_at(k, group) for group in scored]
    numbers = episode_metrics(groups)
    for name, values in by_prompt.items():
        numbers[name] = mean(values)
        numbers[f"{name.removesuffix('_mean')}_stderr"] = _standard_error(values)
    numbers["prompts"] = len(groups)
    numbers["no_signal_fraction"] = 1 - mean([has_signal(centred(own)) for own in rewards])
    return numbers


def as_metrics(numbers: Mapping[str, float], dataset: str | None = None) -> list[Metric]:
    return [Metric(dataset, name, value) for name, value in numbers.items()]


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def _segment_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """How many segments a stored episode has, and how many of those began for each reason but being its first."""
    episodes = sum(len(group.episodes()) for group in groups) or math.nan
    reasons = Counter(row.segment_reason for group in groups for row in group.rows)
    later = {f"segments/{name}": count / episodes for name, count in reasons.items() if name not in ("start", None)}
    return {"segments_mean": reasons.total() / episodes} | dict(sorted(later.items()))


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _pass_at(k: int, group: Group) -> float:
    """The unbiased estimate of the chance that one of `k` episodes passes."""
    passed = [episode.passed for episode in group.episodes() if episode.reward is not None]
    failures, k = len(passed) - passed.count(True), min(k, len(passed))
    return 1 - math.comb(failures, k) / math.comb(len(passed), k)
