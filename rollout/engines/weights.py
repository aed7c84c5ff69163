"""The builtin engine's copy of the model: quick linear layers, and weights that can be replaced."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from rollout.engines.config import ADAPTER


class PackedLinear(nn.Module):
    """A linear layer in oneDNN's own layout, which is about twice as quick at a decoding batch's size."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias = plain.bias
        self.load(plain.weight)

    def load(self, weight: Tensor) -> None:
        # Freed first, so that the new one takes its place.
        self.packed = None
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().float(), 32)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class Weights:
    def __init__(self, model: Any, pack: bool) -> None:
        self._model = model.requires_grad_(False)
        # By the first name of each parameter: a tied head is packed from the embedding.
        self._packed: dict[str, PackedLinear] = {}
        self._hooks: list[Any] = []
        if pack:
            names = {id(parameter): name for name, parameter in model.named_parameters()}
            for path in [path for path, module in model.named_modules() if type(module) is nn.Linear]:
                plain = model.get_submodule(path)
                self._packed[names[id(plain.weight)]] = packed = PackedLinear(plain)
                model.set_submodule(path, packed)

    def load(self, files: Sequence[str]) -> None:
        if adapters := [Path(file) for file in files if Path(file).name == ADAPTER]:
            self._load_adapter(adapters[0])
            return
        parameters = dict(self._model.named_parameters())
        stale = parameters.keys() | self._packed.keys()
        for file in (file for file in files if file.endswith(".safetensors")):
            with safe_open(file, "pt") as tensors:
                names = sorted(stale & set(tensors.keys()))
            stale -= set(names)
            # A few at a time, because what has been read stays in memory for as long as the file is open.
            for start in range(0, len(names), 16):
                with safe_open(file, "pt") as tensors:
                    for name in names[start : start + 16]:
                        if name in parameters:
                            parameters[name].copy_(tensors.get_tensor(name))
                        if name in self._packed:
                            self._packed[name].load(tensors.get_tensor(name))
        if stale:
            raise ValueError(f"the new weights lack {min(stale)}")

    def _load_adapter(self, file: Path) -> None:
        """The adapter runs beside its layer. Merged into bf16 weights, most of a small update would round away."""
        settings = json.loads(file.with_name("adapter_config.json").read_bytes())
        like = self._model.get_input_embeddings().weight
        tensors = {name: tensor.to(like, copy=True) for name, tensor in load_file(file).items()}
        while self._hooks:
            self._hooks.pop().remove()
        for name in (name for name in tensors if name.endswith(".lora_A.weight")):
            layer = self._model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            up = tensors[name.replace("lora_A", "lora_B")] * (settings["lora_alpha"] / settings["r"])
            self._hooks.append(layer.register_forward_hook(partial(_adapt, tensors[name], up)))


def _adapt(down: Tensor, up: Tensor, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + linear(linear(inputs[0], down), up)
