"""The real trainer at any size, on tensors that have no values, with the settings of a GPU.

Fake CUDA tensors abort a CPU build of torch in the backward pass. So the tensors are fake CPU ones, and the trainer is
pointed at the functions that it would choose on a GPU. Nothing is compiled, and FlexAttention's place is taken by
flash attention, which keeps the same tensors.
"""

import json
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from rollout.model import flex, loading
from rollout.model.names import Names
from rollout.model.tensor_file import TensorFile
from storage import tables
from storage.events import Execution
from storage.folder import Folder
from storage.plan import Plan, PlannedRow, Update
from training.trainer import activations, compiled, heads, logprobs, lora, policy
from training.trainer.messages import MICRO_BATCH_TOKENS, PolicySetup
from training.trainer.optimiser import Optimiser
from training.trainer.step import Step


class Allocator(TorchDispatchMode):
    """Sums the bytes of the fake storages that are alive."""

    def __init__(self):
        super().__init__()
        self.used = self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back here with its local tensors.
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cpu":
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.used += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.used)

    def _free(self, key):
        self.used -= self._sizes.pop(key)


class Ones(TorchFunctionMode):
    """Wherever the trainer looks at a value, it sees 1."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], FakeTensor):
            if function in (torch.Tensor.item, torch.Tensor.__float__):
                return 1.0
            if function in (torch.Tensor.__bool__, torch.allclose):
                return True
            if function is torch.Tensor.numpy:
                return np.ones(args[0].shape, dtype=np.float32)
        return function(*args, **kwargs or {})


def add_weights(folder):
    """A sparse file of zeros, with the names and shapes of the model's real checkpoint."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    stored = revert_weight_conversion(model, dict(model.named_parameters()))
    names = sorted(stored)
    # No one file may be too large to map.
    files = {name: f"model-{16 * place // len(names)}.safetensors" for place, name in enumerate(names)}
    for file in set(files.values()):
        TensorFile(Path(folder, file), {name: stored[name] for name in names if files[name] == file}).create()
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def peak(config, scratch, row, ranks, replicas, gpu_bytes):
    """The most bytes that rank 0 holds as it loads and takes two micro-batches, filled with rows of `row` tokens."""
    folder, model, cpu = Folder(str(scratch)), config.model.name, torch.device("cpu")
    budget = config.train.micro_batch_tokens or MICRO_BATCH_TOKENS["gpu"]
    rows = 2 * max(1, budget // row)
    plan = _plan(config, folder, row, rows * ranks)
    execution = Execution(ranks=ranks, threads=1, micro_batch_tokens=budget, packing="trees")
    setup = PolicySetup(
        model,
        dtype="bfloat16",
        lora_rank=config.model.lora_rank,
        activation_checkpointing=config.train.activation_checkpointing,
    )
    with _as_on_gpu(ranks, replicas, gpu_bytes) as (mesh, allocator):
        trained = policy.Policy(model, setup, mesh, cpu)
        optimiser = Optimiser(trained.trainable, cpu, trained.shards)
        has_reference = config.train.kl and not trained.lora
        reference = policy.Policy(model, setup, mesh, cpu, frozen=True) if has_reference else trained
        step = Step(trained, plan, folder, execution, lambda: None)
        assert step.run(optimiser, partial(nullcontext, reference)) == [True]
        assert step.observed.sums["tokens"] == rows * (row - 1)
    return allocator.peak


def _plan(config, folder, length, count):
    ids = [np.full(length, number, dtype=np.int32) for number in range(count)]
    columns = {"loss_mask": np.arange(length) > 0, "logprobs": np.zeros(length, dtype=np.float32), "temperature": 1.0}
    table = pa.table({"token_ids": ids} | {name: [value] * count for name, value in columns.items()})
    rows = [PlannedRow(0, number, str(number), str(number), "group", 1.0, length - 1) for number in range(count)]
    return Plan(
        step=1,
        lr=config.train.lr,
        settings=config.train.objective.model_dump(),
        files=[tables.write(folder, "rows.parquet", table)],
        updates=[Update(rows=rows, denominator=count * length)],
    )


@contextmanager
def _as_on_gpu(ranks, replicas, gpu_bytes):
    fake, allocator, resize = FakeTensorMode(allow_non_fake_inputs=True), Allocator(), torch.UntypedStorage.resize_

    def without_towers(model):
        """From here on, the model's tensors are fake."""
        for module in loading.without_towers(model).modules():
            for own in (module._parameters, module._buffers):
                own |= {name: fake.from_tensor(tensor) for name, tensor in own.items() if tensor is not None}

    def resize_and_count(storage, size):
        resize(storage, size)
        allocator.count(storage)

    def statistics(_):
        return {name: {"all": {"current": allocator.used}} for name in ("allocated_bytes", "reserved_bytes")}

    def checkpointed(function, always, _):
        return activations.checkpointed(function, always, torch.device("cuda"))

    def attend(query, key, value, scale, **_):
        return scaled_dot_product_attention(query, key, value, scale=scale, is_causal=True, enable_gqa=True)

    def head(*inputs):
        # Compiled, both results come from one node. Here the entropy would have its own, which nothing ever frees.
        logprobs, entropy = compiled._head(*inputs)
        return logprobs, entropy.detach()

    def over_tree(lm, rows, head):
        return compiled.over_tree(lm, rows, head, [None, getattr(lm.module.config, "sliding_window", None)])

    replaced = {
        (policy, "load_for"): _really(loading.load_for),
        (policy, "Names"): _really(Names),
        (lora, "add_adapter"): _really(lora.add_adapter),
        (policy, "without_towers"): without_towers,
        (Names, "read"): _really(Names.read),
        (policy, "checkpointed"): checkpointed,
        (compiled, "checkpointed"): checkpointed,
        (logprobs, "over_tree"): over_tree,
        (heads, "bare"): compiled.head,
        (heads, "FEWEST_STATES"): {"cpu": heads.FEWEST_STATES["cuda"]},
        (compiled, "_fused_head"): lambda: head,
        (flex, "_kernel"): lambda: attend,
        (torch.cuda, "memory_stats_as_nested_dict"): statistics,
        (torch.cuda, "mem_get_info"): lambda _: (gpu_bytes - allocator.used, gpu_bytes),
        # FSDP frees a gathered weight so, and no dispatch mode sees it.
        (torch.UntypedStorage, "resize_"): resize_and_count,
    }
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        sizes = ({"replicate": replicas} if replicas > 1 else {}) | {"shard": ranks // replicas}
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for (owner, name), value in replaced.items():
            stack.enter_context(mock.patch.object(owner, name, value))
        with fake, allocator, Ones():
            yield mesh, allocator


def _really(function):
    """`function`, on real tensors. The files are in host memory, which is not counted."""

    def call(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call
