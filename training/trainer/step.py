"""One step on one rank: a plan and its stored rows in, moves of the optimiser out."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rollout.code import Code
from storage.events import Execution
from storage.folder import Folder
from storage.plan import Plan, by_episode
from training.algorithms import losses
from training.algorithms.presets import Objective
from training.trainer.dealing import deal
from training.trainer.logprobs import Sequence
from training.trainer.optimiser import Optimiser
from training.trainer.policy import Policy

# What a rank with nothing to do runs, since every rank must take part in every forward and backward pass.
_DUMMY = [Sequence(np.zeros(2, dtype=np.int32), np.ones(1, dtype=np.int64), np.zeros(1, dtype=np.float32), 1.0)]


def rehearse(policy: Policy, length: int) -> None:
    """Train a row of `length` tokens as far as its gradients, to see that there is memory for it."""
    ids = np.arange(length, dtype=np.int32) % 100 + 2
    row = Sequence(ids, np.arange(1, length), np.zeros(length - 1, dtype=np.float32), 1.0)
    with policy.working():
        # After another micro-batch, whose gradients are then there as well.
        for rows, last in ((_DUMMY, False), ([row], True)):
            policy.reduce_gradients(last)
            policy.logprobs(rows)[0].mean().backward()


@dataclass
class Observed:
    """What one rank saw. Rows are numbered in the plan's order."""

    sums: Counter[str] = field(default_factory=Counter)
    largest_gap: float = 0.0
    rows: dict[int, np.ndarray] = field(default_factory=dict)
    """For each row, [logprob, entropy, loss weight] x its sampled tokens."""
    sampled: dict[int, np.ndarray] = field(default_factory=dict)
    """For each row, the indexes of those tokens."""


