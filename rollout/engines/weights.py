"""The builtin engine's copy of the model: quick linear layers, and weights that can be replaced."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from rollout.engines.config import ADAPTER
from rollout.model import onednn

# Layers that every model with trees calls in this order, on one input.
TOGETHER = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Packed:
    """Linear layers that have one input, as one packed matrix."""

    def __init__(self, names: list[str], weights: Sequence[Tensor]) -> None:
        self.names, self._sizes = names, [len(weight) for weight in weights]
        self._outputs: list[Tensor] = []
        self.load(*weights)

    def load(self, *weights: Tensor) -> None:
        # Freed first, so that the new one takes its place.
        self._matrix = torch.empty(0)
        joined = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._matrix = onednn.packed(joined.float())

    def forward(self, index: int, bias: Tensor | None, x: Tensor) -> Tensor:
        """The output of one of the layers. The first computes them all."""
        if not index:
            joined = onednn.linear(x, self._matrix)
            self._outputs = list(joined.split_with_sizes(self._sizes, -1)) if len(self._sizes) > 1 else [joined]
        output = self._outputs.pop(0)
        return output if bias is None else output + bias


class Weights:
    """Owns the engine's parameters and adapter, and replaces them from files."""

    def __init__(self, model: Any, pack: bool) -> None:
        self._model = model.requires_grad_(False)
        self._packed = list(_pack(model)) if pack else []
        self._hooks: list[Any] = []

    def load(self, files: Sequence[str]) -> None:
        if adapters := [Path(file) for file in files if Path(file).name == ADAPTER]:
            self._load_adapter(adapters[0])
            return
        homes: dict[str, str] = {}
        for file in (file for file in files if file.endswith(".safetensors")):
            with safe_open(file, "pt") as tensors:
                homes |= dict.fromkeys(tensors.keys(), file)
        takers: list[tuple[list[str], Callable[..., Any]]] = [(packed.names, packed.load) for packed in self._packed]
        takers += [([name], parameter.copy_) for name, parameter in self._model.named_parameters()]
        if lacking := {name for names, _ in takers for name in names} - homes.keys():
            raise ValueError(f"the new weights lack {min(lacking)}")
        # A few at a time, because what has been read stays in memory for as long as the file is open.
        for start in range(0, len(takers), 32):
            with ExitStack() as stack:
                opened = cache(lambda file: stack.enter_context(safe_open(file, "pt")))
                for names, take in takers[start : start + 32]:
                    take(*(opened(homes[name]).get_tensor(name) for name in names))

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


def _pack(model: Any) -> Iterator[Packed]:
    # By the first name of each parameter: a tied head is packed from the embedding.
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for parent in model.modules():
        plain = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
        groups = [[plain.pop(name) for name in group] for group in TOGETHER if set(group) <= plain.keys()]
        for layers in groups + [[layer] for layer in plain.values()]:
            packed = Packed([names[id(layer.weight)] for layer in layers], [layer.weight for layer in layers])
            for index, layer in enumerate(layers):
                del layer.weight
                layer.forward = partial(packed.forward, index, layer.bias)  # type: ignore[method-assign]
            yield packed


def _adapt(down: Tensor, up: Tensor, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + linear(linear(inputs[0], down), up)
