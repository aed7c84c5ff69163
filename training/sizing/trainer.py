"""A trainer rank's peak memory. Layers count as torch runs them uncompiled, which keeps the most."""

import math
from dataclasses import dataclass

from training.config.keys import Config
from training.sizing.shape import Layer, Shape
from training.trainer import activations, compiled, heads
from training.trainer.messages import default_micro_batch_tokens

FLOAT32 = 4


@dataclass(frozen=True)
class RankMemory:
    """In bytes."""

    resting: int
    """Between steps: the weights, AdamW's moments and any reference model."""
    peak: int
    """At the worst moment of a step, `resting` included."""
    offloaded: int
    """What `train.cpu_offload` keeps in host memory, and out of the other two."""


def itemsize(config: Config, on_gpu: bool) -> int:
    """The bytes of a number in the compute type."""
    return {"auto": 2 if on_gpu else FLOAT32, "bfloat16": 2, "float32": FLOAT32}[config.model.dtype]


def rank_memory(config: Config, shape: Shape, row: int, shards: int, gpu: int | None) -> RankMemory:
    """For rows of up to `row` tokens, weights divided among `shards` ranks, and GPUs of `gpu` bytes or else a CPU."""
    rank = _Rank(config, shape, row, shards, gpu)
    if config.train.cpu_offload and gpu:
        # A lone rank leaves its gradients unreduced until an update's last micro-batch, and so on its GPU.
        return RankMemory(0, rank.peak(0, rank.gradients * (shards == 1)), rank.resting + rank.gradients)
    return RankMemory(rank.resting, rank.peak(rank.resting, rank.gradients), 0)


class _Rank:
    """The terms of the sum, in bytes."""

    def __init__(self, config: Config, shape: Shape, row: int, shards: int, gpu: int | None) -> None:
        self._train, self._shape, self._gpu = config.train, shape, gpu
        self._lora, self._size = config.model.lora_rank, itemsize(config, bool(gpu))
        # A row that is longer than a micro-batch goes alone.
        prompt = row if config.data.demonstrations else min(row, config.data.max_prompt_tokens)
        self._tokens = max(row, config.train.micro_batch_tokens or default_micro_batch_tokens(bool(gpu), prompt))
        self._managed = bool(gpu) or shards > 1 or self._size != FLOAT32
        """Whether FSDP gathers and reduces copies, where a lone float32 rank on a CPU uses the weights themselves."""
        self._sharded = shards > 1
        trained = shape.adapter(self._lora) or shape.parameters
        frozen = shape.parameters if self._lora or config.train.kl else 0
        self.resting = (3 * FLOAT32 * trained + self._size * frozen) // shards
        self.gradients = FLOAT32 * trained // shards

    def peak(self, resting: int, gradients: int) -> int:
        """That of a later micro-batch, which finds the gradients of the first."""
        shape = self._shape
        before = resting + gradients + self._gathered(shape.outside)
        after_forward = self._after_forward(before)
        logits, chunk = self._head(after_forward)
        head_gradient = 0 if self._lora else self._size * shape.head
        largest = max(shape.layers, key=self._kept)
        in_head = after_forward + logits + chunk + 2 * head_gradient
        in_layer = after_forward + head_gradient + self._backward(largest)
        in_embedding = before + self._reducing(0 if self._lora else shape.outside)
        return max(in_head, in_layer, in_embedding)

    def _kept(self, layer: Layer) -> int:
        """A layer's activations. A norm keeps its input in float32, and its result if its weight is trained."""
        per_token = FLOAT32 * (layer.normed + layer.in_float32)
        per_token += self._size * (layer.inner + (0 if self._lora else layer.normed))
        return self._tokens * per_token

    def _after_forward(self, used: int) -> int:
        """Each layer keeps its activations or else only its input, as `activations.checkpointed` decides."""
        states = self._tokens * self._shape.hidden
        for layer in self._shape.layers:
            used += self._size * states if self._recomputes(used) else self._kept(layer)
        # The last norm's input and two results, and the states that the head picks from them.
        return used + states * (FLOAT32 + 3 * self._size)

    def _recomputes(self, used: int) -> bool:
        if self._train.activation_checkpointing is None and self._gpu:
            return used >= activations.KEPT_SHARE * self._gpu
        return bool(self._train.activation_checkpointing)

    def _backward(self, layer: Layer) -> int:
        """What the backward pass of one layer adds."""
        again = self._kept(layer) * bool(self._gpu or self._train.activation_checkpointing)
        # The activations' own gradients are freed as they are used, so few exist at once.
        flowing = self._kept(layer) // 4
        # The next layer's weights are fetched meanwhile, into a buffer and then to their places.
        weights = 3 * self._gathered(layer.parameters)
        return again + flowing + weights + self._reducing(self._lora * layer.adapted or layer.parameters)

    def _gathered(self, parameters: int) -> int:
        return self._size * parameters * self._managed

    def _reducing(self, parameters: int) -> int:
        """Whole gradients in the compute type, and their float32 copy in FSDP's buffer."""
        return parameters * (self._size + FLOAT32 * self._managed)

    def _head(self, used: int) -> tuple[int, int]:
        """What the head keeps of its chunks of logits once `used` bytes are taken, and what it needs to work on one."""
        shape = self._shape
        every = self._tokens * shape.vocabulary
        if not shape.bare_head:
            fewest = heads.FEWEST_STATES["cuda" if self._gpu else "cpu"]
            chunk, kept = min(every, max(heads.CHUNK, fewest * shape.vocabulary)), 0
        elif self._gpu:
            chunk = every // (count := math.ceil(every / compiled.CHUNK))
            # The other chunks' logprobs, while there is room.
            room = max(0, activations.KEPT_SHARE * self._gpu - used)
            kept = chunk * min(count - 1, math.ceil(room / (FLOAT32 * chunk)))
        else:
            chunk, kept = min(every, heads.CHUNK), min(every, heads.KEPT)
        # The logprobs, and a gradient before and after the softmax.
        return FLOAT32 * kept, FLOAT32 * 3 * chunk
