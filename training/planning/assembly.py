"""Assembles a step's plan from the verdicts on its groups."""

from collections.abc import Mapping, Sequence

from rollout.code import Code
from storage.folder import File
from storage.ledger import Verdict
from storage.plan import Plan, PlannedRow, Update, by_episode
from training.config.keys import Config, TrainConfig
from training.metrics import plan_metrics
from training.project import code_for_plan


def make_plan(step: int, config: Config, code: Code, verdicts: Sequence[Verdict], counts: Mapping[str, float]) -> Plan:
    """`counts` are added to the plan's metrics."""
    files: dict[File, int] = {}
    rows = [
        PlannedRow(
            file=files.setdefault(row.file, len(files)),
            row=row.index,
            trajectory_id=row.trajectory_id,
            episode_id=row.episode_id,
            group_id=verdict.group.id,
            advantage=verdict.advantages[row.episode_id],
            tokens=row.completion_tokens or 0,
        )
        for verdict in verdicts
        for row in verdict.group.rows
        if verdict.in_plan(row)
    ]
    objective, lr = config.train.objective, config.train.lr_at(step, config.run.steps)
    return Plan(
        step=step,
        lr=lr,
        settings=objective.model_dump() | average_of(rows, config),
        code=code_for_plan(code, objective.loss),
        files=list(files),
        updates=split_updates(rows, config),
        metrics=plan_metrics(step, verdicts, {**counts, "lr": lr}),
        longest_prompt=max((row.prompt_tokens or 0 for verdict in verdicts for row in verdict.group.rows), default=0),
    )


def held_out_plan(step: int, config: Config, verdicts: Sequence[Verdict]) -> Plan:
    """Demonstrations whose loss is only to be measured, whatever loss the run trains with."""
    plain = config.model_copy(update={"train": TrainConfig(algorithm="sft", lr=0)})
    return make_plan(step, plain, Code(), verdicts, {}).model_copy(update={"metrics": []})


def split_updates(rows: Sequence[PlannedRow], config: Config) -> list[Update]:
    """An episode is never divided. One with no advantage is in the denominator too, though the trainer may skip it."""
    episodes = by_episode(rows)
    count, updates = min(config.train.updates, len(episodes)), []
    for number in range(count):
        own = episodes[len(episodes) * number // count : len(episodes) * (number + 1) // count]
        own_rows = [row for episode in own for row in episode]
        denominators = {
            "tokens": sum(row.tokens for row in own_rows),
            "sequences": len(own),
            "fixed": len(own) * config.rollout.max_new_tokens,
        }
        updates.append(Update(rows=own_rows, denominator=denominators[config.train.objective.average]))
    return updates


def average_of(rows: Sequence[PlannedRow], config: Config) -> dict[str, str]:
    """The plan's setting that goes with the denominators of `split_updates`."""
    average = config.train.objective.average
    return {"average": "episodes" if average == "sequences" and len(by_episode(rows)) < len(rows) else average}
