"""Attention over a forest, run inside a Hugging Face model's own modules."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.model.forest import Forest

IMPLEMENTATION = "rollbook"
# Tokens meet only in plain causal attention, and logits are a bare linear map. Each of these is tested for exactness.
TREE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo2", "gemma", "gpt2")
BLOCK = 128

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""(layer, query [B, H, T, D], key and value [B, H_kv, T, D], scale) -> [B, H, T, D]"""


def why_no_tree(config: Any) -> str | None:
    """Why a prefix tree would not be exact for this model, or None if it is."""
    layers = getattr(config, "layer_types", None)
    if "sliding_attention" in layers if layers else getattr(config, "sliding_window", None):
        return "it has sliding-window attention"
    if config.model_type not in TREE_MODELS:
        return f"trees are not known to be exact for {config.model_type}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    return None


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    attend: Attend = kwargs["attend"]
    return attend(module.layer_idx, query, key, value, kwargs.get("scaling")).transpose(1, 2), None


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

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # One gather and a split: a gather for each block would have a backward pass as large as the forest.
        keys, values = (tensor.index_select(2, every_key).split(sizes, 2) for tensor in (key, value))
        parts = zip(query.split(BLOCK, 2), keys, values, blocks, strict=True)
        return torch.cat(
            [scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True) for q, k, v, (_, mask) in parts],
            dim=2,
        )

    return attend


def flexible(forest: Forest, device: torch.device) -> Attend:
    """FlexAttention, which skips the empty blocks in one kernel. It has a backward pass only on a GPU."""
    size, (create_block_mask, kernel) = len(forest.end), _flex(compiled=device.type == "cuda")
    # The kernel looks at whole blocks, also past the last node.
    end = torch.as_tensor(np.pad(forest.end, (0, -size % BLOCK)), device=device)
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i < end[j]), None, None, size, size, device=device)
    return lambda _layer, q, k, v, scale: kernel(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)


@cache
def _flex(compiled: bool) -> list[Any]:
    """Not compiled, both of these build the dense mask."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    functions: list[Any] = [create_block_mask, flex_attention]
    return [torch.compile(function, dynamic=True) for function in functions] if compiled else functions
