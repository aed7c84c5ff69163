"""Deals a plan's rows out to the ranks, as micro-batches.

FSDP keeps the ranks in step, so a round of micro-batches lasts as long as its costliest. Each rank reads a stretch of
the plan and tells the others its lengths. They all cut the same micro-batches from those, deal them in order of cost,
and send each row to the rank that it fell to.
"""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from rollout.images import ids as image_ids
from rollout.model.forest import by_prefix, cut
from storage import tables
from storage.events import Execution
from storage.folder import Folder
from storage.plan import Plan
from training.algorithms.presets import Objective
from training.trainer.logprobs import Sequence


@dataclass(frozen=True)
class Hand:
    """What one rank is dealt. It depends only on the plan, its execution and the model. Rows go by the plan's order."""

    rows: dict[int, Sequence]
    batches: list[list[list[int]]]
    """For each update, this rank's micro-batches. Every rank has as many."""
    lengths: list[int]
    """Of every row of the plan."""
    busy_fraction: float
    """The share of the ranks' time in which they do not wait for another, if time goes by cost."""


class _Listed(NamedTuple):
    """A row to train, as the other ranks know it."""

    number: int
    length: int
    shared: int
    """How many tokens it has in common with the one listed before."""


def deal(folder: Folder, plan: Plan, execution: Execution, trees: bool, width: int) -> Hand:
    """Every rank must call this. `width` is the model's hidden size."""
    objective, rank, ranks = Objective(**plan.settings), dist.get_rank(), dist.get_world_size()
    together = execution.balanced and ranks > 1
    rows = read_rows(folder, plan, _stretch(plan, rank, ranks) if together else range(len(plan.rows)))
    told: list[Any] = [([len(row.token_ids) for row in rows.values()], _listed(plan, objective, rows))]
    if together:
        told *= ranks
        dist.all_gather_object(told, told[0])

    hands: list[list[list[list[int]]]] = [[] for _ in range(ranks)]
    work = waited = 0.0
    for update in range(len(plan.updates)):
        listed = [row for _, updates in told for row in updates[update]]
        batches = _micro_batches(listed, execution.micro_batch_tokens, ranks, trees, width)
        if together:
            batches.sort(key=lambda batch: -batch[1])
        for number, hand in enumerate(hands):
            hand.append([numbers for numbers, _ in batches[number::ranks]])
        costs = np.reshape([cost for _, cost in batches], (-1, ranks))
        work, waited = work + costs.sum(), waited + costs.max(1).sum() * ranks

    dealt = [{n: rows[n] for update in hand for batch in update for n in batch if n in rows} for hand in hands]
    own = {n: row for some in _exchange(dealt) for n, row in some.items()} if together else dealt[rank]
    lengths = [length for some, _ in told for length in some]
    return Hand(own, hands[rank], lengths, float(work / waited) if waited else np.nan)


def read_rows(folder: Folder, plan: Plan, numbers: range) -> dict[int, Sequence]:
    places = [(plan.files[row.file], row.row) for row in plan.rows[numbers.start : numbers.stop]]
    is_taught = bool(plan.settings.get("teacher_weight"))
    names = ["token_ids", "loss_mask", "logprobs", "temperature", *image_ids.COLUMNS, *["teacher_logprobs"] * is_taught]
    rows, columns = {}, (column.to_numpy() for column in tables.take(folder, places, names).columns)
    for number, ids, mask, logprobs, temperature, shown, index, *teacher in zip(numbers, *columns, strict=True):
        sampled, (ids, images) = np.flatnonzero(mask), image_ids.from_columns(folder, ids, shown, index)
        # Fine-tuning maximises the model's own likelihood, whatever temperature the text was sampled at.
        plain = plan.settings["loss"] == "sft" or not temperature > 0
        taught = [np.full(len(sampled), np.nan, np.float32) if own is None else own[sampled] for own in teacher]
        rows[number] = Sequence(
            ids, sampled, logprobs[sampled], 1.0 if plain else float(temperature), next(iter(taught), None), images
        )
    return rows


def _stretch(plan: Plan, rank: int, ranks: int) -> range:
    """The rows that a rank reads. They are consecutive, so they lie in few files and share their prompts."""
    return range(len(plan.rows) * rank // ranks, len(plan.rows) * (rank + 1) // ranks)


def _listed(plan: Plan, objective: Objective, rows: dict[int, Sequence]) -> list[list[_Listed]]:
    """For each update, those of `rows` that have a gradient, with common prefixes adjacent."""
    updates, start = [], 0
    for update in plan.updates:
        active = [
            number
            for number, row in enumerate(update.rows, start)
            if number in rows and (row.advantage or not objective.needs_advantage)
        ]
        order, shared = by_prefix(inputs := [rows[number].inputs for number in active])
        updates.append([_Listed(active[n], len(inputs[n]), common) for n, common in zip(order, shared, strict=True)])
        start += len(update.rows)
    return updates


def _micro_batches(
    listed: list[_Listed], budget: int, ranks: int, trees: bool, width: int
) -> list[tuple[list[int], float]]:
    """The rows and the cost of each. There are as many for every rank."""

    def cost(length: int) -> float:
        # A token's products take about 24 x width² operations in a layer, and each key that it sees 4 x width.
        return length + length * length / 2 / (6 * width)

    listed = listed if trees else sorted(listed, key=lambda row: (row.length, row.number))
    runs = cut([row.length for row in listed], [row.shared for row in listed] if trees else None, budget, ranks)
    batches = []
    for rows in (listed[run.start : run.stop] for run in runs):
        if trees:
            total = sum(cost(row.length) for row in rows) - sum(cost(row.shared) for row in rows[1:])
        else:
            total = len(rows) * max((cost(row.length) for row in rows), default=0)
        batches.append(([row.number for row in rows], total))
    return batches


def _exchange(parcels: list[Any]) -> list[Any]:
    """Send each rank its parcel, and return those that they sent to this one."""
    packed = [pickle.dumps(parcel) for parcel in parcels]
    sent = torch.tensor([len(parcel) for parcel in packed])
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    outgoing = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8)
    incoming = outgoing.new_empty(int(received.sum()))
    dist.all_to_all_single(incoming, outgoing, received.tolist(), sent.tolist())
    return [pickle.loads(parcel.numpy().data) for parcel in incoming.split(received.tolist())]
