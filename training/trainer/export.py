"""Whole weights as safetensors files, gathered a layer at a time. Every rank takes part, and rank 0 writes."""

import copy
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollout.engines import probe
from storage.folder import Folder
from storage.models import ADAPTER, INDEX, companions
from training.trainer import lora
from training.trainer.policy import Policy, local

SHARD_BYTES = 2 << 30

Staged = dict[str, Path]
"""Local files, by the paths that they are to have in the run."""


def write_probe(policy: Policy, folder: Folder, path: str, token_ids: list[int]) -> Staged:
    found = probe.Probe(
        token_ids=token_ids, logprobs=policy.score(token_ids), dtype=str(policy.dtype).removeprefix("torch.")
    )
    if dist.get_rank():
        return {}
    staged = folder.stage(target := f"{path}/{probe.FILE}")
    folder.retrying(staged.write_text, found.model_dump_json())
    return {target: staged}


def write_for_generators(policy: Policy, folder: Folder, path: str) -> Staged:
    if policy.lora:
        return write_adapter(policy, folder, path)
    return _write_shards(_trained(policy, policy.dtype), folder, path)


def write_model(policy: Policy, folder: Folder, path: str) -> Staged:
    """The starting model's folder with the master weights in it. An adapter is merged, and kept too."""
    staged = _write_shards(
        itertools.chain(_trained(policy, torch.float32, tied=True), _untrained(policy)), folder, path
    )
    if policy.lora:
        staged |= write_adapter(policy, folder, f"{path}/adapter")
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as scratch:
            for file in companions(Path(policy.folder)):
                shutil.copyfile(file, Path(scratch, file.name))
            if policy.setup.chat_template:
                Path(scratch, "chat_template.jinja").write_text(policy.setup.chat_template, encoding="utf-8")
            config = Path(scratch, "config.json")
            config.write_text(
                json.dumps(json.loads(config.read_bytes(), object_hook=_in_float32) | {"dtype": "float32"}, indent=2)
            )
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


def _whole(policy: Policy, name: str) -> Tensor:
    if name not in policy.parameters:
        return lora.merged(name, partial(_whole, policy), policy.lora)
    if dist.get_world_size() == 1:
        return local(policy.parameters[name]).detach()
    return policy.parameters[name].detach().to(policy.device).full_tensor()  # type: ignore[attr-defined]


def _trained(policy: Policy, dtype: torch.dtype, tied: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The text weights, under the checkpoint's names. With `tied`, a weight that it holds twice comes twice."""
    names, buffers = policy.names, dict(policy.module.named_buffers())
    for part in names.parts:
        own = {name: buffers[name] if name in buffers else _whole(policy, name).to(dtype) for name in part.own}
        for name, tensor in names.to_stored(part, own).items():
            yield name, tensor
            yield from ((second, tensor.clone()) for second, first in names.tied.items() if tied and first == name)


def _untrained(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """What else the checkpoint holds, such as a vision tower or a head that drafts tokens."""
    names = policy.names
    trained = {name for part in names.parts for name in part.stored} | names.tied.keys()
    for name, file in names.source.items():
        if name not in trained and dist.get_rank() == 0:
            with safe_open(file, "pt") as tensors:
                yield name, tensors.get_tensor(name)


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    return config | {key: "float32" for key in ("dtype", "torch_dtype") if config.get(key)}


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
        index = staged[f"{path}/{INDEX}"] = folder.stage(f"{path}/{INDEX}")
        index.write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))
    return staged


def write_adapter(policy: Policy, folder: Folder, path: str) -> Staged:
    named = {policy.names.adapter_name(name): _whole(policy, name) for name in policy.trainable}
    if dist.get_rank() or policy.lora is None:
        return {}
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in named.items()}
    config = copy.copy(policy.lora)
    # In full, because a vision tower has layers with the same last names.
    config.target_modules = sorted({name.partition(".lora_")[0] for name in named})
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        return save_tensors(tensors, folder, f"{path}/{ADAPTER}") | _stage_all(scratch, folder, path)


def _stage_all(source: str, folder: Folder, path: str) -> Staged:
    files = {f"{path}/{file.name}": file for file in sorted(Path(source).iterdir())}
    return {target: shutil.copyfile(file, folder.stage(target)) for target, file in files.items()}
