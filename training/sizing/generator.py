"""A generator's peak memory, and how many sequences its cache holds."""

from dataclasses import dataclass

from rollout.engines.config import EngineSetup
from rollout.engines.decoders import PREFILL_TOKENS
from training.config.keys import Config
from training.sizing import GIB
from training.sizing.shape import Shape
from training.sizing.trainer import FLOAT32, itemsize

VLLM_PREFILL_TOKENS = 8192
VLLM_GRAPHS = 2 * GIB
"""What vLLM takes of its share for CUDA, NCCL and its recorded graphs."""


@dataclass(frozen=True)
class GeneratorMemory:
    """In bytes, for each of its devices."""

    weights: int
    peak: int
    """With the cache as large as it gets, and holding one sequence at least."""
    sequences: int
    """How many of the longest the cache holds."""


def memory_share(config: Config, on_gpu: bool) -> float:
    return EngineSetup(config.rollout, "", gpus=("0",) * on_gpu).memory_share


def vllm_memory(config: Config, shape: Shape, row: int, memory: int, on_gpu: bool) -> GeneratorMemory:
    """vLLM takes all its cache at the start: on a GPU, whatever its share of `memory` leaves."""
    width, size = config.rollout.tensor_parallel, itemsize(config, on_gpu)
    share = int(memory * memory_share(config, on_gpu))
    weights = size * (shape.parameters + shape.adapter(config.model.lora_rank)) // width
    held = sum(
        FLOAT32 * layer.state if layer.recurrent else size * layer.cached * min(row, layer.window or row)
        for layer in shape.layers
    )
    # With more GPUs than key heads, each still holds a whole one.
    sequence = max(1, held // min(width, shape.key_heads))
    fixed = weights + _working(shape, size, VLLM_PREFILL_TOKENS // width, config.rollout.max_batch)
    fixed += VLLM_GRAPHS * on_gpu
    cache = max(0, share - fixed) if on_gpu else share // 4 // width
    return GeneratorMemory(weights, fixed + max(cache, sequence), cache // sequence)


def builtin_memory(
    config: Config, shape: Shape, row: int, memory: int, on_gpu: bool, episodes: int, length: int
) -> GeneratorMemory:
    """Its cache grows as needed, here for `episodes` at once of `length` tokens, up to half its share of `memory`."""
    size = itemsize(config, on_gpu)
    # On a CPU, a tied head is packed apart from the embedding.
    twice = shape.head * (shape.tied and not on_gpu and size == FLOAT32)
    weights = size * (shape.parameters + shape.adapter(config.model.lora_rank) + twice)
    token = size * sum(layer.cached for layer in shape.layers)
    limit = int(memory * memory_share(config, on_gpu) / 2 / token)
    batch = max(1, min(episodes, config.rollout.max_batch, limit // length))
    if shape.recurrent:
        # Padded rows are all computed again whenever one joins.
        prefill, slots = batch * length, batch
    else:
        prefill, slots = max(length, min(PREFILL_TOKENS, batch * length)), 1 << (batch - 1).bit_length()
    peak = weights + _working(shape, size, prefill, batch) + slots * length * token
    # One sequence is always let in.
    return GeneratorMemory(weights, peak, max(1, limit // row))


def _working(shape: Shape, size: int, tokens: int, batch: int) -> int:
    """One layer's activations while `tokens` are prefilled, and three forms of a batch's logits."""
    layer = max(size * layer.inner + FLOAT32 * layer.in_float32 for layer in shape.layers)
    return tokens * layer + 3 * FLOAT32 * batch * shape.vocabulary
