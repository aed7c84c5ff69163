"""A Hugging Face model, sharded by FSDP2, that gives logprobs for stored rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from rollout.model import attention, products
from rollout.model.capabilities import why_no_tree
from rollout.model.loading import compute_dtype, load_model
from rollout.records import derive_seed
from training.trainer import compiled
from training.trainer.activations import checkpointed
from training.trainer.logprobs import Sequence, over_padded_rows, over_tree
from training.trainer.messages import PolicySetup


class Policy:
    """Master weights are float32. Each layer is widened and sharded in turn, so no rank holds the whole model."""

    def __init__(self, folder: str, setup: PolicySetup, mesh: DeviceMesh, device: torch.device) -> None:
        self.folder, self.setup, self.device = folder, setup, device
        self.dtype = compute_dtype(setup.dtype, device)
        self.module = module = load_model(folder, "auto")
        self.why_no_tree = why_no_tree(module.config)
        self.lora = _add_lora(module, setup) if setup.lora_rank else None
        if products.by_onednn(device, self.dtype):
            products.use_in_linear_layers(module)
        on_gpu = device.type == "cuda"
        options: dict[str, Any] = {"mesh": mesh}
        if self.dtype != torch.float32:
            # Rotary tables are layers' inputs, and the model has already chosen their precision.
            options["mp_policy"] = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        if setup.cpu_offload and on_gpu:
            options["offload_policy"] = CPUOffloadPolicy()
        if mesh.size() == 1 and not on_gpu and self.dtype == torch.float32:
            # With nothing to gather, reduce or cast, FSDP would only copy every weight and gradient to and fro.
            options["ignored_params"] = set(module.parameters())
        for layer in max((m for m in module.modules() if isinstance(m, nn.ModuleList)), key=_size, default=[]):
            if on_gpu and setup.compile and not self.why_no_tree:
                layer.forward = compiled.fused(layer.forward)
            layer.forward = checkpointed(layer.forward, setup.activation_checkpointing, device)
            fully_shard(_widened(layer), **options)
        # Embeddings and head stay in one group, so that tied ones stay tied.
        fully_shard(_widened(module), **options)
        method = over_padded_rows if self.why_no_tree else compiled.over_tree if on_gpu else over_tree
        module.logprobs = partial(method, module, device=device)
        register_fsdp_forward_method(module, "logprobs")
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.trainable = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def logprobs(self, rows: list[Sequence]) -> tuple[Tensor, Tensor]:
        """The logprob and the entropy at each sampled token. Every rank must call this equally often."""
        return self.module.logprobs(rows)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Outside this, `module` is an ordinary model. Backward passes belong inside: they may run layers again."""
        config, plain = self.module.config, self.module.config._attn_implementation
        config._attn_implementation = plain if self.why_no_tree else attention.IMPLEMENTATION
        # After a forward pass with no backward, FSDP keeps a gathered copy, which an update would leave stale.
        self.module.reshard()
        try:
            yield
        finally:
            config._attn_implementation = plain
        self.module.reshard()

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        layers = [layer for layer in self.module.modules() if hasattr(layer, "lora_A")]
        for layer in layers:
            layer.set_scale("default", 0)
        try:
            yield
        finally:
            for layer in layers:
                layer.set_scale("default", 1)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a parameter or of its gradient."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _widened(module: nn.Module) -> Any:
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            # A copy even of float32, which is otherwise still mapped from the model's file.
            parameter.data = parameter.data.to(torch.float32, copy=True)
    return module


def _add_lora(module: Any, setup: PolicySetup) -> Any:
    import peft

    lora = peft.LoraConfig(
        r=setup.lora_rank,
        lora_alpha=2 * setup.lora_rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
        base_model_name_or_path=setup.model,
        fan_in_fan_out=module.config.model_type == "gpt2",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(setup.seed, "lora"))
        peft.inject_adapter_in_model(lora, module)
    return module.eval().peft_config["default"]
