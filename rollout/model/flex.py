"""Attention over a forest in one GPU kernel: FlexAttention, which skips the blocks where no node sees another."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rollout.model.attention import BLOCK, Attend
from rollout.model.forest import Forest

# Lengths are symbols to the compiler, which therefore cannot see that they are whole blocks.
_OPTIONS: Any = {"IS_DIVISIBLE": True}


def in_whole_blocks(forest: Forest) -> Forest:
    """Two blocks at least. A part of a block, or a single one, would each be compiled as a case of its own."""
    return forest.padded(max(2, -(-len(forest.end) // BLOCK)) * BLOCK)


def attention(forest: Forest, device: torch.device) -> Attend:
    """`forest` is in whole blocks."""
    mask, kernel = block_mask(forest, device), _kernel()

    def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return kernel(query, key, value, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=_OPTIONS)

    return attend


def block_mask(forest: Forest, device: torch.device) -> BlockMask:
    """Worked out from the ends of each block's subtrees. torch's own way looks at every pair of nodes."""
    ends = forest.end.reshape(-1, BLOCK)
    first = BLOCK * np.arange(len(ends))
    # [block of queries, block of keys]
    full = (first < first[:, None]) & (ends.min(1) >= first[:, None] + BLOCK)
    partial = (first <= first[:, None]) & (ends.max(1) > first[:, None]) & ~full

    def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        arrays = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        counts, indexes = (torch.as_tensor(array[None, None], dtype=torch.int32, device=device) for array in arrays)
        return counts, indexes

    end = torch.as_tensor(forest.end, dtype=torch.int32, device=device)
    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK, lambda b, h, i, j: (j <= i) & (i < end[j]))


@cache
def _kernel() -> Any:
    """With `fullgraph`, a failure to compile is an error. Otherwise torch would build the dense scores."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
