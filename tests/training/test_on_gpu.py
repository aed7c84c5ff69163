"""The paths that only a GPU takes: NCCL, bf16, FlexAttention's backward pass, offloading and taking turns."""

import pytest

import training
from tests.runs import TASK

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize("change", ["model.dtype=float32", "model.dtype=auto", "train.cpu_offload=true"])
def test_a_run_on_a_gpu_learns(settings, tmp_path, change):
    learning = (f"reward.functions={TASK}:stops", "run.steps=25", "train.lr=1e-2", "rollout.group_size=16")
    overrides = (
        *settings,
        *learning,
        f"run.dir={tmp_path}",
        "rollout.engine=builtin",
        "rollout.max_staleness=0",
        change,
    )
    metrics = training.start(None, *overrides).wait(show=False).metrics()
    assert metrics.reward_mean[:2].mean() < 0.3 < 0.8 < metrics.reward_mean[-5:].mean()
    assert metrics.logprob_gap.max() < (2e-4 if "float32" in change else 0.05)
