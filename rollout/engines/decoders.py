"""Next-token logits for a batch of growing sequences. Each sequence has a slot, and slots are numbered from 0."""

import itertools
import sys
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollout.engines.kept import Past
from rollout.model import attention
from rollout.model.attention import Scores
from rollout.model.causal_lm import CausalLM
from rollout.model.forest import cut, pack

PREFILL_TOKENS = 2048
GROWTH = 64


class Fresh(NamedTuple):
    tokens: list[int]
    past: Past | None = None
    """What `Decoder.past` gave for its first tokens, which then need not be computed."""


class Decoder(Protocol):
    def step(self, parents: list[int], tokens: list[int], fresh: list[Fresh], ahead: int) -> Tensor:
        """Make slot i the old slot `parents[i]` plus `tokens[i]`, and add a slot for each `fresh` sequence after those.

        Returns the logits [slots, vocabulary]. No sequence will grow by more than `ahead` tokens after this.
        """

    def past(self, slot: int, length: int) -> Past | None:
        """A copy of the slot's first keys and values, if this decoder can go on from one."""

    def clear(self) -> None:
        """Forget every slot, and free the cache."""


class TreeDecoder:
    """Prefills each distinct prefix once, and keeps keys and values in one tensor that decoding reads in place."""

    def __init__(self, lm: CausalLM) -> None:
        lm.module.config.get_text_config()._attn_implementation = attention.IMPLEMENTATION
        self._lm, self._device = lm, lm.device
        self._head = lm.module.get_output_embeddings() if lm.bare_head else lm.logits
        self.clear()

    def clear(self) -> None:
        # For each layer: [key or value, slot, head, position, width].
        self._cache: dict[int, Tensor] = {}
        self._lengths: list[int] = []
        self._shifts: list[int] = []
        """For each slot, how far its images have moved its positions."""

    def step(self, parents: list[int], tokens: list[int], fresh: list[Fresh], ahead: int) -> Tensor:
        self._lengths = [self._lengths[parent] + 1 for parent in parents] + [len(one.tokens) for one in fresh]
        self._shifts = [self._shifts[parent] for parent in parents] + [_shift(self._lm, one.tokens) for one in fresh]
        # An image is computed with all that goes before it.
        fresh = [
            Fresh(one.tokens) if one.past and min(one.tokens[one.past[0].shape[2] :]) < 0 else one for one in fresh
        ]
        self._spare = min(ahead, GROWTH)
        states = [self._decode(parents, tokens)] if parents else []
        if fresh:
            states.append(self._prefill(len(parents), fresh))
        return self._head(torch.cat(states))

    def past(self, slot: int, length: int) -> Past:
        return [held[:, slot, :, :length].clone() for held in self._cache.values()]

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
        layers = itertools.count()

        @cache
        def seen(window: int | None, dtype: torch.dtype) -> tuple[int, Tensor]:
            """The first position that any slot sees, and the mask from there on."""
            start = max(0, min(self._lengths[:count]) - (window or longest))
            behind = positions[:, None] - torch.arange(start, longest, device=self._device)
            return start, torch.where((behind >= 0) & (behind < (window or longest)), 0.0, -torch.inf).to(dtype)[
                :, None, None
            ]

        def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
            held, (start, mask) = self._room(next(layers), key), seen(scores.window, query.dtype)
            if len(moved):
                held[:, moved, :, :longest] = held[:, sources, :, :longest]
            held[0, slots, :, positions], held[1, slots, :, positions] = key[:, :, 0], value[:, :, 0]
            keys, values = held[:, :count, :, start:longest]
            return attention.masked(query, keys, values, mask, scores)

        shifted = positions + self._tensor(self._shifts[:count]) if any(self._shifts) else positions
        return self._lm.states(self._tensor(tokens)[:, None], position_ids=shifted[:, None], attend=attend)[:, 0]

    def _prefill(self, first: int, fresh: list[Fresh]) -> Tensor:
        new = {slot: np.array(one.tokens) for slot, one in enumerate(fresh, first) if not one.past}
        begun = [(slot, one.tokens, one.past) for slot, one in enumerate(fresh, first) if one.past]
        order, states, slots = [], [], list(new)
        for members in pack(list(new.values()), PREFILL_TOKENS):
            order += (own := [slots[member] for member in members])
            states.append(self._prefill_pack(own, [new[slot] for slot in own]))
        lengths = [len(tokens) - past[0].shape[2] for _, tokens, past in begun]
        for run in cut(lengths, [0] * len(lengths), PREFILL_TOKENS):
            order += [begun[member][0] for member in run]
            states.append(self._extend(begun[run.start : run.stop]))
        return torch.cat(states)[self._tensor(np.argsort(order))]

    def _extend(self, begun: list[tuple[int, list[int], Past]]) -> Tensor:
        """The new tokens of all the sequences form one row, in which each attends to its own slot."""
        spans = [range(past[0].shape[2], len(tokens)) for _, tokens, past in begun]
        row = self._tensor([tokens[at] for (_, tokens, _), span in zip(begun, spans, strict=True) for at in span])
        sizes, layers = list(map(len, spans)), itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
            held, outputs = self._room(layer := next(layers), key), []
            parts = query.split(sizes, 2), torch.cat([key, value]).split(sizes, 2)
            for (slot, _, past), span, queries, added in zip(begun, spans, *parts, strict=True):
                held[:, slot, :, : span.start], held[:, slot, :, span.start : span.stop] = past[layer], added
                for start, block in zip(span[:: attention.BLOCK], queries.split(attention.BLOCK, 2), strict=True):
                    outputs.append(_attend_from(start, block, held[:, slot], scores))
            return torch.cat(outputs, 2)

        positions = self._tensor(
            [at + self._shifts[slot] for (slot, _, _), span in zip(begun, spans, strict=True) for at in span]
        )
        states = self._lm.states(row[None], position_ids=positions[None], attend=attend)[0]
        return states[self._tensor(np.cumsum(sizes) - 1)]

    def _prefill_pack(self, slots: list[int], sequences: list[np.ndarray]) -> Tensor:
        forest = self._lm.forest(sequences)
        nodes = np.concatenate(forest.paths)
        homes = self._tensor(np.repeat(slots, [len(path) for path in forest.paths]))
        positions, index = self._tensor(forest.depth[nodes]), self._tensor(nodes)
        inner, layers = attention.in_blocks(forest, self._device), itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
            for half, tensor in zip(self._room(next(layers), key), (key, value), strict=True):
                half[homes, :, positions] = tensor[0].transpose(0, 1)[index]
            return inner(query, key, value, scores)

        states = attention.forest_states(self._lm, forest, attend)
        return states[self._tensor([path[-1] for path in forest.paths])]


