"""Next-token logits for a batch of growing sequences. Each sequence has a slot, and slots are numbered from 0."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollout.model import attention
from rollout.model.forest import Forest, pack

PREFILL_TOKENS = 2048
GROWTH = 64


class Decoder(Protocol):
    def step(self, parents: list[int], tokens: list[int], fresh: list[list[int]], ahead: int) -> Tensor:
        """Make slot i the old slot `parents[i]` plus `tokens[i]`, and add a slot for each `fresh` sequence after those.

        Returns the logits [slots, vocabulary]. No sequence will grow by more than `ahead` tokens after this.
        """

    def clear(self) -> None:
        """Forget every slot, and free the cache."""


class TreeDecoder:
    """Prefills each distinct prefix once, and keeps keys and values in one tensor that decoding reads in place."""

    def __init__(self, model: Any, device: torch.device) -> None:
        model.config._attn_implementation = attention.IMPLEMENTATION
        self._model, self._device = model, device
        self.clear()

    def clear(self) -> None:
        # For each layer: [key or value, slot, head, position, width].
        self._cache: dict[int, Tensor] = {}
        self._lengths: list[int] = []

    def step(self, parents: list[int], tokens: list[int], fresh: list[list[int]], ahead: int) -> Tensor:
        self._lengths = [self._lengths[parent] + 1 for parent in parents] + [len(sequence) for sequence in fresh]
        self._spare = min(ahead, GROWTH)
        states = [self._decode(parents, tokens)] if parents else []
        if fresh:
            states.append(self._prefill(len(parents), [np.array(sequence) for sequence in fresh]))
        return self._model.get_output_embeddings()(torch.cat(states))

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)

    def _room(self, layer: int, key: Tensor) -> Tensor:
        """The layer's cache, large enough for every slot."""
        old, slots, length = self._cache.get(layer), len(self._lengths), max(self._lengths)
        if old is not None and old.shape[1] >= slots and old.shape[3] >= length:
            return old
        slots = max(1 << (slots - 1).bit_length(), 0 if old is None else old.shape[1])
        # Zeros, because attention multiplies what lies past a sequence's end by 0, and that must not be NaN.
        new = self._cache[layer] = key.new_zeros(2, slots, key.shape[1], length + self._spare, key.shape[3])
        if old is not None:
            new[:, : old.shape[1], :, : old.shape[3]] = old[:, :, :, : new.shape[3]]
        return new

    def _decode(self, parents: list[int], tokens: list[int]) -> Tensor:
        count = len(parents)
        lengths, longest = self._tensor(self._lengths[:count]), max(self._lengths[:count])
        slots, positions = torch.arange(count, device=self._device), lengths - 1
        moved = self._tensor([slot for slot, parent in enumerate(parents) if slot != parent])
        sources = self._tensor(parents)[moved]
        seen = torch.arange(longest, device=self._device) < lengths[:, None]
        mask = torch.where(seen, 0.0, -torch.inf).to(self._model.dtype)[:, None, None]

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            cache = self._room(module.layer_idx, key)
            if len(moved):
                cache[:, moved, :, :longest] = cache[:, sources, :, :longest]
            cache[0, slots, :, positions], cache[1, slots, :, positions] = key[:, :, 0], value[:, :, 0]
            keys, values = cache[:, :count, :, :longest]
            # The query heads that share a key head stand in for its positions, so the cache is read once for all.
            folded = query.reshape(count, key.shape[1], -1, query.shape[3])
            return scaled_dot_product_attention(folded, keys, values, mask, scale=scale).reshape(query.shape)

        return attention.hidden_states(self._model, self._tensor(tokens)[:, None], positions[:, None], attend)[:, 0]

    def _prefill(self, first: int, sequences: list[np.ndarray]) -> Tensor:
        packs = pack(sequences, PREFILL_TOKENS)
        states = torch.cat([self._prefill_pack([first + n for n in p], [sequences[n] for n in p]) for p in packs])
        return states[self._tensor(np.argsort(np.concatenate(packs)))]

    def _prefill_pack(self, slots: list[int], sequences: list[np.ndarray]) -> Tensor:
        forest = Forest.of(sequences)
        nodes = np.concatenate(forest.paths)
        homes = self._tensor(np.repeat(slots, [len(path) for path in forest.paths]))
        positions, index = self._tensor(forest.depth[nodes]), self._tensor(nodes)
        inner = attention.in_blocks(forest, self._device, self._model.dtype)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            cache = self._room(module.layer_idx, key)
            for half, tensor in zip(cache, (key, value), strict=True):
                half[homes, :, positions] = tensor[0].transpose(0, 1)[index]
            return inner(module, query, key, value, scale)

        states = attention.forest_states(self._model, forest, attend, self._device)
        return states[self._tensor([path[-1] for path in forest.paths])]


class PaddedDecoder:
    """For any other architecture: left-padded rows and the model's own cache, built again whenever sequences join."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self.clear()

    def clear(self) -> None:
        self._sequences: list[list[int]] = []
        self._cache: dict[str, Any] = {}
        self._width = 0

    def step(self, parents: list[int], tokens: list[int], fresh: list[list[int]], ahead: int) -> Tensor:
        self._sequences = [[*self._sequences[p], token] for p, token in zip(parents, tokens, strict=True)] + fresh
        if fresh or not self._cache:
            self._cache, self._width = {}, max(map(len, self._sequences))
            rows = [[0] * (self._width - len(sequence)) + sequence for sequence in self._sequences]
        else:
            for cache in self._cache.values():
                cache.reorder_cache(torch.tensor(parents, device=self._device))
            self._width += 1
            rows = [[token] for token in tokens]
        lengths = torch.tensor([len(sequence) for sequence in self._sequences], device=self._device)
        positions = torch.arange(self._width, device=self._device) - (self._width - lengths[:, None])
        output = self._model(
            input_ids=torch.tensor(rows, device=self._device),
            attention_mask=(positions >= 0).long(),
            position_ids=positions.clamp(min=0)[:, -len(rows[0]) :],
            use_cache=True,
            logits_to_keep=1,
            **self._cache,
        )
        # The cache's name differs between architectures and between releases of transformers.
        self._cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        return output.logits[:, -1]
