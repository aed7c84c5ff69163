import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.model.forest import Forest, by_prefix, cut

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
    order, shared = (
        by_prefix(sequences) if share else (sorted(range(len(sequences)), key=lambda n: len(sequences[n])), None)
    )
    packs = [[order[n] for n in run] for run in cut([len(sequences[n]) for n in order], shared, budget, ranks)]
    assert sorted(index for chosen in packs for index in chosen) == list(range(len(sequences)))
    assert len(packs) % ranks == 0
    for own in ([sequences[index] for index in chosen] for chosen in packs if len(chosen) > 1):
        assert (len(Forest.of(own).tokens) if share else len(own) * max(map(len, own))) <= budget
