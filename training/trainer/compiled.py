"""Logprobs over a prefix tree on a GPU, where torch.compile fuses what lies between the matrix products.

Lengths are compiled as symbols, so a new length is no new compilation.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, nll_loss

from rollout.model import attention, flex
from rollout.model.causal_lm import CausalLM
from rollout.model.forest import Forest
from training.trainer.activations import checkpointed
from training.trainer.heads import Finish, Head, Targets
from training.trainer.logprobs import Sequence, targets_of

# How many logits are computed at once.
CHUNK = 1 << 29


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def over_tree(lm: CausalLM, rows: list[Sequence], head: Head, windows: Iterable[int | None]) -> tuple[Tensor, Tensor]:
    forest = flex.in_whole_blocks(Forest.of([row.inputs for row in rows]))
    finish = head(lm, targets_of(rows, forest.paths))
    return finish(attention.forest_states(lm, forest, flex.attention(forest, lm.device, windows)))


def head(lm: CausalLM, targets: Targets) -> Finish:
    """For logits that are one matrix product."""
    chosen, temperature, ids = targets.on(lm.device)

    def finish(states: Tensor) -> tuple[Tensor, Tensor]:
        kernel, weight = checkpointed(_fused_head(), None, lm.device), lm.module.get_output_embeddings().weight
        count = -(-len(ids) * len(weight) // CHUNK)
        chunks = zip(*(t.chunk(count) for t in (states.index_select(0, chosen), temperature, ids)), strict=True)
        # As tensors of their own: the compiler takes a view's offset for a case of its own.
        logprobs, entropy = zip(*(kernel(weight, *map(torch.clone, chunk)) for chunk in chunks), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    return finish


def _head(weight: Tensor, states: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    distribution = (linear(states, weight).float() / temperature[:, None]).log_softmax(-1)
    return -nll_loss(distribution, targets, reduction="none"), -(distribution.exp() * distribution).sum(-1)


@cache
def _fused_head() -> Callable[..., Any]:
    return fused(_head)
