"""Advantages, and what the user may plug in."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import storage
from rollout.code import Code
from storage.groups import Group, Row
from tests import tiny
from tests.runs import TASK, distance, table, weights
from training.config.loading import config_from
from training.planning.selection import Selection


def judge(rewards, algorithm="grpo"):
    rows = [
        Row(None, n, str(n), str(n), reward, False, [], None, "stop", 0, 1, 0.0) for n, reward in enumerate(rewards)
    ]
    config = config_from({}, ["model.name=m", f"train.algorithm={algorithm}"])
    return Selection(config.train.objective.advantage, Code(), None).judge(Group("g", 0, "p", "d", rows))


@pytest.mark.parametrize(
    ("algorithm", "high", "low"),
    [
        ("grpo", 1.5, -0.5),
        ("dapo", 1.5, -0.5),
        ("gspo", 1.5, -0.5),
        ("cispo", 1.5, -0.5),
        ("dr_grpo", 0.75, -0.25),
        ("rloo", 1, -1 / 3),
    ],
)
def test_advantages(algorithm, high, low):
    assert list(judge([1, 0, 0, 0], algorithm).advantages.values()) == pytest.approx([high, low, low, low], abs=1e-5)


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize(
    "rewards", [[0.35] * 8, [0.35, float(np.float32(0.35))], [0.1 + 0.2 - 0.3, 0], [3.0], [-1, -1, None, None]]
)
def test_rounding_and_unscored_samples_give_no_signal(algorithm, rewards):
    verdict = judge(rewards, algorithm)
    assert (verdict.fate, set(verdict.advantages.values())) == ("no_signal", {0.0})
    assert [verdict.fate_of(row) == "failed" for row in verdict.group.rows] == [reward is None for reward in rewards]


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


def test_dapo_refills_groups_with_no_signal_and_penalises_length(train):
    run = train("train.algorithm=dapo", f"reward.functions={TASK}:varied_on_even", "rollout.max_new_tokens=2")
    groups = table(run.ledger()).drop_duplicates("group_id")
    assert groups[groups.fate == "trained"].groupby("step").size().tolist() == [2, 2, 2]
    assert (groups.fate == "no_signal").any()
    assert run.metrics()["reward/length"].max() < -0.9


def test_refilling_is_bounded_and_says_why_it_starves(start, capsys):
    run = start(f"reward.functions={TASK}:constant", "filter.refill=true", "filter.max_refill=2", "run.steps=2").wait()
    assert table(run.ledger()).groupby("step").group_id.nunique().tolist() == [6, 6]
    assert "step 1 starves" in capsys.readouterr().out


def test_lora_trains_publishes_and_exports_its_adapter(train, tmp_path):
    lora = ("model.lora_rank=4", "train.lr=1e-2", "train.kl=0.1", "train.workers=2", f"data.eval={TASK}:held_out")
    train(*lora, f"run.dir={tmp_path}", "run.steps=2")
    run = train(*lora, f"run.dir={tmp_path}")
    assert distance(run, train(*lora)) == 0
    metrics = run.metrics()
    assert metrics.logprob_gap_max.max() < 2e-4
    assert metrics.kl[0] == 0 < metrics.kl[2]
    merged = AutoModelForCausalLM.from_pretrained(run.model_path())
    adapted = peft.PeftModel.from_pretrained(tiny.model(), f"{run.model_path()}/adapter")
    row = table(run.trajectories("split == 'eval' and min_version == 3")).iloc[0]
    for net, agrees in ((merged, True), (adapted, True), (tiny.model(), False)):
        logprobs = tiny.logprobs(net, row.token_ids).detach().numpy()[row.loss_mask[1:]]
        assert np.allclose(logprobs, row.logprobs[row.loss_mask], atol=2e-4) == agrees


def test_episodes_of_several_turns_and_segments_train_only_what_was_sampled(train):
    run = train(f"rollout.agent={TASK}:moody", "data.shuffle=false", "run.steps=2")
    ledger = table(run.ledger())
    assert ledger[ledger.trajectory_id.isna()].fate.tolist() == ["rejected", "failed"]
    rows = table(run.trajectories()).merge(ledger, on="trajectory_id")
    assert rows.groupby("episode_id").advantage.agg(["size", "nunique"]).values.tolist() == [[2, 1]] * 8
    assert rows[rows.segment == 0].groupby("position").advantage.std().tolist() == pytest.approx([1, 1], abs=1e-3)
    assert run.metrics().trained_tokens.sum() == rows.loss_mask.map(sum).sum()
    assert run.metrics().logprob_gap_max.max() < 2e-4


def test_an_advantage_of_the_wrong_shape_stops_the_run(train):
    with pytest.raises(storage.RunError, match="a finite number for each"):
        train(f"train.advantage={TASK}:too_few")
