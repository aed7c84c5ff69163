"""Whole weights as safetensors files. The ranks gather a layer at a time, and each writes its share of the files."""

import copy
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.model.names import Part
from rollout.model.tensor_file import TensorFile
from storage.folder import Folder
from storage.models import ADAPTER, INDEX, companions
from training.trainer import lora
from training.trainer.policy import Policy
from training.trainer.shards import whole

SHARD_BYTES = 2 << 30

Staged = dict[str, Path]
"""Local files, by the paths that they are to have in the run."""
Tensors = dict[str, Tensor]


class _Piece(NamedTuple):
    """Stored tensors that are made together, and lie in one file."""

    like: Tensors
    gather: Callable[[], Tensors]
    """Every rank calls this."""
    finish: Callable[[Tensors], Tensors]
    """Only the rank that writes them calls this, on what was gathered."""


def write_model(policy: Policy, folder: Folder, path: str) -> Staged:
    """The starting model's folder with the master weights in it. An adapter is merged, and kept too."""
    pieces = [_trained(policy, part) for part in policy.names.parts] + _untrained(policy)
    staged = _write_weights(pieces, folder, path)
    if policy.lora:
        staged |= write_adapter(policy, folder, f"{path}/adapter")
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as scratch:
            for file in companions(Path(policy.folder)):
                shutil.copyfile(file, Path(scratch, file.name))
            if policy.setup.chat_template:
                Path(scratch, "chat_template.jinja").write_text(policy.setup.chat_template, encoding="utf-8")
            config = Path(scratch, "config.json")
            config.write_text(with_dtype(config.read_bytes(), "float32"))
            staged |= _stage_all(scratch, folder, path)
    return staged


def save_tensors(tensors: Mapping[str, Tensor], folder: Folder, path: str) -> Staged:
    """Only a piece of one tensor at a time passes through host memory."""
    file = TensorFile(folder.stage(path), tensors)
    folder.retrying(file.create)
    for name, tensor in tensors.items():
        folder.retrying(file.write, name, tensor)
    return {path: file.path}


def _trained(policy: Policy, part: Part) -> _Piece:
    """A part of the text weights, in float32. A weight that the checkpoint holds twice comes twice."""
    names, buffers = policy.names, dict(policy.module.named_buffers())

    def widened(own: Tensors) -> Tensors:
        return {name: tensor if name in buffers else tensor.float() for name, tensor in own.items()}

    def stored(own: Tensors) -> Tensors:
        tensors = names.to_stored(part, own)
        return tensors | {second: tensors[first] for second, first in names.tied.items() if first in tensors}

    def gather() -> Tensors:
        wanted = [half for name in part.own for half in lora.factors(name)] if policy.lora else part.own
        return {name: whole(policy, name, torch.float32) for name in wanted if name in policy.parameters}

    def finish(gathered: Tensors) -> Tensors:
        if not policy.lora:
            return stored({name: buffers[name] if name in buffers else gathered[name] for name in part.own})
        # From the folder, because the frozen copy may have been rounded to the compute type.
        own = widened(names.read(part))
        for name, (down, up) in zip(part.own, map(lora.factors, part.own), strict=True):
            if down in gathered:
                own[name] = lora.merged(own[name], gathered[down], gathered[up], policy.lora)
        return stored(own)

    return _Piece(stored(widened(part.like)), gather, finish)


def _untrained(policy: Policy) -> list[_Piece]:
    """What else the checkpoint holds, such as a vision tower or a head that drafts tokens."""
    names = policy.names
    trained = {name for part in names.parts for name in part.stored} | names.tied.keys()

    def read(name: str, _: Tensors) -> Tensors:
        return names.stored([name])

    others = names.stored(name for name in names.source if name not in trained)
    return [_Piece({name: mapped.to("meta")}, dict, partial(read, name)) for name, mapped in others.items()]


def with_dtype(config: bytes, dtype: str) -> str:
    """The text of a config.json, in which the model and each of its parts have `dtype`."""

    def changed(part: dict[str, Any]) -> dict[str, Any]:
        return part | {key: dtype for key in ("dtype", "torch_dtype") if part.get(key)}

    return json.dumps(json.loads(config, object_hook=changed) | {"dtype": dtype}, indent=2)


def _write_weights(pieces: list[_Piece], folder: Folder, path: str) -> Staged:
    rank, ranks, files = dist.get_rank(), dist.get_world_size(), _into_files(pieces)
    opened: dict[str, TensorFile] = {}
    for name in list(files)[rank::ranks]:
        like = {key: tensor for piece in files[name] for key, tensor in piece.like.items()}
        opened[name] = TensorFile(folder.stage(f"{path}/{name}"), like)
        folder.retrying(opened[name].create)
    queues = [[(name, piece) for name in list(files)[n::ranks] for piece in files[name]] for n in range(ranks)]
    # A piece is gathered for every rank before any writes, so that they all write at once.
    for jobs in zip_longest(*queues):
        own: Tensors = {}
        for writer, job in enumerate(jobs):
            if job and writer == rank:
                own = job[1].gather()
            elif job:
                job[1].gather()
        if jobs[rank]:
            name, piece = jobs[rank]
            for key, tensor in piece.finish(own).items():
                folder.retrying(opened[name].write, key, tensor)
    staged = {f"{path}/{name}": file.path for name, file in opened.items()}
    if len(files) > 1 and rank == 0:
        homes = {key: name for name, inside in files.items() for piece in inside for key in piece.like}
        index = {"metadata": {"total_size": sum(map(_size, pieces))}, "weight_map": homes}
        staged[f"{path}/{INDEX}"] = folder.stage(f"{path}/{INDEX}")
        folder.retrying(staged[f"{path}/{INDEX}"].write_text, json.dumps(index))
    return staged


def _into_files(pieces: list[_Piece]) -> dict[str, list[_Piece]]:
    files: list[list[_Piece]] = []
    size = 0
    for piece in pieces:
        if not files or size + _size(piece) > SHARD_BYTES:
            files.append([])
            size = 0
        files[-1].append(piece)
        size += _size(piece)
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05}.safetensors": inside for number, inside in enumerate(files, 1)}


def _size(piece: _Piece) -> int:
    return sum(tensor.nbytes for tensor in piece.like.values())


def write_adapter(policy: Policy, folder: Folder, path: str) -> Staged:
    named = {policy.names.adapter_name(name): whole(policy, name, torch.float32) for name in policy.trainable}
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
