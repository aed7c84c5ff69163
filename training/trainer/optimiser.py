"""AdamW over this rank's shards, and checkpoints of both that any number of ranks can load."""

import json
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor
from torch.optim.adamw import adamw

from storage.errors import InputError
from storage.events import Saved
from storage.folder import Folder
from training.algorithms.presets import Objective
from training.trainer.policy import local, rows_of

INDEX = "checkpoint.json"
EPSILON = 1e-8


class Optimiser:
    """Works on plain local tensors: they are all that a rank updates or saves, and much cheaper than DTensors."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device, shards: int) -> None:
        """The first `shards` ranks hold the parameters between them. Any others are replicas of those."""
        self._parameters, self._device, self._shards = parameters, device, shards
        # Made now, not among the first step's activations, whose place in the heap they would break up.
        self._moments = {f"{k}/{n}": torch.zeros_like(local(p)) for n, p in parameters.items() for k in "mv"}
        self.updates = 0

    @torch.no_grad()
    def step(self, lr: float, objective: Objective) -> float:
        """Use and clear the gradients, and return their norm. If that is not finite, nothing changes."""
        shards = {name: local(p) for name, p in self._parameters.items() if p.grad is not None}
        names = [name for name, shard in shards.items() if shard.numel()]
        gradients = [local(self._parameters[name].grad) for name in names]  # type: ignore[arg-type]
        flat = [gradient.reshape(-1) for gradient in gradients]
        squares = torch.stack([torch.dot(g, g) for g in flat] or [torch.zeros(())]).double().sum().to(self._device)
        # One replica's sum is everybody's, so that all of them clip alike.
        dist.all_reduce(squares if dist.get_rank() < self._shards else squares.zero_())
        norm = squares.sqrt().item()
        if math.isfinite(norm):
            excess = max(1.0, (norm + 1e-6) / objective.max_grad_norm) if objective.max_grad_norm else 1.0
            first, second = ([self._moments[f"{kind}/{name}"] for name in names] for kind in "mv")
            place = gradients[0].device if gradients else self._device
            adamw(
                [shards[name] for name in names],
                gradients,
                first,
                second,
                [],
                list(torch.full((len(names),), float(self.updates), device=place)),
                fused=True,
                grad_scale=torch.tensor(excess, device=place) if excess > 1 else None,
                amsgrad=False,
                beta1=objective.betas[0],
                beta2=objective.betas[1],
                lr=lr,
                weight_decay=objective.weight_decay,
                eps=EPSILON,
                maximize=False,
            )
            self.updates += 1
        self.clear()
        return norm

    def clear(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def shards(self) -> dict[str, Tensor]:
        """This rank's rows of each weight (w/NAME) and of its two moments (m/NAME, v/NAME)."""
        return {f"w/{name}": local(parameter) for name, parameter in self._parameters.items()} | self._moments

    def index(self) -> bytes:
        shapes = {name: list(parameter.shape) for name, parameter in self._parameters.items()}
        return json.dumps({"ranks": self._shards, "updates": self.updates, "shapes": shapes}).encode()

    def load(self, folder: Folder, saved: Saved) -> None:
        """Read only the files that hold this rank's rows. They are all checked before anything changes."""
        files = {file.path.rpartition("/")[2]: file for file in saved.files}
        index = json.loads(folder.read(files[INDEX]))
        if experts := [name for name in index["shapes"] if ".experts." in name and name not in self._parameters]:
            raise InputError(
                f"this run's adapter has {experts[0]}, and adapters on experts could never be sampled or exported. "
                "Start a new run, and give it this one's rollouts with replay.sources"
            )
        pieces: dict[str, list[tuple[int, slice, slice]]] = {}
        for name, (size, *_) in index["shapes"].items():
            own = rows_of(size, dist.get_rank() % self._shards, self._shards)
            pieces[name] = []
            for rank in range(index["ranks"]):
                theirs = rows_of(size, rank, index["ranks"])
                if both := range(max(own.start, theirs.start), min(own.stop, theirs.stop)):
                    here, there = (slice(both.start - rows.start, both.stop - rows.start) for rows in (own, theirs))
                    pieces[name].append((rank, here, there))
        needed = {rank: files[shard_name(rank)] for found in pieces.values() for rank, _, _ in found}
        with folder.local([file.path for file in needed.values()]) as copies:
            for file, copy in zip(needed.values(), copies, strict=True):
                folder.verify(file, copy)
            self.updates, paths = index["updates"], dict(zip(needed, copies, strict=True))
            for key, shard in self.shards().items():
                for rank, here, there in pieces[key.partition("/")[2]]:
                    # Opened for each tensor, because what has been read stays in memory until the file is closed.
                    with safe_open(paths[rank], "pt") as tensors:
                        shard.detach()[here] = tensors.get_tensor(key)[there]


def shard_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"
