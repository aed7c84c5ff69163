"""The builtin engine's logprobs of tokens that it is given."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.engines import Scored
from rollout.engines.decoders import PREFILL_TOKENS
from rollout.model import attention
from rollout.model.causal_lm import CausalLM
from rollout.model.forest import cut, pack

LOGITS = 1 << 25
"""How many exist at once."""


@torch.inference_mode()
def score(lm: CausalLM, trees: bool, sequences: Sequence[Scored]) -> list[list[float]]:
    """With `trees`, each distinct prefix is computed once. No cache is kept."""
    inputs = [np.array(one.token_ids[:-1]) for one in sequences]
    if trees:
        packs = pack(inputs, max(PREFILL_TOKENS, 2 * max(map(len, inputs), default=0)))
    else:
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
        packs = [order[run.start : run.stop] for run in cut([len(inputs[n]) for n in order], None, PREFILL_TOKENS)]
    found: list[list[float]] = [[] for _ in sequences]
    for members in packs:
        states, paths = (_over_tree if trees else _over_rows)(lm, [inputs[n] for n in members])
        own = [sequences[n] for n in members]
        nodes = np.concatenate([path[np.array(one.positions) - 1] for one, path in zip(own, paths, strict=True)])
        ids = np.array([one.token_ids[at] for one in own for at in one.positions])
        values = np.split(_logprobs(lm, states, nodes, ids), np.cumsum([len(one.positions) for one in own]))
        for member, some in zip(members, values, strict=False):
            found[member] = some.tolist()
    return found


def _over_tree(lm: CausalLM, inputs: list[np.ndarray]) -> tuple[Tensor, list[np.ndarray]]:
    forest = lm.forest(inputs)
    return attention.forest_states(lm, forest, attention.in_blocks(forest, lm.device)), forest.paths


def _over_rows(lm: CausalLM, inputs: list[np.ndarray]) -> tuple[Tensor, list[np.ndarray]]:
    ids = np.stack([np.pad(row, (0, max(map(len, inputs)) - len(row))) for row in inputs])
    states = lm.row_states(ids)
    return states.flatten(0, 1), list(np.arange(ids.size).reshape(ids.shape))


def _logprobs(lm: CausalLM, states: Tensor, nodes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    head: Callable[[Tensor], Tensor] = lm.module.get_output_embeddings() if lm.bare_head else lm.logits
    distinct, source = np.unique(nodes, return_inverse=True)
    size, values = max(1, LOGITS // lm.module.config.get_text_config().vocab_size), np.empty(len(ids), np.float32)
    for start in range(0, len(distinct), size):
        picks = (source >= start) & (source < start + size)
        distribution = head(states[distinct[start : start + size]]).float().log_softmax(-1)
        values[picks] = distribution[source[picks] - start, ids[picks]].cpu().numpy()
    return values
