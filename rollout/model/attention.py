"""Attention over a forest, run inside a Hugging Face model's own modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.model.forest import Forest

IMPLEMENTATION = "rollbook"
BLOCK = 128

Attend = Callable[[Any, Tensor, Tensor, Tensor, float | None], Tensor]
"""(the attention module, query [B, H, T, D], key and value [B, H_kv, T, D], scale) -> [B, H, T, D]"""


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    attend: Attend = kwargs["attend"]
    return attend(module, query, key, value, kwargs.get("scaling")).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def hidden_states(model: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden states [B, T, hidden] of a model whose attention implementation is `IMPLEMENTATION`."""
    return model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)[0]


def forest_states(model: Any, forest: Forest, attend: Attend, device: torch.device) -> Tensor:
    """The last hidden state of each node: [nodes, hidden]."""
    tokens, depth = (torch.as_tensor(array, device=device)[None] for array in (forest.tokens, forest.depth))
    return hidden_states(model, tokens, depth, attend)[0]


def in_blocks(forest: Forest, device: torch.device, dtype: torch.dtype) -> Attend:
    """Each block of queries meets only itself and its first node's ancestors, so no mask is quadratic in the forest."""
    blocks = []
    for start in range(0, len(forest.end), BLOCK):
        queries = np.arange(start, min(start + BLOCK, len(forest.end)))
        keys = np.concatenate([np.flatnonzero(forest.end[:start] > start), queries])
        mask = np.where((keys <= queries[:, None]) & (queries[:, None] < forest.end[keys]), 0, -np.inf)
        blocks.append((torch.as_tensor(keys, device=device), torch.as_tensor(mask, dtype=dtype, device=device)))
    every_key, sizes = torch.cat([keys for keys, _ in blocks]), [len(keys) for keys, _ in blocks]

    def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # One gather and a split: a gather for each block would have a backward pass as large as the forest.
        keys, values = (tensor.index_select(2, every_key).split(sizes, 2) for tensor in (key, value))
        parts = zip(query.split(BLOCK, 2), keys, values, blocks, strict=True)
        return torch.cat(
            [scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True) for q, k, v, (_, mask) in parts],
            dim=2,
        )

    return attend
