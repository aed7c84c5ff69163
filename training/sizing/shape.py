"""The sizes of a model that decide its memory, read off a copy that has no weights."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from rollout.engines import LOADING
from rollout.model.loading import without_towers
from storage.errors import InputError

# How many tokens transformers' recurrent layers take at once.
_RECURRENT_CHUNK = 64


@dataclass(frozen=True)
class Layer:
    """`normed`, `inner` and `in_float32` count the numbers that a backward pass needs of each token."""

    parameters: int
    adapted: int
    """The inputs and outputs of its linear layers. An adapter has that many weights for each unit of its rank."""
    normed: int
    inner: int
    in_float32: int
    """Those of a recurrence."""
    cached: int
    """The numbers of a token's key and value. Only the builtin engine counts them for a recurrent layer too."""
    window: int | None
    recurrent: bool
    state: int
    """The numbers that a recurrence holds for a sequence, however long."""


@dataclass(frozen=True)
class Shape:
    layers: tuple[Layer, ...]
    outside: int
    """The parameters of no layer: the embeddings, the last norm and the head."""
    tied: bool
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    bare_head: bool
    """Whether the logits are one matrix product."""
    context: int

    @property
    def recurrent(self) -> bool:
        return any(layer.recurrent for layer in self.layers)

    @property
    def parameters(self) -> int:
        return self.outside + sum(layer.parameters for layer in self.layers)

    @property
    def head(self) -> int:
        return self.hidden * self.vocabulary

    def adapter(self, rank: int) -> int:
        return rank * sum(layer.adapted for layer in self.layers)


def shape_of(folder: str | Path) -> Shape:
    """The shape of the text model in `folder`, which needs only its config.json."""
    return _shape(str(folder), Path(folder, "config.json").read_bytes())


@cache
def _shape(folder: str, _contents: bytes) -> Shape:
    try:
        config = AutoConfig.from_pretrained(folder)
        is_causal = type(config) in AutoModelForCausalLM._model_mapping
        with LOADING, torch.device("meta"):
            model = (AutoModelForCausalLM if is_causal else AutoModelForImageTextToText).from_config(config)
    except Exception as error:  # The model's code can fail in any way on a config that it was not written for.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: no model can be built from the config.json of {folder}: {cause}") from None
    model, text = without_towers(model), config.get_text_config()
    stack: Any = max((part for part in model.modules() if isinstance(part, nn.ModuleList)), key=_size, default=[])
    head, heads = model.get_output_embeddings(), getattr(text, "num_attention_heads", 1)
    changes_logits = any(getattr(text, name, None) for name in ("final_logit_softcapping", "logits_scaling"))
    return Shape(
        layers=tuple(_layer(layer, number, text) for number, layer in enumerate(stack)),
        outside=_size(model) - sum(map(_size, stack)),
        tied=head.weight is model.get_input_embeddings().weight,
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        heads=heads,
        key_heads=getattr(text, "num_key_value_heads", None) or heads,
        bare_head=head.bias is None and not changes_logits,
        context=getattr(text, "max_position_embeddings", None) or 1 << 20,
    )


def _layer(layer: nn.Module, number: int, text: Any) -> Layer:
    hidden, parts = text.hidden_size, dict(layer.named_modules())
    linears = {name: _sides(part) for name, part in parts.items() if isinstance(part, nn.Linear | Conv1D)}
    # A norm of one head's width serves all the heads of its projection.
    normed = sum(
        linears.get(name.replace("_norm", "_proj"), (0, _size(part)))[1]
        for name, part in parts.items()
        if "Norm" in type(part).__name__
    )
    # Attention and the MLP each keep their input. Of a linear layer, the side that is not the residual stream is kept,
    # and the activation function's result is as wide as the widest input.
    inner = 2 * hidden + sum(outputs if inputs == hidden else inputs for inputs, outputs in linears.values())
    inner += max((inputs for inputs, _ in linears.values() if inputs != hidden), default=0)
    for experts in (part for name, part in parts.items() if name.endswith("experts") and hasattr(part, "down_proj")):
        if isinstance(experts.down_proj, nn.Parameter):
            # Each expert that a token chooses gets a copy of it, keeps what an MLP does, and returns a copy.
            chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", 1)
            inner += chosen * (2 * hidden + 4 * experts.down_proj[0].numel() // hidden)
    kind = (getattr(text, "layer_types", None) or {number: None})[number]
    attends = kind in (None, "full_attention", "sliding_attention", "chunked_attention")
    own = (getattr(text, "per_layer_config", None) or {number: text})[number]
    in_float32, state = (0, 0) if attends else _recurrence(text)
    return Layer(
        parameters=_size(layer),
        adapted=sum(map(sum, linears.values())),
        normed=normed,
        inner=inner,
        in_float32=in_float32,
        cached=_key_and_value(own),
        window=getattr(text, "sliding_window", None) if kind in (None, "sliding_attention") else None,
        recurrent=not attends,
        state=state,
    )


def _key_and_value(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * (getattr(config, "num_key_value_heads", None) or heads) * width


def _recurrence(text: Any) -> tuple[int, int]:
    """What a gated delta rule keeps of each token, and the size of its state. Other recurrences keep less."""
    heads = getattr(text, "linear_num_value_heads", 0)
    key, value = (getattr(text, f"linear_{name}_head_dim", 0) for name in ("key", "value"))
    # Ten forms of a token's query and key, four of its value, five of its scores within a chunk, and a state a chunk.
    return heads * (10 * key + 4 * value + 5 * _RECURRENT_CHUNK + key * value // _RECURRENT_CHUNK), heads * key * value


def _sides(linear: Any) -> tuple[int, int]:
    """How many inputs and outputs."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
