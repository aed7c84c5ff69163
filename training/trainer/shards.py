"""Which rows of a weight a rank holds, and those rows under the checkpoint's names."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from training.trainer.policy import Policy, local


class Rows(NamedTuple):
    """Some consecutive rows of a tensor. One with no dimensions counts as a single row."""

    name: str
    shape: tuple[int, ...]
    """That of the whole tensor."""
    first: int
    values: Tensor


def rows_of(size: int, rank: int, ranks: int) -> range:
    """The rows of a tensor that FSDP gives to a rank."""
    each = -(-size // ranks)
    return range(min(size, rank * each), min(size, (rank + 1) * each))


def whole(policy: Policy, name: str, dtype: torch.dtype) -> Tensor:
    """A parameter, gathered. Every rank must call this."""
    parameter = policy.parameters[name].detach()
    if dist.get_world_size() == 1:
        return local(parameter).to(dtype)
    return parameter.to(policy.device, dtype).full_tensor()  # type: ignore[attr-defined]


def own_rows(policy: Policy, dtype: torch.dtype) -> Iterator[Rows]:
    """This rank's part of a fully trained model's text weights, by their stored names. Every rank must take them all.

    The ranks' parts do not overlap, and together they are the model. Values may be views of the live weights.
    """
    names, buffers = policy.names, dict(policy.module.named_buffers())
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for part in names.parts:
        own = {name: buffers[name] if name in buffers else whole(policy, name, dtype) for name in part.own}
        for name, tensor in names.to_stored(part, own).items():
            rows = rows_of(len(flat := torch.atleast_1d(tensor)), rank, ranks)
            if rows:
                yield Rows(name, tuple(tensor.shape), rows.start, flat[rows.start : rows.stop])
