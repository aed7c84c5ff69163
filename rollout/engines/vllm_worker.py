"""What runs inside vLLM's workers: loading weights, and seeing that each has arrived. vLLM itself only logs that."""

import re
from collections.abc import Iterator
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe import layer as experts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.glm4 import Glm4ForCausalLM
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from rollout.model.names import homes
from storage.models import weight_files

_OF_A_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|connector|multi_modal_projector)\.")
# GLM-4 has one layer for both, and vLLM would want an adapter for each.
Glm4ForCausalLM.packed_modules_mapping["gate_up_proj"] = ["gate_up_proj"]
if current_platform.is_cpu():
    # With any adapter, vLLM would give experts a kernel that only a GPU has. Ours never adapt them.
    experts.FusedMoEConfig = lambda **settings: FusedMoEConfig(**settings | {"is_lora_enabled": False})


class WorkerExtension:
    """vLLM mixes this into each of its workers, one for each tensor-parallel rank. A check returns what is wrong."""

    def rollbook_load(self: Any, files: list[str]) -> str | None:
        model, loaded = self.get_model(), set[str]()
        load = model.load_weights

        def recording(weights: Any) -> Any:
            loaded.update(names := load(weights))
            return names

        tensors, images = _tensors(files), self.model_config.multimodal_config
        if images and not images.language_model_only:
            # A frozen tower is not published, and a reload must bring every weight.
            given = homes([Path(file) for file in files if file.endswith(".safetensors")])
            start = _tensors(list(map(str, weight_files(Path(self.model_config.model)))))
            tensors = chain(tensors, (pair for pair in start if pair[0] not in given and _OF_A_TOWER.search(pair[0])))
        if self.model_config.hf_config.model_type == "gpt_oss":
            # In a reload, vLLM would report its sinks and its stacks of experts as loaded, and drop them.
            load((name, tensor) for name, tensor in _tensors(files) if name.endswith(".sinks"))
            tensors = _expert_by_expert(tensors)
        with mock.patch.object(model, "load_weights", recording):
            self.reload_weights(weights_iterator=tensors)
        if current_platform.is_cpu():
            _pack_again(model)
        wanted = {_plain(name) for name, _ in model.named_parameters()}
        lacking = wanted - set(map(_plain, loaded))
        return f"the new weights lack {min(lacking)}, as vLLM calls it" if lacking else None

    def rollbook_check_adapter(self: Any, number: int) -> str | None:
        manager = self.model_runner.lora_manager._adapter_manager
        unused = manager.get_adapter(number).loras.keys() - manager.modules.keys()
        return f"vLLM has no layer for the adapter's {min(unused)}" if unused else None

    def rollbook_capacity(self: Any, length: int) -> int:
        """vLLM's own figure is for its longest context, and windows and recurrent layers are not in proportion."""
        config = copy(self.vllm_config)
        config.model_config = copy(config.model_config)
        config.model_config.max_model_len = length
        return int(get_max_concurrency_for_kv_cache_config(config, self.model_runner.kv_cache_config))


def _tensors(files: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Mapped, not read. In order of name, because vLLM holds q, k and v, say, until it has all three."""
    for file in sorted(file for file in files if file.endswith(".safetensors")):
        with safe_open(file, "pt") as tensors:
            yield from ((name, tensors.get_tensor(name)) for name in sorted(tensors.keys()))


def _expert_by_expert(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        if ".experts." in name:
            yield from ((name.replace(".experts.", f".experts.{n}."), expert) for n, expert in enumerate(tensor))
        else:
            yield name, tensor


def _pack_again(model: Any) -> None:
    """On a CPU, vLLM packs experts at the first load only, and a tied head has no weights of its own in the files."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)
        elif hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")
