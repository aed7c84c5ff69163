"""Whole runs of a tiny model on real Dask workers."""

import json

import pandas as pd
import pytest

import storage
from tests import tiny
from tests.runs import TASK, history, table


def test_the_reward_is_learnt(train):
    run = train(f"reward.functions={TASK}:stops", "run.steps=25", "train.lr=1e-2", "rollout.group_size=16")
    rewards = run.metrics().reward_mean
    assert rewards[:2].mean() < 0.3 < 0.8 < rewards[-5:].mean()
    # The pad token is the EOS, and the prompt holds one too: only the sampled one is in the loss.
    row = table(run.trajectories("finish_reason == 'stop'")).iloc[-1]
    assert row.loss_mask[row.token_ids == tiny.EOS].tolist() == [False, True]


def test_an_asynchronous_run_overlaps_and_keeps_its_staleness_bound(train):
    run = train(
        "rollout.workers=2", "train.workers=2", "rollout.max_staleness=2", "run.steps=8", "rollout.max_new_tokens=48"
    )
    rows = table(run.trajectories()).merge(table(run.ledger()), on="trajectory_id")
    assert (len(rows), set(rows.fate)) == (64, {"trained"})
    age = rows.step - 1 - rows.versions.map(lambda versions: versions[versions >= 0].min())
    assert (age.min(), age.max()) == (0, 2)
    assert (age == rows.staleness).all()
    log = history(run)
    begun = rows.started_at.map(pd.Timestamp.timestamp)
    training = [(log.plans[step].time, log.outcomes[step].time) for step in log.plans]
    assert any(((begun < end) & (begun + rows.generate_seconds > start)).any() for start, end in training)


def test_a_straggler_is_waited_for(train):
    run = train(f"rollout.agent={TASK}:one_straggler", "rollout.max_staleness=1", "data.shuffle=false", "run.steps=5")
    rows = table(run.trajectories()).merge(table(run.ledger()), on="trajectory_id")
    assert rows.generate_seconds.max() > 3
    assert (len(rows), set(rows.fate), rows.staleness.max()) == (40, {"trained"}, 1)
    assert (rows.step == rows.position // 2 + 1).all()


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("change", "fates"),
    [
        (f"data.train={{path='{TASK}:prompts', limit=1}}", {"trained"}),
        ("filter.groups=reward_mean > 9", {"filtered"}),
        (f"reward.functions={TASK}:constant", {"no_signal"}),
        ("replay.fraction=0.5", {"trained", "replayed"}),
    ],
    ids=["one prompt", "everything filtered", "no signal", "nothing to replay yet"],
)
def test_the_loop_neither_starves_nor_deadlocks(train, staleness, change, fates):
    run = train(change, f"rollout.max_staleness={staleness}")
    assert set(table(run.ledger()).fate) == fates
    assert run.metrics().applied.tolist() == [float("trained" in fates)] * 3


def test_overlong_prompts_are_skipped_and_counted(train, tmp_path):
    # The template adds 19 tokens, and each x is one.
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": "x" * n}) for n in (12, 10, 11)))
    run = train(f"data.train={tmp_path}/p.jsonl", "data.max_prompt_tokens=30", "data.shuffle=false")
    assert set(table(run.trajectories()).prompt_tokens) == {29, 30}
    assert run.metrics().skipped_prompts.tolist() == [1, 1, 1]


def test_a_reward_that_raises_on_some_samples_leaves_them_unscored(start, capsys):
    run = start(f"reward.functions={TASK}:raises_on_odd").wait()
    rows = table(run.trajectories()).merge(table(run.ledger()), on="trajectory_id")
    odd = rows.token_ids.map(lambda ids: ids[-1] % 2 == 1)
    assert 0 < odd.sum() == run.metrics().unscored.sum()
    assert (rows.reward.isna() == odd).all()
    assert ((rows.fate == "failed") == odd).all()
    assert "ValueError: odd" in capsys.readouterr().out


def test_a_reward_that_always_raises_stops_the_run_until_it_is_mended(start, train, tmp_path, capsys):
    with pytest.raises(storage.RunError, match=r"(?s)task\.py.*in always_raises.*ZeroDivisionError"):
        train(f"reward.functions={TASK}:always_raises", f"run.dir={tmp_path}")
    assert storage.open_run(tmp_path).status == "failed"
    fates = table(start(f"run.dir={tmp_path}").wait().ledger()).fate.value_counts().to_dict()
    assert fates == {"trained": 24, "failed": 8}
    assert "ZeroDivisionError" not in capsys.readouterr().out


def test_episodes_of_several_turns_and_segments_train_only_what_was_sampled(train):
    run = train(f"rollout.agent={TASK}:moody", "data.shuffle=false", "run.steps=2")
    ledger = table(run.ledger())
    assert ledger[ledger.trajectory_id.isna()].fate.tolist() == ["rejected", "failed"]
    rows = table(run.trajectories()).merge(ledger, on="trajectory_id")
    assert rows.groupby("episode_id").advantage.agg(["size", "nunique"]).values.tolist() == [[2, 1]] * 8
    assert rows[rows.segment == 0].groupby("position").advantage.std().tolist() == pytest.approx([1, 1], abs=1e-3)
    assert run.metrics().trained_tokens.sum() == rows.loss_mask.map(sum).sum()
    assert run.metrics().logprob_gap_max.max() < 2e-4
