from itertools import accumulate

import pytest

from rollout.rewards.memory import LeakDetector
from tests.rollout.rewards.test_rewards import rewards, score_groups, scorer_for

MIB = 2**20


def first_leaking_call(rises):
    detector = LeakDetector(40 * MIB)
    return next((call for call, gained in enumerate(accumulate(rises)) if detector.leaks((40 + gained) * MIB)), None)


@pytest.mark.parametrize(
    ("rises", "call"),
    [
        ([10] * 1000, 55),
        ([4000] + [10] * 1000, 411),
        ([4000] + [0] * 1000, None),
        (([0] * 100 + [2000]) * 8, None),
        ([3000, -3000] * 100, None),
        ([1] * 400 + [0] * 1000, None),
    ],
    ids=["leak", "model and leak", "model", "eight models, late", "large calls", "cache"],
)
def test_a_leak_is_told_from_a_load(rises, call):
    assert first_leaking_call(rises) == call


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_leaking_process_is_replaced_with_no_call_lost_or_repeated(kind, tmp_path, capsys):
    source = f"""
        import os
        from rollout.rewards import memory
        memory.LEAK_BYTES, kept = 2**20, []
        {kind} f(completion):
            kept.append(b"x" * 2 * 2**20)
            with open("{tmp_path}/calls", "a") as calls:
                print(completion, file=calls)
            return {{"score": int(completion), "kept": len(kept)}}
    """
    [scores] = score_groups(scorer_for(source, max_concurrent=4), list(map(str, range(70))))
    assert rewards(scores) == sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(70))
    assert max(each.components["f/kept"] for each in scores) < 70
    assert capsys.readouterr().err.count("my.py:f keeps growing") == 1
