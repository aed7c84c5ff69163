"""Whole weights as safetensors files, gathered one tensor at a time. Every rank takes part, and rank 0 writes."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from rollout.engines.config import ADAPTER
from storage.folder import Folder
from training.trainer.policy import Policy, local

SHARD_BYTES = 2 << 30
_COPIED = ("*token*", "vocab.*", "merges.txt", "*.model", "*.jinja", "chat_template.json", "generation_config.json")

Staged = dict[str, Path]
"""Local files, by the paths that they are to have in the run."""


def write_for_generators(policy: Policy, folder: Folder, path: str) -> Staged:
    if policy.lora:
        return _write_adapter(policy, folder, path)
    return _write_shards(_merged(policy, policy.dtype), folder, path)


def write_model(policy: Policy, folder: Folder, path: str) -> Staged:
    """A folder that `from_pretrained` opens, at the master weights' precision. An adapter is merged, and kept too."""
    staged = _write_shards(_merged(policy, torch.float32), folder, path)
    if policy.lora:
        staged |= _write_adapter(policy, folder, f"{path}/adapter")
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as scratch:
            for file in {file for pattern in _COPIED for file in Path(policy.folder).glob(pattern) if file.is_file()}:
                shutil.copyfile(file, Path(scratch, file.name))
            if policy.setup.chat_template:
                Path(scratch, "chat_template.jinja").write_text(policy.setup.chat_template, encoding="utf-8")
            config = copy.deepcopy(policy.module.config)
            config.dtype = torch.float32
            config.save_pretrained(scratch)
            staged |= _stage_all(scratch, folder, path)
    return staged


def save_tensors(tensors: dict[str, Tensor], folder: Folder, path: str) -> Staged:
    staged = folder.stage(path)
    staged.touch()
    mode = staged.stat().st_mode
    # ext4 sends a file to the disk at once if it replaces another, and most of these are deleted within seconds.
    staged.unlink()
    save_file({name: tensor.detach().cpu() for name, tensor in tensors.items()}, staged, metadata={"format": "pt"})
    # safetensors makes its files private, which would lock the rest of a team out of a shared run.
    staged.chmod(mode)
    return {path: staged}


def _whole(policy: Policy, parameter: Tensor) -> Tensor:
    if dist.get_world_size() == 1:
        return local(parameter).detach()
    return parameter.detach().to(policy.device).full_tensor()  # type: ignore[attr-defined]


def _merged(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in policy.parameters.items():
        if ".lora_" in name:
            continue
        weight = _whole(policy, parameter)
        if policy.lora and name.endswith(".base_layer.weight"):
            layer = name.removesuffix(".base_layer.weight")
            down, up = (_whole(policy, policy.parameters[f"{layer}.lora_{side}.default.weight"]) for side in "AB")
            change = up @ down * (policy.lora.lora_alpha / policy.lora.r)
            weight = weight + (change.T if policy.lora.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), weight.to(dtype)
    # Buffers that are saved with a model never change, but its file needs them.
    for name, buffer in policy.module.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in policy.module.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Folder, path: str) -> Staged:
    staged: Staged = {}
    homes: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size = total = 0

    def flush(name: str) -> None:
        staged.update(save_tensors(shard, folder, f"{path}/{name}"))
        homes.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if dist.get_rank() == 0:
            if shard and size + tensor.nbytes > SHARD_BYTES:
                flush(f"model-{len(staged) + 1:05}.safetensors")
                size = 0
            shard[name] = tensor.cpu().contiguous()
            size, total = size + tensor.nbytes, total + tensor.nbytes
    if shard:
        flush(f"model-{len(staged) + 1:05}.safetensors" if staged else "model.safetensors")
    if len(staged) > 1:
        index = staged[f"{path}/model.safetensors.index.json"] = folder.stage(f"{path}/model.safetensors.index.json")
        index.write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))
    return staged


def _write_adapter(policy: Policy, folder: Folder, path: str) -> Staged:
    tensors = {
        f"base_model.model.{n.replace('.default.', '.')}": _whole(policy, p) for n, p in policy.trainable.items()
    }
    if dist.get_rank() or policy.lora is None:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        policy.lora.save_pretrained(scratch)
        return save_tensors(tensors, folder, f"{path}/{ADAPTER}") | _stage_all(scratch, folder, path)


def _stage_all(source: str, folder: Folder, path: str) -> Staged:
    files = {f"{path}/{file.name}": file for file in sorted(Path(source).iterdir())}
    return {target: shutil.copyfile(file, folder.stage(target)) for target, file in files.items()}