class Step:
    """Owns this rank's micro-batches of one plan, and what it observes while it trains them."""

    def __init__(
        self, policy: Policy, plan: Plan, folder: Folder, execution: Execution, check: Callable[[], None]
    ) -> None:
        """`check` is called between micro-batches, and raises to give the step up."""
        self._policy, self._plan, self._check = policy, plan, check
        self.objective = objective = Objective(**plan.settings)
        self._loss = losses.LOSSES.get(objective.loss) or losses.users_loss(Code(plan.code).load(objective.loss))
        width = policy.module.get_input_embeddings().weight.shape[1]
        self._hand = deal(folder, plan, execution, policy.uses_trees, width)
        self.rows, self._batches = self._hand.rows, self._hand.batches
        self._advantages = [row.advantage for row in plan.rows]
        self._episode_tokens = [n for own in by_episode(plan.rows) for n in [sum(r.tokens for r in own)] * len(own)]
        self.observed = Observed()
        self.norms: list[float] = []
        self._old: dict[int, Tensor] = {}
        self._reference: dict[int, Tensor] = {}

    def run(
        self,
        optimiser: Optimiser,
        reference: Callable[[], AbstractContextManager[Policy]],
        only: list[bool] | None = None,
        watch: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> list[bool]:
        """Take the plan's updates, or `only` those that an outcome says were applied. Returns which were."""
        if self.objective.kl:
            with reference() as policy:
                self._reference = dict(self._measure(policy, self._batches))
        self._old = dict(self._measure(self._policy, self._batches[1:]))
        applied = []
        for number, (update, batches) in enumerate(zip(self._plan.updates, self._batches, strict=True)):
            if not batches or (only is not None and not only[number]):
                applied.append(False)
                continue
            with self._policy.working(), watch():
                for batch in batches:
                    self._policy.reduce_gradients(last=batch is batches[-1])
                    self._backward(batch, update.denominator)
            self.norms.append(optimiser.step(self._plan.lr, self.objective))
            applied.append(math.isfinite(self.norms[-1]))
        return applied

    def _forward(self, policy: Policy, batch: list[int]) -> tuple[Tensor, Tensor]:
        self._check()
        return policy.logprobs([self.rows[n] for n in batch] or _DUMMY)

    def _measure(self, policy: Policy, updates: list[list[list[int]]]) -> Iterator[tuple[int, Tensor]]:
        for batch in (batch for batches in updates for batch in batches):
            with torch.no_grad(), policy.working():
                logprobs = self._forward(policy, batch)[0]
            if batch:
                yield from zip(batch, logprobs.split([len(self.rows[n].sampled) for n in batch]), strict=True)

    def _backward(self, batch: list[int], denominator: float) -> None:
        logprobs, entropy = self._forward(self._policy, batch)
        if not batch:
            (logprobs.sum() * 0).backward()
            return
        objective, lengths = self.objective, [len(self.rows[n].sampled) for n in batch]
        sequence = torch.as_tensor(np.repeat(np.arange(len(batch)), lengths), device=logprobs.device)
        tokens = self._tokens(batch, logprobs, entropy, sequence)
        loss, clipped = self._loss(tokens, objective)
        loss = loss * losses.importance_weights(tokens, objective)
        if objective.kl:
            kl = losses.kl_divergence(logprobs, torch.cat([self._reference[n] for n in batch]))
            loss = loss + objective.kl * kl
            self.observed.sums["kl"] += kl.sum().item()  # type: ignore[assignment]
        if objective.entropy_bonus:
            loss = loss - objective.entropy_bonus * entropy
        if objective.average == "sequences":
            loss = loss / logprobs.new_tensor(lengths)[sequence]
        elif objective.average == "episodes":
            loss = loss / logprobs.new_tensor([self._episode_tokens[n] for n in batch])[sequence]
        # The denominator is the whole update's, so no split into micro-batches or ranks changes the sum.
        total, ranks = loss.sum() / denominator, dist.get_world_size()
        logprobs.retain_grad()
        # FSDP averages gradients over the ranks.
        (total * ranks).backward()

        gap = (tokens.old_logprobs - tokens.sampler_logprobs).abs()
        sums = {"loss": total, "entropy": entropy.sum(), "clip_fraction": clipped.sum(), "logprob_gap": gap.sum()}
        self.observed.sums.update({name: value.item() for name, value in sums.items()} | {"tokens": len(gap)})
        self.observed.largest_gap = max(self.observed.largest_gap, gap.max().item())
        weights = torch.zeros_like(gap) if logprobs.grad is None else logprobs.grad / -ranks
        arrays = torch.stack([logprobs, entropy, weights]).detach().cpu().split(lengths, dim=1)
        self.observed.rows.update(zip(batch, (array.numpy() for array in arrays), strict=True))
        self.observed.sampled.update({n: self.rows[n].sampled for n in batch})

    def _tokens(self, batch: list[int], logprobs: Tensor, entropy: Tensor, sequence: Tensor) -> losses.Tokens:
        rows = [self.rows[n] for n in batch]
        old = torch.cat([self._old[n] for n in batch]) if batch[0] in self._old else logprobs.detach()
        sampler = logprobs.new_tensor(stored := np.concatenate([row.sampler_logprobs for row in rows]))
        self.observed.sums["sampled"] += int((~np.isnan(stored)).sum())
        advantages = logprobs.new_tensor([self._advantages[n] for n in batch])[sequence]
        if weight := self.objective.teacher_weight:
            teacher = logprobs.new_tensor(np.concatenate([row.teacher_logprobs for row in rows]))
            advantages = losses.taught(advantages, old, teacher, weight)
            gaps = old - teacher
            self.observed.sums["teacher_kl"] += gaps.nansum().item()  # type: ignore[assignment]
            self.observed.sums["taught"] += int(gaps.isnan().logical_not().sum())
        # A demonstration had no sampler to correct for.
        return losses.Tokens(logprobs, entropy, old, torch.where(sampler.isnan(), old, sampler), advantages, sequence)

    def total_loss(self) -> float:
        """Minus the sum of the logprobs of this rank's rows. Nothing is trained."""
        return -sum(logprobs.sum().item() for _, logprobs in self._measure(self._policy, self._batches))

    def summarise(self, ranks: list[Observed]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """The step's metrics and per-token arrays, from what every rank observed."""
        sums: Counter[str] = Counter()
        offsets = np.cumsum([0, *self._hand.lengths])
        values = np.full((3, offsets[-1]), np.nan, dtype=np.float32)
        for observed in ranks:
            sums.update(observed.sums)
            for number, array in observed.rows.items():
                values[:, offsets[number] + observed.sampled[number]] = array
        count, updates = sums["tokens"], max(1, len(self._plan.updates))
        means = ["entropy", "clip_fraction"] + ["kl"] * bool(self.objective.kl)
        metrics = {"loss": sums["loss"] / updates, "grad_norm": float(np.mean(self.norms or [0.0]))}
        if self.objective.loss != "sft":
            metrics["logprob_gap"] = sums["logprob_gap"] / (sums["sampled"] or math.nan)
            metrics["logprob_gap_max"] = max(one.largest_gap for one in ranks) if sums["sampled"] else math.nan
        if self.objective.teacher_weight:
            metrics["teacher_kl"] = sums["teacher_kl"] / (sums["taught"] or math.nan)
        metrics |= {name: sums[name] / count if count else math.nan for name in means} | {"trained_tokens": count}
        metrics["rank_busy_fraction"] = self._hand.busy_fraction
        arrays = dict(zip(("logprobs", "entropy", "loss_weight"), values, strict=True))
        ids = np.array([row.trajectory_id for row in self._plan.rows], dtype=np.dtypes.StringDType())
        return metrics, arrays | {"offsets": offsets, "trajectory_id": ids}
