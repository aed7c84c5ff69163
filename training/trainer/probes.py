"""Dumps of the activations and gradients of named modules."""

import contextvars
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from storage.dumps.recorder import dump
from storage.errors import InputError, nearest

# What LoRA puts before every name of the model that it wraps.
_WRAPPER = "base_model.model."


def check_names(model: nn.Module, names: list[str]) -> None:
    """Raise InputError for a pattern that matches no module."""
    for pattern in names:
        if not _select(model, [pattern]):
            known = _select(model, ["*"])
            raise InputError(f"track.tensors: the model has no module {pattern!r}; {nearest(pattern, known)}")


@contextmanager
def probe(model: nn.Module, names: list[str]) -> Iterator[None]:
    """Dump `MODULE.output` at each forward pass, and `MODULE.output_grad` at each backward pass."""
    # On a GPU the backward pass runs on autograd's thread, which lacks this one's tags.
    context = contextvars.copy_context()

    def keep(name: str, tensor: Tensor) -> None:
        context.copy().run(dump, name, tensor)

    def on_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        for index, tensor in enumerate(tensors):
            own = f"{name}.{index}" if index else name
            # Gradient checkpointing runs the forward pass again within the backward one.
            if torch._C._current_graph_task_id() == -1:
                keep(f"{own}.output", tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(keep, f"{own}.output_grad"))

    with ExitStack() as hooks:
        for name, module in _select(model, names).items():
            hooks.enter_context(module.register_forward_hook(partial(on_output, name)))
        yield


def dump_gradients(model: nn.Module, names: list[str]) -> None:
    """Dump `PARAMETER.grad` once for each parameter in the modules. Of a sharded one, it is this rank's shard."""
    chosen = {id(parameter) for module in _select(model, names).values() for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if id(parameter) in chosen and parameter.grad is not None:
            dump(f"{name.removeprefix(_WRAPPER)}.grad", parameter.grad)


def _select(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    modules = {name.removeprefix(_WRAPPER): module for name, module in model.named_modules()}
    return {name: module for name, module in modules.items() if name and any(fnmatchcase(name, p) for p in patterns)}
