import importlib.util

import pytest

from tests.runs import TASK, table

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="`make test-vllm` runs this")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("changes", [("rollout.max_staleness=1",), ("model.lora_rank=8", "train.lr=3e-2")])
def test_a_run_on_vllm_learns(train, changes):
    learning = (f"reward.functions={TASK}:stops", "run.steps=30", "train.lr=1e-2", "rollout.group_size=16")
    run = train("rollout.engine=vllm", f"data.eval={TASK}:held_out", *learning, *changes)
    metrics = run.metrics()
    assert metrics.reward_mean[:2].mean() < 0.3 < 0.7 < metrics.reward_mean[-5:].mean()
    assert metrics[metrics.staleness_max == 0].logprob_gap_max.max() < 2e-4
    assert set(table(run.trajectories("split == 'eval'")).max_version) == {0, 30}
