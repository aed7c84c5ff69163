"""Whole runs on one GPU, where the builtin engine and the trainer take turns."""

import pytest

import training
from tests.runs import TASK, distance

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.fixture
def train(settings, tmp_path):
    """Runs start a cluster of their own, since the shared one has no GPU. The loss fails on any other device."""
    on_a_gpu = ("rollout.engine=builtin", "rollout.max_staleness=0", f"train.loss={TASK}:reinforce_on_a_gpu")

    def train(name, *changes):
        return training.start(None, *settings, *on_a_gpu, f"run.dir={tmp_path / name}", *changes).wait(show=False)

    return train


@pytest.mark.parametrize(
    "change", ["model.dtype=float32", "model.dtype=auto", "train.cpu_offload=true", "model.lora_rank=16"]
)
def test_a_run_on_a_gpu_learns(train, change):
    learning = (f"reward.functions={TASK}:stops", "run.steps=25", "train.lr=1e-2", "rollout.group_size=16")
    metrics = train("run", *learning, change).metrics()
    assert metrics.reward_mean[:2].mean() < 0.3 < 0.8 < metrics.reward_mean[-5:].mean()
    assert metrics.logprob_gap.max() < (2e-4 if "float32" in change else 0.05)


def test_a_resumed_run_ends_where_an_unbroken_one_does(train):
    common = ("model.dtype=float32", f"data.eval={TASK}:held_out")
    train("resumed", *common, "run.steps=2")
    resumed, unbroken = train("resumed", *common), train("unbroken", *common)
    assert (resumed.verify(), resumed.evals().step.tolist()) == ([], [0, 2, 3])
    # A step moves each weight by about 1e-3, and a GPU adds in no fixed order.
    assert distance(resumed, unbroken) < 1e-4


def test_watched_modules_are_dumped(train):
    run = train("run", "run.steps=1", "track.tensors=model.layers.0.mlp")
    dumped = set(run.tensors()["dumps/1/trainer/0"])
    assert {"model.layers.0.mlp.output", "model.layers.0.mlp.output_grad"} < dumped
