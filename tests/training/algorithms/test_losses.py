"""Losses that the user plugs in. The trainer's tests hold the built-in ones to their formulas."""

import pytest
import torch

from tests import tiny
from tests.runs import TASK, table, weights
from training.algorithms.losses import LOSSES
from training.algorithms.presets import LOSS_NAMES


def test_the_users_own_advantage_and_loss_are_used(train):
    run = train(f"train.advantage={TASK}:best_only", f"train.loss={TASK}:reinforce", "run.steps=1")
    rows = table(run.trajectories()).merge(table(run.ledger()), on="trajectory_id")
    assert (rows.advantage == (rows.reward == rows.groupby("position").reward.transform("max"))).all()
    expected = -(rows.advantage * rows.logprobs.map(sum)).sum() / rows.completion_tokens.sum()
    assert run.metrics().loss[0] == pytest.approx(expected, rel=1e-4)


def test_a_gradient_that_is_not_finite_skips_the_step_and_says_so(start, capsys):
    run = start(f"train.loss={TASK}:not_finite", "run.steps=2").wait()
    assert run.metrics().applied.tolist() == [0, 0]
    assert all(torch.equal(tensor, tiny.model().state_dict()[name]) for name, tensor in weights(run).items())
    assert "not finite" in capsys.readouterr().out


def test_the_config_knows_every_built_in_loss():
    assert tuple(LOSSES) == LOSS_NAMES
