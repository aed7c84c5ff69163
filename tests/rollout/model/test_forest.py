import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.model import attention
from rollout.model.forest import Forest, pack

SEQUENCES = st.lists(
    st.lists(st.sampled_from([0, 1, 300]), min_size=1, max_size=8).map(np.array), min_size=1, max_size=12
)


@settings(deadline=None, derandomize=True)
@given(SEQUENCES)
def test_each_distinct_prefix_is_one_node_that_sees_just_its_ancestors(sequences):
    forest = Forest.of(sequences)
    assert len(forest.tokens) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    for sequence, path in zip(sequences, forest.paths):
        assert forest.tokens[path].tolist() == sequence.tolist()
        for depth, node in enumerate(path):
            assert forest.depth[node] == depth
            assert [j for j in range(node + 1) if node < forest.end[j]] == path[: depth + 1].tolist()


@settings(deadline=None, derandomize=True)
@given(SEQUENCES, st.integers(1, 30), st.integers(1, 3), st.booleans())
def test_packs_hold_every_sequence_once_within_the_budget(sequences, budget, ranks, share):
    packs = pack(sequences, budget, ranks, share)
    assert sorted(index for chosen in packs for index in chosen) == list(range(len(sequences)))
    assert len(packs) % ranks == 0
    for own in ([sequences[index] for index in chosen] for chosen in packs if len(chosen) > 1):
        assert (len(Forest.of(own).tokens) if share else len(own) * max(map(len, own))) <= budget


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_and_blocks_agree():
    chance = np.random.default_rng(0)
    forest = Forest.of([np.r_[np.arange(100), chance.integers(0, 3, 70)] for _ in range(4)])
    query, key, value = (torch.randn(1, heads, len(forest.end), 16) for heads in (4, 2, 2))
    flex, blocks = attention.flexible(forest, key.device), attention.in_blocks(forest, key.device, key.dtype)
    torch.testing.assert_close(flex(0, query, key, value, 0.3), blocks(0, query, key, value, 0.3))
