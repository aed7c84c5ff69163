"""Logprobs over a prefix tree on a GPU, where torch.compile fuses what lies between the matrix products.

Lengths are compiled as symbols, so a new length is no new compilation.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.nn.functional import linear, nll_loss

from rollout.model import attention, flex
from rollout.model.causal_lm import CausalLM
from training.trainer.activations import checkpointed
from training.trainer.heads import Finish, Head, Targets
from training.trainer.logprobs import Sequence, targets_of

# How many logits are computed at once.
CHUNK = 1 << 29


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's `forward`, compiled once with gradients and once without, whichever layer or model it is of."""
    kernel, layer = torch.compile(function, dynamic=True), getattr(function, "__self__", nn.Module())
    for part in layer.modules():
        _unwrap_hub_kernels(part)

    def forward(states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not states.requires_grad:
            states = states.detach().requires_grad_()  # As above a frozen embedding.
        with _as_one_case(layer):
            return kernel(states, *args, **kwargs)

    return forward


def _unwrap_hub_kernels(module: Any) -> None:
    """We load no kernels from the Hub. Their wrapper sets a global, which the compiler leaves set and then checks."""
    forward = type(module).forward
    if hasattr(module, "_kernel_funcs") and hasattr(forward, "__wrapped__"):
        module.forward = MethodType(forward.__wrapped__, module)


@contextmanager
def _as_one_case(module: nn.Module) -> Iterator[None]:
    """Hide from the compiler what it would compile again for, though it makes no difference."""
    # Without gradients, a trained model is like the frozen one that KL compares it with.
    trained = [] if torch.is_grad_enabled() else [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad_(False)
    try:
        with _sizes_apart():
            yield
    finally:
        for weight in trained:
            weight.requires_grad_()


def _sizes_apart() -> Any:
    """Otherwise a first length that equals another size, such as a head's width of 256, is taken always to."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def over_tree(lm: CausalLM, rows: list[Sequence], head: Head, windows: Iterable[int | None]) -> tuple[Tensor, Tensor]:
    forest = flex.in_whole_blocks(lm.forest([row.inputs for row in rows]))
    finish = head(lm, targets_of(rows, forest.paths))
    with _sizes_apart():  # For attention that is compiled by itself.
        states = attention.forest_states(lm, forest, flex.attention(forest, lm.device, windows))
    return finish(states)


def head(lm: CausalLM, targets: Targets) -> Finish:
    """For logits that are one matrix product."""
    # A single token would be a case of its own.
    chosen, temperature, ids = (tensor.expand(max(2, len(tensor))) for tensor in targets.on(lm.device))

    def logprobs_of(*chunk: Tensor) -> tuple[Tensor, Tensor]:
        with _as_one_case(output := lm.module.get_output_embeddings()):
            return _fused_head()(output.weight, *chunk)

    def finish(states: Tensor) -> tuple[Tensor, Tensor]:
        kernel = checkpointed(logprobs_of, None, lm.device)
        count = -(-len(ids) * len(lm.module.get_output_embeddings().weight) // CHUNK)
        chunks = zip(*(t.tensor_split(count) for t in (states.index_select(0, chosen), temperature, ids)), strict=True)
        # As tensors of their own: the compiler takes a view's offset for a case of its own.
        logprobs, entropy = zip(*(kernel(*map(torch.clone, chunk)) for chunk in chunks), strict=True)
        return torch.cat(logprobs)[: len(targets.ids)].clone(), torch.cat(entropy)[: len(targets.ids)].clone()

    return finish


def _head(weight: Tensor, states: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    distribution = (linear(states, weight).float() / temperature[:, None]).log_softmax(-1)
    return -nll_loss(distribution, targets, reduction="none"), -(distribution.exp() * distribution).sum(-1)


@cache
def _fused_head() -> Callable[..., Any]:
    return torch.compile(_head, dynamic=True)
