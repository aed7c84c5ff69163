"""Over how many ranks the trainer's weights are sharded."""

from pathlib import Path

from storage.errors import InputError
from training.config.keys import Config
from training.sizing import GIB


def usable(device_bytes: int) -> int:
    """What tensors can fill of a GPU. The rest goes to CUDA, NCCL and the gaps between the allocator's blocks."""
    return int(0.9 * device_bytes) - GIB


def choose_replicas(
    config: Config, folder: str | Path, context: int, ranks: int, per_machine: int, device_bytes: int | None
) -> int:
    """`train.replicas`, or else one for each machine if `per_machine` GPUs of `device_bytes` hold the trainer, or 1.

    `device_bytes` is None for CPUs. The model in `folder`, of `context` tokens, is looked at only if there is a choice.
    """
    if replicas := config.train.replicas:
        if ranks % replicas:
            raise InputError(f"train.replicas={replicas} does not divide the trainer's {ranks} rank(s)")
        return replicas
    if not device_bytes or ranks <= per_machine or ranks % per_machine:
        return 1
    return ranks // per_machine if holds(config, folder, context, per_machine, device_bytes) else 1


def holds(config: Config, folder: str | Path, context: int, shards: int, device_bytes: int) -> bool:
    """Whether so many GPUs hold one copy of the trainer."""
    from training.sizing.shape import shape_of
    from training.sizing.trainer import rank_memory

    memory = rank_memory(config, shape_of(folder), config.longest_row(context), shards, device_bytes)
    return memory.peak <= usable(device_bytes)
