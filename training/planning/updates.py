"""From a step's verdicts to its plan, its ledger rows and what can be said of it before it is trained."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from storage import tables
from storage.events import Metric
from storage.folder import File, Folder
from storage.groups import Group
from storage.plan import Plan, PlannedRow, Update
from training.config.keys import Config
from training.planning.selection import Verdict, mean, summary


def make_plan(
    step: int, config: Config, code: dict[str, str], verdicts: Sequence[Verdict], extra: dict[str, float]
) -> Plan:
    files: dict[File, int] = {}
    rows = [
        PlannedRow(
            files.setdefault(row.file, len(files)),
            row.index,
            row.trajectory_id,
            row.episode_id,
            verdict.group.id,
            verdict.advantages[row.episode_id],
            row.completion_tokens or 0,
        )
        for verdict in verdicts
        for row in verdict.group.rows
        if verdict.plans(row)
    ]
    objective, lr = config.train.objective, config.train.lr_at(step, config.run.steps)
    path = objective.loss.rpartition(":")[0]
    return Plan(
        step=step,
        lr=lr,
        settings=objective.model_dump(),
        code={path: code[path]} if path else {},
        files=list(files),
        updates=split_updates(rows, config),
        metrics=step_metrics(step, verdicts, extra | {"lr": lr}),
    )


def split_updates(rows: Sequence[PlannedRow], config: Config) -> list[Update]:
    """Rows with no advantage are in the denominator too, though the trainer may skip them."""
    count, updates = min(config.train.updates, len(rows)), []
    for number in range(count):
        own = list(rows[len(rows) * number // count : len(rows) * (number + 1) // count])
        denominators = {
            "tokens": sum(row.tokens for row in own),
            "sequences": len(own),
            "fixed": len(own) * config.rollout.max_new_tokens,
        }
        updates.append(Update(rows=own, denominator=denominators[config.train.objective.average]))
    return updates


def write_ledger(folder: Folder, step: int, verdicts: Sequence[Verdict]) -> File:
    entries: list[dict[str, Any]] = []
    for verdict in verdicts:
        group, replayed = verdict.group, verdict.fate == "replayed"
        common = {"step": step, "group_id": group.id, "prompt_id": group.prompt_id}
        entries += [
            common
            | {
                "trajectory_id": row.trajectory_id,
                "fate": verdict.fate_of(row),
                "advantage": verdict.advantages.get(row.episode_id),
                # Versions compare only within a run.
                "staleness": None if replayed or row.min_version is None else step - 1 - row.min_version,
            }
            for row in group.rows
            if not replayed or verdict.plans(row)
        ] or [common | {"fate": verdict.fate}]
    return tables.write(folder, tables.new_path("ledger", step), pa.Table.from_pylist(entries, tables.LEDGER))


def episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    numbers = summary(*groups)
    numbers["unscored"] = numbers["episodes"] - numbers["scored"]
    components: dict[str, list[float]] = {}
    for name, value in (pair for group in groups for row in group.episodes() for pair in row.components or ()):
        components.setdefault(f"reward/{name}", []).append(value)
    kept = ("reward_mean", "reward_std", "pass_rate", "length_mean", "length_max", "truncated_fraction")
    return {name: numbers[name] for name in (*kept, "episodes", "unscored")} | {
        name: mean(values) for name, values in sorted(components.items())
    }


def step_metrics(step: int, verdicts: Sequence[Verdict], extra: dict[str, float]) -> list[Metric]:
    fresh = [verdict for verdict in verdicts if verdict.fate != "replayed"]
    # An offline step has only its replayed groups to describe.
    groups = [verdict.group for verdict in fresh or verdicts]
    fates = Counter(verdict.fate for verdict in verdicts)
    rows = [(verdict, row) for verdict in fresh for row in verdict.group.rows]
    ages = [step - 1 - row.min_version for verdict, row in rows if verdict.plans(row) and row.min_version is not None]
    numbers = episode_metrics(groups) | extra
    numbers |= {
        "no_signal_fraction": fates["no_signal"] / len(fresh) if fresh else math.nan,
        "staleness_mean": mean(ages),
        "staleness_max": max(ages, default=math.nan),
        "generated_tokens": sum(row.completion_tokens or 0 for _, row in rows),
        "score_seconds": mean([row.score_seconds or 0.0 for _, row in rows]),
    }
    numbers |= {f"groups_{f}": fates[f] for f in ("trained", "filtered", "stale", "failed", "rejected", "replayed")}
    metrics = [Metric(None, name, value) for name, value in numbers.items()]
    for dataset in sorted({group.dataset for group in groups}):
        own = episode_metrics([group for group in groups if group.dataset == dataset])
        metrics += [Metric(dataset, name, value) for name, value in own.items()]
    return metrics
