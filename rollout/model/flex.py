"""Attention over a forest in one GPU kernel: FlexAttention, which skips the blocks where no node sees another."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rollout.model.attention import BLOCK, Attend, Scores
from rollout.model.forest import Forest
from storage.errors import InputError

# Lengths are symbols to the compiler, which therefore cannot see that they are whole blocks.
_OPTIONS: Any = {"IS_DIVISIBLE": True}


def in_whole_blocks(forest: Forest) -> Forest:
    """Two blocks at least. A part of a block, or a single one, would each be compiled as a case of its own."""
    return forest.padded(max(2, -(-len(forest.end) // BLOCK)) * BLOCK)


def attention(forest: Forest, device: torch.device, windows: Iterable[int | None]) -> Attend:
    """`forest` is in whole blocks. The masks of all `windows` are made here, outside the compiled layers."""
    masks, kernel = {window: block_mask(forest, device, window) for window in windows}, _kernel()

    def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        options = {"block_mask": masks[scores.window], "scale": scores.scale, "kernel_options": _OPTIONS}
        if scores.cap is not None:
            # As a tensor: the compiler would make a symbol of the number, which a kernel cannot take.
            cap = query.new_full((), scores.cap, dtype=torch.float32)
            options["score_mod"] = lambda score, b, h, i, j: (score / cap).tanh() * cap
        if scores.sinks is None:
            return kernel(query, key, value, enable_gqa=True, **options)
        output, totals = kernel(query, key, value, enable_gqa=True, return_aux=AuxRequest(lse=True), **options)
        # The share of the softmax that the sink leaves to the keys.
        return (output * (totals.lse - scores.sinks[:, None]).sigmoid()[..., None]).to(output.dtype)

    return attend


def block_mask(forest: Forest, device: torch.device, window: int | None) -> BlockMask:
    """Worked out from the ends of each block's subtrees. torch's own way looks at every pair of nodes."""
    ends, depths = forest.end.reshape(-1, BLOCK), forest.depth.reshape(-1, BLOCK)
    first, reach = BLOCK * np.arange(len(ends)), window or len(forest.end)
    # [block of queries, block of keys]
    full = (first < first[:, None]) & (ends.min(1) >= first[:, None] + BLOCK)
    full &= depths.max(1)[:, None] - depths.min(1) < reach
    furthest = first + 1 if forest.ahead is None else forest.ahead[BLOCK - 1 :: BLOCK]
    partial = (first < furthest[:, None]) & (ends.max(1) > first[:, None]) & ~full
    partial &= depths.min(1)[:, None] - depths.max(1) < reach

    def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        arrays = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        counts, indexes = (torch.as_tensor(array[None, None], dtype=torch.int32, device=device) for array in arrays)
        return counts, indexes

    # Node j is seen by the nodes of its subtree whose depth is under limit[j]. One kernel serves every window.
    end, depth, limit = (
        torch.as_tensor(array, dtype=torch.int32, device=device)
        for array in (forest.end, forest.depth, forest.depth + reach)
    )

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i < end[j]) & (depth[i] < limit[j])

    if forest.ahead is None:
        return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK, sees)
    ahead = torch.as_tensor(forest.ahead, dtype=torch.int32, device=device)

    def sees_ahead(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j < ahead[i]) & (i < end[j]) & (depth[i] < limit[j])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK, sees_ahead)


@cache
def _kernel() -> Any:
    """Inside a compiled layer it is part of that layer's graph, and anywhere else it is compiled by itself."""
    return torch.compile(_only_compiled, dynamic=True, fullgraph=True)


def _only_compiled(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Uncompiled, FlexAttention builds every head's dense scores, and there are many ways to turn the compiler off."""
    if not torch.compiler.is_compiling():
        raise InputError(
            "torch.compile is turned off on this worker, and without it attention on a GPU needs memory for every "
            "pair of tokens. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and leave torch.compiler's stance "
            "alone. To compile nothing but attention and the head, set train.compile=false"
        )
    return flex_attention(query, key, value, **options)
