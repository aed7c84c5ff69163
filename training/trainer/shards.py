"""A sharded policy's weights: whole, or this rank's part under the checkpoint's names."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.model.names import Part
from training.trainer.policy import Policy, local, rows_of


class Rows(NamedTuple):
    """Some consecutive rows of a tensor. One with no dimensions counts as a single row."""

    name: str
    shape: tuple[int, ...]
    """That of the whole tensor."""
    first: int
    values: Tensor


def whole(policy: Policy, name: str, dtype: torch.dtype) -> Tensor:
    """A parameter, gathered. Every rank must call this."""
    parameter = policy.parameters[name].detach()
    if policy.shards == 1:
        return local(parameter).to(dtype=dtype)
    return parameter.to(policy.device, dtype).full_tensor()  # type: ignore[attr-defined]


def own_rows(policy: Policy, dtype: torch.dtype) -> Iterator[Rows]:
    """This rank's part of a fully trained model's text weights, by their stored names. Every rank must take them all.

    The ranks' parts do not overlap, and together they are the model. Values may be views of the live weights.
    """
    buffers = dict(policy.module.named_buffers())
    replica, replicas = dist.get_rank() // policy.shards, dist.get_world_size() // policy.shards
    for part in policy.names.parts:
        for name, shape, held in _held(policy, part, buffers, dtype):
            # Replicas hold the same rows, and divide them.
            if rows := rows_of(len(held), replica, replicas):
                first = policy.rows(shape[0] if shape else 1).start + rows.start
                yield Rows(name, shape, first, held[rows.start : rows.stop])


def _held(
    policy: Policy, part: Part, buffers: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
    """The name, the shape and this shard's rows of each stored tensor of `part`."""
    if part.only_renamed and buffers.keys().isdisjoint(part.own):
        for name, stored in zip(part.own, part.stored, strict=True):
            parameter = policy.parameters[name].detach()
            yield stored, tuple(parameter.shape), local(parameter).to(dtype)
        return
    # Rows of the model's own tensors need not be rows of the stored ones, so this layer is gathered.
    own = {name: buffers[name] if name in buffers else whole(policy, name, dtype) for name in part.own}
    for stored, tensor in policy.names.to_stored(part, own).items():
        rows = policy.rows(len(flat := torch.atleast_1d(tensor)))
        yield stored, tuple(tensor.shape), flat[rows.start : rows.stop]
