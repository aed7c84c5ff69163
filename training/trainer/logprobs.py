"""The logprob and entropy at each sampled token of some rows, computing each distinct token once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.model import attention
from rollout.model.forest import Forest
from rollout.model.products import add_product, product

# How many logits exist at once, and how many are kept for the backward pass in place of computing them again.
CHUNK = 1 << 23
KEPT = 1 << 25


@dataclass(frozen=True)
class Sequence:
    """A stored row as the trainer needs it."""

    token_ids: np.ndarray
    sampled: np.ndarray
    """The indexes of the tokens in the loss."""
    sampler_logprobs: np.ndarray
    temperature: float

    @property
    def inputs(self) -> np.ndarray:
        """Nothing is predicted from the last sampled token, or from what follows it."""
        return self.token_ids[: self.sampled[-1]]


def over_tree(model: Any, rows: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
    forest, weight = Forest.of([row.inputs for row in rows]), model.get_output_embeddings().weight
    states = attention.forest_states(model, forest, attention.in_blocks(forest, device, weight.dtype), device)
    nodes = predicting_nodes(rows, forest)
    temperatures, targets = temperatures_and_targets(rows)
    # Rows that share a node, at one temperature, share its logits too.
    distinct, inverse = np.unique(np.stack([nodes, temperatures]), axis=1, return_inverse=True)
    chosen, source, ids = (torch.as_tensor(a, device=device).long() for a in (distinct[0], inverse.ravel(), targets))
    temperature = torch.as_tensor(distinct[1], dtype=torch.float32, device=device)
    logprobs, entropy = _Head.apply(states.index_select(0, chosen), weight, temperature, source, ids)
    return logprobs, entropy.index_select(0, source)


def over_padded_rows(model: Any, rows: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
    """The model's own forward pass, whatever it does to its logits. Padding is on the right, where nothing sees it."""
    width = max(len(row.inputs) for row in rows)
    ids = torch.as_tensor(np.stack([np.pad(row.inputs, (0, width - len(row.inputs))) for row in rows]), device=device)
    places = np.concatenate([number * width + row.sampled - 1 for number, row in enumerate(rows)])
    index = torch.as_tensor(places, device=device)
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, 1).index_select(0, index)[None],)):
        logits = model.forward(input_ids=ids.long(), use_cache=False).logits[0]
    temperatures, targets = (torch.as_tensor(a, device=device)[:, None] for a in temperatures_and_targets(rows))
    distribution = (logits.float() / temperatures.float()).log_softmax(-1)
    return distribution.gather(1, targets.long())[:, 0], -(distribution.exp() * distribution).sum(-1)


def predicting_nodes(rows: list[Sequence], forest: Forest) -> np.ndarray:
    """For each sampled token, the node before it."""
    return np.concatenate([path[row.sampled - 1] for row, path in zip(rows, forest.paths, strict=True)])


def temperatures_and_targets(rows: list[Sequence]) -> tuple[np.ndarray, np.ndarray]:
    temperatures = np.repeat([row.temperature for row in rows], [len(row.sampled) for row in rows])
    return temperatures, np.concatenate([row.token_ids[row.sampled] for row in rows])


class _Head(torch.autograd.Function):
    """Hidden states [N, hidden] to the logprob of token `targets[i]` at state `source[i]`, and each state's entropy."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, temperature: Tensor, source: Tensor, targets: Tensor) -> Any:
        logprobs, entropy = temperature.new_empty(len(targets)), torch.empty_like(temperature)
        ctx.kept = {}
        for chunk, picks, places in _chunks(states, weight, source, targets):
            distribution = _distribution(states[chunk], weight, temperature[chunk])
            logprobs[picks] = distribution.view(-1)[places]
            entropy[chunk] = -distribution.exp().mul_(distribution).sum(-1)
            if ctx.needs_input_grad[0] and chunk.stop * len(weight) <= KEPT:
                ctx.kept[chunk.start] = distribution
        ctx.save_for_backward(states, weight, temperature, source, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        states, weight, temperature, source, targets, entropy = ctx.saved_tensors
        d_logprobs, d_entropy = gradients
        d_logprobs = entropy.new_zeros(len(targets)) if d_logprobs is None else d_logprobs
        totals = torch.zeros_like(entropy).index_add_(0, source, d_logprobs)
        # What earlier micro-batches have left is added to in place, which saves a second tensor of the head's size.
        d_states, d_weight = torch.empty_like(states), (accumulated := weight.grad)
        for chunk, picks, places in _chunks(states, weight, source, targets):
            distribution = ctx.kept.pop(chunk.start, None)
            if distribution is None:
                distribution = _distribution(states[chunk], weight, temperature[chunk])
            factor = -totals[chunk, None]
            if d_entropy is not None:
                factor = factor - d_entropy[chunk, None] * (distribution + entropy[chunk, None])
            d_logits = distribution.exp_().mul_(factor)
            d_logits.view(-1).index_add_(0, places, d_logprobs[picks])
            d_logits, scale = d_logits.to(states.dtype), temperature[chunk, None]
            d_states[chunk] = product(d_logits, weight) / scale
            if ctx.needs_input_grad[1]:
                scaled = (states[chunk] / scale).to(states.dtype)
                d_weight = add_product(torch.zeros_like(weight) if d_weight is None else d_weight, d_logits.T, scaled)
        return d_states, d_weight if accumulated is None else None, None, None, None


def _distribution(states: Tensor, weight: Tensor, temperature: Tensor) -> Tensor:
    return product(states, weight.T).float().div_(temperature[:, None]).log_softmax(-1)


def _chunks(states: Tensor, weight: Tensor, source: Tensor, targets: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    """Runs of states, each with the targets that it predicts and their places in its flat logits."""
    size, chunks = max(1, CHUNK // len(weight)), []
    for start in range(0, len(states), size):
        picks = ((source >= start) & (source < start + size)).nonzero()[:, 0]
        places = (source[picks] - start) * len(weight) + targets[picks]
        chunks.append((slice(start, min(start + size, len(states))), picks, places))
    return chunks
