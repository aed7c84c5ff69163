"""Logprobs over a prefix tree on a GPU, where torch.compile fuses what lies between the matrix products.

Lengths are compiled as symbols, so a new length is no new compilation.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, nll_loss

from rollout.model import attention, flex
from rollout.model.forest import Forest
from training.trainer.activations import checkpointed
from training.trainer.logprobs import Sequence, predicting_nodes, temperatures_and_targets

# How many logits are computed at once.
CHUNK = 1 << 29


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def over_tree(model: Any, rows: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
    forest = flex.in_whole_blocks(Forest.of([row.inputs for row in rows]))
    temperatures, targets = temperatures_and_targets(rows)
    # Copied before the layers are queued, since a copy to the device waits for whatever is.
    nodes, ids = (torch.as_tensor(a, device=device).long() for a in (predicting_nodes(rows, forest), targets))
    temperature = torch.as_tensor(temperatures, dtype=torch.float32, device=device)
    states = attention.forest_states(model, forest, flex.attention(forest, device), device)
    head, weight = checkpointed(_fused_head(), None, device), model.get_output_embeddings().weight
    count = -(-len(nodes) * len(weight) // CHUNK)
    chunks = zip(*(tensor.chunk(count) for tensor in (states.index_select(0, nodes), temperature, ids)), strict=True)
    # As tensors of their own: the compiler takes a view's offset for a case of its own.
    logprobs, entropy = zip(*(head(weight, *map(torch.clone, chunk)) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def _head(weight: Tensor, states: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    distribution = (linear(states, weight).float() / temperature[:, None]).log_softmax(-1)
    return -nll_loss(distribution, targets, reduction="none"), -(distribution.exp() * distribution).sum(-1)


@cache
def _fused_head() -> Callable[..., Any]:
    return fused(_head)
