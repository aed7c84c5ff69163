"""Activation checkpointing: which parts of a forward pass are computed again in the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

# The rest is for what a backward pass adds: gradients, one layer's activations and one chunk of logits.
KEPT_SHARE = 0.5


def checkpointed(function: Callable[..., Any], always: bool | None, device: torch.device) -> Callable[..., Any]:
    """`function`, with its activations computed again always, never, or by default when a GPU is filling up."""
    again = partial(checkpoint, function, use_reentrant=False)
    if always is not None or device.type != "cuda":
        return again if always else function

    def where_needed(*args: Any, **kwargs: Any) -> Any:
        return (function if _has_room(device) else again)(*args, **kwargs)

    return where_needed


def _has_room(device: torch.device) -> bool:
    """What other processes hold is not ours to fill. Ranks may answer differently, as no collective depends on it."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    used, reserved = (stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
    return used < KEPT_SHARE * (reserved + torch.cuda.mem_get_info(device)[0])
