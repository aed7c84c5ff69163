"""Attention over a forest, run inside a Hugging Face model's own modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.model.causal_lm import CausalLM
from rollout.model.forest import Forest

IMPLEMENTATION = "rollbook"
BLOCK = 128


class Scores(NamedTuple):
    """What one layer does to the products of its queries and keys."""

    scale: float | None = None
    window: int | None = None
    """A token sees only so many tokens, itself included."""
    cap: float | None = None
    """Scores are squeezed to within this, by tanh."""
    sinks: Tensor | None = None
    """For each head, one more score in the softmax, which has no value."""


Attend = Callable[[Tensor, Tensor, Tensor, Scores], Tensor]
"""(query [B, H, T, D], key and value [B, H_kv, T, D], scores) -> [B, H, T, D]"""


def _dispatch(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    attend: Attend = kwargs["attend"]
    scores = Scores(*(kwargs.get(name) for name in ("scaling", "sliding_window", "softcap", "s_aux")))
    # Under latent attention, values are narrower than keys.
    if spare := key.shape[3] - value.shape[3]:
        return attend(query, key, pad(value, (0, spare)), scores)[..., :-spare].transpose(1, 2), None
    return attend(query, key, value, scores).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


@contextmanager
def in_place(model: Any) -> Iterator[None]:
    """Within this, each layer of `model` calls the `attend` that the model is given, in place of its own attention."""
    config = model.config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = own


def forest_states(lm: CausalLM, forest: Forest, attend: Attend) -> Tensor:
    """The last hidden state of each node: [nodes, hidden]."""
    tokens, depth = (torch.as_tensor(array, device=lm.device)[None] for array in (forest.tokens, forest.depth))
    return lm.states(tokens, position_ids=depth, attend=attend)[0]


def in_blocks(forest: Forest, device: torch.device) -> Attend:
    """Each block of queries meets only itself and its first node's ancestors, so no mask is quadratic in the forest."""

    @cache
    def blocks(window: int | None, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Every block's keys, one after another, and each block's mask."""
        every_key, masks = [], []
        for start in range(0, len(forest.end), BLOCK):
            queries = np.arange(start, min(start + BLOCK, len(forest.end)))
            keys = np.concatenate([np.flatnonzero(forest.end[:start] > start), queries])
            seen = (keys <= queries[:, None]) & (queries[:, None] < forest.end[keys])
            if window:
                seen &= forest.depth[queries, None] - forest.depth[keys] < window
                keys, seen = keys[seen.any(0)], seen[:, seen.any(0)]
            every_key.append(keys)
            masks.append(torch.as_tensor(np.where(seen, 0, -np.inf), dtype=dtype, device=device))
        return torch.as_tensor(np.concatenate(every_key), device=device), masks

    def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        every_key, masks = blocks(scores.window, query.dtype)
        sizes = [mask.shape[1] for mask in masks]
        # One gather and a split: a gather for each block would have a backward pass as large as the forest.
        keys, values = (tensor.index_select(2, every_key).split(sizes, 2) for tensor in (key, value))
        parts = zip(query.split(BLOCK, 2), keys, values, masks, strict=True)
        return torch.cat([masked(*part, scores) for part in parts], dim=2)

    return attend


def masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """Attention under an additive `mask`, which already holds the window."""
    batch, heads, length, width = query.shape
    # The query heads that share a key head can stand in for its positions, so that its keys are read once for all.
    folded = (batch, key.shape[1], heads // key.shape[1] * length, -1)
    if scores.cap is None and scores.sinks is None:
        if length > 1 or mask.ndim == 2:
            return scaled_dot_product_attention(query, key, value, mask, scale=scores.scale, enable_gqa=True)
        return scaled_dot_product_attention(query.reshape(folded), key, value, mask, scale=scores.scale).reshape_as(
            query
        )
    logits = (query.reshape(folded) @ key.mT).view(batch, heads, length, -1).float() * (scores.scale or width**-0.5)
    if scores.cap is not None:
        logits = (logits / scores.cap).tanh() * scores.cap
    logits = logits + mask
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.float()[:, None, None].expand(batch, -1, length, 1)], -1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(folded) @ value).view_as(query)
