"""Whether prefix trees are exact for a model. The model itself is tried, so no family needs naming."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.model import attention
from rollout.model.causal_lm import CausalLM
from rollout.model.forest import Forest

# Two rows that part after two tokens. In the forest, the second's tokens are far from their own positions.
_ROWS = np.array([[2, 3, *range(4, 12)], [2, 3, *range(12, 20)]])
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_RELEASED_TREES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo2", "gemma", "gpt2")


@dataclass(frozen=True)
class Trees:
    why_not: str | None
    """Why the model needs plain rows, if it does."""
    windows: frozenset[int | None] = frozenset()
    """The sliding windows of its layers. None stands for full attention."""


@torch.no_grad()
def try_trees(lm: CausalLM) -> Trees:
    """Compare a small forest with its plain rows, and see what each layer asks of its attention."""
    config = lm.module.config.get_text_config()
    if others := other_layers(config):
        return Trees(f"it has {min(others)} layers")
    expected = lm.states(torch.as_tensor(_ROWS, device=lm.device))[1, 2:].float()
    forest, asked = Forest.of(list(_ROWS)), list[attention.Scores]()
    blocks = attention.in_blocks(forest, lm.device)

    def attend(query: Tensor, key: Tensor, value: Tensor, scores: attention.Scores) -> Tensor:
        asked.append(scores)
        return blocks(query, key, value, scores)

    try:
        with attention.in_place(lm.module):
            states = attention.forest_states(lm, forest, attend)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model's code can fail in any way on what it was not written for.
        return Trees(f"its attention cannot be replaced ({str(error)[:100]})")
    if len(asked) < config.num_hidden_layers:
        return Trees("its tokens meet outside transformers' attention interface")
    # Rows as short as these would not show a window that only the mask knows of.
    if _slides(config) and not any(scores.window for scores in asked):
        return Trees("its layers do not say what their sliding window is")
    errors = (states[forest.paths[1][2:]] - expected).norm(dim=-1) / expected.norm(dim=-1)
    # The median, since rounding can send a token to another expert.
    if not errors.median() < _TOLERANCE[lm.module.get_input_embeddings().weight.dtype]:
        return Trees("a tree does not give the hidden states of its rows")
    return Trees(None, frozenset(scores.window for scores in asked))


def other_layers(config: Any) -> set[str]:
    """The kinds of layer in which tokens meet by something other than attention, such as a recurrence."""
    return set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}


def had_trees_in_format_1(config: Any) -> bool:
    """Whether a step whose outcome names no packing was taken on trees."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return config.model_type in _RELEASED_TREES and not _slides(config) and rope not in ("dynamic", "longrope")


def _slides(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None)
    return "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
