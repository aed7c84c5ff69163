"""Which model families can be run as prefix trees. Any other is run as padded rows."""

from typing import Any

# Tokens meet only in plain causal attention, and logits are a bare linear map. Each of these is tested for exactness.
TREE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo2", "gemma", "gpt2")


def why_no_tree(config: Any) -> str | None:
    """Why a prefix tree would not be exact for this model, or None if it is."""
    layers = getattr(config, "layer_types", None)
    if "sliding_attention" in layers if layers else getattr(config, "sliding_window", None):
        return "it has sliding-window attention"
    if config.model_type not in TREE_MODELS:
        return f"trees are not known to be exact for {config.model_type}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    return None
