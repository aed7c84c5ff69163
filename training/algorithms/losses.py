"""Per-token losses. Every tensor here is flat over the sampled tokens of one micro-batch.

To add one, write a `Loss`, enter it in `LOSSES`, and add its name to `presets.LOSS_NAMES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from training.algorithms.presets import Objective


@dataclass(frozen=True)
class Tokens:
    """What a loss is given."""

    logprobs: Tensor
    """The trainer's, now. Gradients flow through these and `entropy`."""
    entropy: Tensor
    old_logprobs: Tensor
    """The trainer's, before this step's first update."""
    sampler_logprobs: Tensor
    advantages: Tensor
    sequence: Tensor
    """Which sequence each token belongs to, from 0. A sequence is never split between micro-batches."""

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its sequence."""
        counts = self.sequence.bincount()
        return (values.new_zeros(len(counts)).index_add(0, self.sequence, values) / counts).index_select(
            0, self.sequence
        )


Loss = Callable[[Tokens, Objective], tuple[Tensor, Tensor]]
"""Gives each token's loss, and whether it was clipped."""


def _ratio(log_ratio: Tensor) -> Tensor:
    # Far outside any clipping range, and short of where an overflow would turn a zero gradient into NaN.
    return log_ratio.clamp(max=20).exp()


def _clipped(ratio: Tensor, advantages: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    free, held = -ratio * advantages, -ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high) * advantages
    return torch.where(held > free, held, free), held > free


def ppo(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(tokens.logprobs - tokens.old_logprobs), tokens.advantages, objective)


def gspo(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(tokens.sequence_mean(tokens.logprobs - tokens.old_logprobs)), tokens.advantages, objective)


def cispo(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    ratio, cap = _ratio(tokens.logprobs - tokens.old_logprobs).detach(), 1 + objective.clip_high
    return -ratio.clamp(max=cap) * tokens.advantages * tokens.logprobs, ratio > cap


def sft(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    return -tokens.advantages * tokens.logprobs, torch.zeros_like(tokens.logprobs, dtype=torch.bool)


LOSSES: dict[str, Loss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo, "sft": sft}


def users_loss(function: Callable[[Tokens], Tensor]) -> Loss:
    def loss(tokens: Tokens, _: Objective) -> tuple[Tensor, Tensor]:
        values = function(tokens)
        if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
            raise ValueError(f"train.loss must return a tensor with one value for each token, not {values!r:.80}")
        return values, torch.zeros_like(values, dtype=torch.bool)

    return loss


def taught(advantages: Tensor, logprobs: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """Mixes in how much likelier the teacher finds each token. With that alone, the gradient is the reverse KL's.

    A token of which the teacher has no opinion keeps its advantage, and a demonstration's is among those.
    """
    return torch.where(teacher.isnan(), advantages, torch.lerp(advantages, (teacher - logprobs).clamp(-20, 20), weight))


def importance_weights(tokens: Tokens, objective: Objective) -> Tensor:
    """Corrects for a sampler that was older than the trainer, or that computes a little differently."""
    weights = _ratio(tokens.old_logprobs - tokens.sampler_logprobs)
    if objective.importance == "truncate":
        return weights.clamp(max=objective.importance_cap)
    if objective.importance == "mask":
        return weights * (weights <= objective.importance_cap)
    return torch.ones_like(weights)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    difference = (reference - logprobs).clamp(max=20)
    return difference.exp() - difference - 1
