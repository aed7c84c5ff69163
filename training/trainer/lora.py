"""A LoRA adapter on a model's linear layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollout.records import derive_seed
from training.trainer.messages import PolicySetup


def add_adapter(module: Any, setup: PolicySetup) -> Any:
    """Freeze `module`, adapt every linear layer but the head, and return peft's config.

    Routed experts are not linear layers but one tensor for all, and stay as they are.
    """
    import peft

    head = module.get_output_embeddings()
    layers = {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
    config = peft.LoraConfig(
        r=setup.lora_rank,
        lora_alpha=2 * setup.lora_rank,
        target_modules=list(layers),
        task_type="CAUSAL_LM",
        base_model_name_or_path=setup.model,
        revision=setup.revision,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(setup.seed, "lora"))
        peft.inject_adapter_in_model(config, module)
    return module.eval().peft_config["default"]


def merged(name: str, whole: Callable[[str], Tensor], config: Any) -> Tensor:
    """The tensor `name` of an adapted layer, as it would be with no adapter beside it."""
    layer, _, kind = name.rpartition(".")
    tensor = whole(f"{layer}.base_layer.{kind}")
    if kind != "weight":
        return tensor
    down, up = (whole(f"{layer}.lora_{side}.default.weight") for side in "AB")
    change = up @ down * (config.lora_alpha / config.r)
    return tensor + (change.T if config.fan_in_fan_out else change)
