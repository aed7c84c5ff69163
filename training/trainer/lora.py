"""A LoRA adapter on a model's linear layers."""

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


def is_adapter(name: str) -> bool:
    return "lora_A." in name or "lora_B." in name


def unadapted(name: str) -> str:
    """The name that a parameter had before its layer was adapted."""
    return name.replace(".base_layer.", ".")


def factors(name: str) -> list[str]:
    """The names of the two halves of the adapter that the weight `name` would have."""
    return [f"{name.removesuffix('.weight')}.lora_{side}.default.weight" for side in "AB"]


def merged(weight: Tensor, down: Tensor, up: Tensor, config: Any) -> Tensor:
    """An adapted layer's weight, as it would be with no adapter beside it."""
    change = up @ down * (config.lora_alpha / config.r)
    return weight.to(change.device) + (change.T if config.fan_in_fan_out else change)
