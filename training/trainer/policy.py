"""A Hugging Face model, sharded by FSDP2, that gives logprobs for stored rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from dataflow.collector import trim_heap
from rollout.model import attention, products
from rollout.model.capabilities import had_trees_in_format_1, try_trees
from rollout.model.causal_lm import CausalLM
from rollout.model.loading import compute_dtype, load_for, text_model, without_towers
from rollout.model.names import Names
from rollout.model.vision import sight_of, tower_parameters
from training.trainer import compiled, heads, logprobs, lora
from training.trainer.activations import checkpointed
from training.trainer.logprobs import Sequence
from training.trainer.messages import PolicySetup

T = TypeVar("T")


class Policy:
    """Trained weights are float32, and frozen ones have the compute type. A rank only ever reads its own rows."""

    def __init__(
        self, folder: str, setup: PolicySetup, mesh: DeviceMesh, device: torch.device, frozen: bool = False
    ) -> None:
        """`mesh` is [shards], or [replicas, shards]."""
        self.folder, self.setup, self.device, self.mesh = folder, setup, device, mesh
        self.shard, self.shards = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
        self.dtype = compute_dtype(setup.dtype, device)
        self.module = module = load_for(folder, None, setup.vision == "trained")
        if frozen:
            module.requires_grad_(False)
        self.names = Names(module, folder)
        # Before the towers go: a seed gives the first weights that it gave when they were adapted too.
        self.lora = lora.add_adapter(module, setup) if setup.lora_rank else None
        without_towers(module)
        self._scales = {m: float(m.embed_scale) for m in module.modules() if hasattr(m, "scalar_embed_scale")}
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
        text = text_model(module.base_model) or module
        layers: Any = max((m for m in text.modules() if isinstance(m, nn.ModuleList)), key=_size, default=[])
        for layer in layers:
            fully_shard(self._allocated(layer), **options)
            if self.shards > 1:
                trim_heap()  # The whole layer's room has been freed, and on huge pages much of it was resident.
        # Embeddings and head stay in one group, so that tied ones stay tied.
        fully_shard(self._allocated(module), **options)
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.trainable = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self._read_weights()
        # Whatever uses those two must do so within a call of this, for which FSDP gathers them.
        module.gathered = lambda work: work()
        register_fsdp_forward_method(module, "gathered")
        sight = partial(sight_of, module, folder, setup.image_args, self.dtype, device)
        with ExitStack() as hooks:
            # What FSDP sets up at a layer's first gather splits the heap's free blocks, so the next cannot use them.
            for layer in layers if self.shards > 1 and not on_gpu else []:
                hooks.enter_context(layer.register_forward_hook(lambda *_: trim_heap()))
            self._lm = self._observe(lambda: CausalLM(module, device, sight))
            self.trees = self._observe(lambda: try_trees(self._lm))
        for layer in layers:
            if on_gpu and setup.compile and not self.trees.why_not:
                layer.forward = compiled.fused(layer.forward)
            layer.forward = checkpointed(layer.forward, setup.activation_checkpointing, device)
        self.pack_as("trees")

    def rows(self, size: int) -> range:
        """Those that this rank holds, of a parameter with `size` rows."""
        return rows_of(size, self.shard, self.shards)

    def pack_as(self, packing: str | None) -> None:
        """Compute from now on as `Execution.packing` says, if the model allows."""
        lm, on_gpu = self._lm, self.device.type == "cuda"
        # A GPU repeats no step to the bit, so it has no use for the older way.
        whole_logits = packing is None and not on_gpu and not had_trees_in_format_1(self.module.config)
        for embedding, rounded in self._scales.items():
            # transformers has rounded Gemma's scale to the checkpoint's type, and the older way left it so.
            embedding.embed_scale = torch.tensor(
                embedding.scalar_embed_scale if packing else rounded, device=self.device
            )
        self.uses_trees = not (self.trees.why_not or packing == "rows" or whole_logits)
        over_tree = partial(compiled.over_tree, windows=self.trees.windows) if on_gpu else logprobs.over_tree
        bare = compiled.head if on_gpu else heads.bare
        head = heads.whole if whole_logits else bare if lm.bare_head else heads.own
        self._logprobs = partial(over_tree if self.uses_trees else logprobs.over_padded_rows, lm, head=head)

    def logprobs(self, rows: list[Sequence]) -> tuple[Tensor, Tensor]:
        """The logprob and the entropy at each sampled token. Every rank must call this equally often."""
        return self.module.gathered(partial(self._with_towers, rows))

    def reduce_gradients(self, last: bool) -> None:
        """Say whether the next backward pass is an update's `last`. Until then, only shards exchange gradients."""
        self.module.set_requires_gradient_sync(last or self.shards > 1)
        self.module.set_requires_all_reduce(last)

    def score(self, token_ids: list[int]) -> list[float]:
        """The logprob of each token after the first, by a plain forward pass. Every rank must call this."""
        self.pack_as("trees")
        ids = torch.as_tensor(token_ids, device=self.device)
        with torch.compiler.set_stance("force_eager") if self.device.type == "cuda" else nullcontext():
            logits = self._observe(lambda: self.module.forward(input_ids=ids[None, :-1], use_cache=False).logits[0])
        return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Outside this, `module` is an ordinary model. Backward passes belong inside: they may run layers again."""
        # After a forward pass with no backward, FSDP keeps a gathered copy, which an update would leave stale.
        self.module.reshard()
        with attention.in_place(self.module) if self.uses_trees else nullcontext():
            yield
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

    def _with_towers(self, rows: list[Sequence]) -> tuple[Tensor, Tensor]:
        """Ranks must reduce the same gradients, so a tower that is trained gets one of 0 where it had no image."""
        logprobs, entropy = self._logprobs(rows)
        touched = [parameter.flatten()[0] for parameter in tower_parameters(self.module)]
        return logprobs + 0 * torch.stack(touched).sum() if touched else logprobs, entropy

    def _allocated(self, module: nn.Module) -> Any:
        """`module` with room for its weights. FSDP keeps only this rank's rows, and the rest is never touched."""
        for name, parameter in module.named_parameters():
            if not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad else self.dtype
                empty = torch.empty(parameter.shape, dtype=dtype, device=self.device)
                parameter.data = empty.copy_(parameter.data) if lora.is_adapter(name) else empty
        return module

    @torch.no_grad()
    def _read_weights(self) -> None:
        parameters = {lora.unadapted(name): parameter for name, parameter in self.parameters.items()}
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        for part in self.names.parts:
            for name, values in self.names.read(part, self.rows, whole=buffers).items():
                if name in buffers:
                    buffers[name].data = values.to(self.device, copy=True)
                else:
                    local(parameters[name]).copy_(values)

    def _observe(self, work: Callable[[], T]) -> T:
        # FSDP looks for tensors in what is returned, and takes it apart to do so.
        results: list[T] = []
        with torch.no_grad():
            self.module.gathered(lambda: results.append(work()))
        for part in self.module.modules():
            if isinstance(part, FSDPModule):
                part.reshard()
        return results[0]


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a parameter or of its gradient."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rows_of(size: int, shard: int, shards: int) -> range:
    """The rows of a tensor that FSDP puts in a shard."""
    each = -(-size // shards)
    return range(min(size, shard * each), min(size, (shard + 1) * each))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