def _shift(lm: CausalLM, tokens: list[int]) -> int:
    return lm.sight.shift(tokens) if min(tokens) < 0 else 0


def _attend_from(start: int, query: Tensor, held: Tensor, scores: Scores) -> Tensor:
    """For queries at the positions from `start` on, in a sequence whose keys and values are `held`."""
    end = start + query.shape[2]
    first = max(0, start + 1 - (scores.window or end))
    behind = torch.arange(start, end, device=query.device)[:, None] - torch.arange(first, end, device=query.device)
    mask = torch.where((behind >= 0) & (behind < (scores.window or end)), 0.0, -torch.inf).to(query.dtype)
    return attention.masked(query, held[:1, :, first:end], held[1:, :, first:end], mask, scores)


class PaddedDecoder:
    """For a model without trees: left-padded rows and its own cache, built again whenever sequences join."""

    def __init__(self, lm: CausalLM) -> None:
        self._lm, self._model, self._device = lm, lm.module, lm.device
        # The model's mask has a row for each token that it is given at once, so long rows are given in parts.
        self._part = PREFILL_TOKENS if self._takes_parts() else sys.maxsize
        self.clear()

    def clear(self) -> None:
        self._sequences: list[list[int]] = []
        self._cache: dict[str, Any] = {}
        self._width = 0
        self._shifts: list[int] = []

    def past(self, slot: int, length: int) -> None:
        return None

    def step(self, parents: list[int], tokens: list[int], fresh: list[Fresh], ahead: int) -> Tensor:
        self._sequences = [[*self._sequences[p], token] for p, token in zip(parents, tokens, strict=True)]
        self._sequences += [one.tokens for one in fresh]
        if fresh or not self._cache:
            return self._prefill(self._part)
        self._shifts = [self._shifts[parent] for parent in parents]
        for held in self._cache.values():
            held.reorder_cache(torch.tensor(parents, device=self._device))
        self._width += 1
        return self._forward([[token] for token in tokens], self._width)

    def _prefill(self, part: int) -> Tensor:
        self._cache, self._width = {}, max(map(len, self._sequences))
        rows = [[0] * (self._width - len(sequence)) + sequence for sequence in self._sequences]
        self._shifts = [_shift(self._lm, sequence) for sequence in self._sequences]
        seen = None
        if any(min(sequence) < 0 for sequence in self._sequences):
            seen = self._lm.sight.over_rows(np.array(rows), [self._width - len(one) for one in self._sequences])
        for start in range(0, self._width, part):
            own = slice(start, end := min(start + part, self._width))
            given = seen and {
                "inputs_embeds": seen["inputs_embeds"][:, own],
                "position_ids": seen["position_ids"][..., own],
            }
            logits = self._forward([row[own] for row in rows], end, given)
        return logits

    def _forward(self, rows: list[list[int]], end: int, given: dict[str, Tensor] | None = None) -> Tensor:
        """The logits after `rows`, which are the columns just before `end`. With images, their inputs are `given`."""
        lengths = torch.tensor([len(sequence) for sequence in self._sequences], device=self._device)
        positions = torch.arange(end, device=self._device) - (self._width - lengths[:, None])
        given = given or {
            "input_ids": torch.tensor(rows, device=self._device),
            "position_ids": positions.clamp(min=0)[:, -len(rows[0]) :] + lengths.new_tensor(self._shifts)[:, None],
        }
        output = self._model(
            **given,
            attention_mask=(positions >= 0).long(),
            use_cache=True,
            logits_to_keep=1,
            **self._cache,
        )
        # The cache's name differs between architectures and between releases of transformers.
        self._cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        return output.logits[:, -1]

    @torch.inference_mode()
    def _takes_parts(self) -> bool:
        """Some recurrent layers forget their state, or fail, if they are given several more tokens at once."""
        self._sequences = [list(range(2, 12)), list(range(12, 17))]
        whole = self._prefill(10).float()
        try:
            error = (self._prefill(4) - whole).norm() / (whole - whole.mean(-1, keepdim=True)).norm()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # The model's code can fail in any way on what it was not written for.
            return False
        return bool(error < (1e-4 if self._model.dtype == torch.float32 else 0.03))
