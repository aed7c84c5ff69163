"""Whole runs of a tiny model on real Dask workers."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from transformers import AutoModelForCausalLM, AutoTokenizer

import storage
from tests import tiny
from tests.runs import TASK, distance, history, table, uncommitted, until


def test_a_finished_run_opens_with_plain_tools(plain_run):
    rows = pd.read_parquet(f"{plain_run.path}/trajectories")
    assert rows.split.value_counts().to_dict() == {"train": 24, "eval": 8}
    assert rows.trajectory_id.is_unique
    assert json.loads(rows.messages[0])[-1]["role"] == "assistant"
    assert sorted(rows.trajectory_id) == sorted(table(plain_run.trajectories()).trajectory_id)
    assert len(pd.read_parquet(f"{plain_run.path}/ledger")) == 24
    metrics = pd.read_parquet(f"{plain_run.path}/metrics").query("dataset.isna() and name == 'reward_mean'")
    assert metrics.sort_values("step").value.tolist() == plain_run.metrics().reward_mean.tolist()
    assert set(pd.read_parquet(f"{plain_run.path}/evals").step) == {0, 3}
    assert sorted(zarr.open_group(f"{plain_run.path}/tensors", mode="r")["steps"].keys()) == ["1", "2", "3"]
    model = AutoModelForCausalLM.from_pretrained(plain_run.model_path())
    assert model.dtype == torch.float32
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(plain_run.model_path()).chat_template == tiny.CHATML
    assert uncommitted(plain_run) == []
    assert (plain_run.status, plain_run.step, plain_run.verify()) == ("finished", 3, [])


def test_weights_are_as_open_to_a_team_as_any_new_file(plain_run, tmp_path):
    (tmp_path / "new").touch()
    assert {path.stat().st_mode for path in Path(plain_run.path).rglob("*.safetensors")} == {
        (tmp_path / "new").stat().st_mode
    }


def test_metrics_describe_the_stored_rows(plain_run):
    rows = table(plain_run.trajectories("split == 'train'")).merge(table(plain_run.ledger()), on="trajectory_id")
    metrics = plain_run.metrics().set_index("step")
    by_step = rows.groupby("step")
    np.testing.assert_allclose(metrics.reward_mean, by_step.reward.mean())
    np.testing.assert_allclose(metrics.pass_rate, by_step.reward.agg(lambda rewards: (rewards >= 1).mean()))
    np.testing.assert_allclose(metrics.length_mean, by_step.completion_tokens.mean())
    np.testing.assert_allclose(
        metrics.entropy, [np.nanmean(plain_run.tensors()[f"steps/{n}/entropy"]) for n in (1, 2, 3)], 1e-5
    )
    phases = metrics[[f"{name}_seconds" for name in ("generate", "plan", "train", "save", "publish", "evaluate")]]
    np.testing.assert_allclose(phases.sum(axis=1), metrics.seconds, rtol=0.2)
    assert (metrics.grad_norm > 0).all()
    assert (metrics[["clip_fraction", "no_signal_fraction", "staleness_max"]] == 0).all(axis=None)


def test_sampler_trainer_and_transformers_agree_at_temperature_0_6(train):
    run = train("rollout.temperature=0.6", "run.steps=2")
    rows = table(run.trajectories()).set_index("trajectory_id")
    step = run.tensors()["steps/1"]
    offsets, trained = step["offsets"][:], step["logprobs"][:]
    for number, key in enumerate(step["trajectory_id"][:]):
        row = rows.loc[key]
        expected = tiny.logprobs(tiny.model(), row.token_ids, 0.6).detach().numpy()[row.loss_mask[1:]]
        np.testing.assert_allclose(row.logprobs[row.loss_mask], expected, atol=2e-4)
        own = trained[offsets[number] : offsets[number + 1]]
        np.testing.assert_allclose(own[row.loss_mask], expected, atol=2e-4)
        assert np.isnan(own[~row.loss_mask]).all()
        assert (row.logprobs[~row.loss_mask] == 0).all()
        assert (row.versions == np.where(row.loss_mask, 0, -1)).all()
    assert run.metrics().logprob_gap_max.max() < 2e-4


def test_with_top_p_the_run_says_why_the_ratio_is_not_one(start, capsys):
    run = start("rollout.top_p=0.5", "run.steps=1").wait()
    assert run.metrics().logprob_gap[0] > 0.1
    assert "rollout.top_p" in capsys.readouterr().out


def test_the_reward_is_learnt(train):
    run = train(f"reward.functions={TASK}:stops", "run.steps=25", "train.lr=1e-2", "rollout.group_size=16")
    rewards = run.metrics().reward_mean
    assert rewards[:2].mean() < 0.3 < 0.8 < rewards[-5:].mean()
    # The pad token is the EOS, and the prompt holds one too: only the sampled one is in the loss.
    row = table(run.trajectories("finish_reason == 'stop'")).iloc[-1]
    assert row.loss_mask[row.token_ids == tiny.EOS].tolist() == [False, True]


def test_tied_weights_agree_everywhere_with_two_ranks(train, tmp_path):
    two = ("train.workers=2", f"run.dir={tmp_path}", "train.lr=1e-2")
    export = AutoModelForCausalLM.from_pretrained(train(*two).model_path())
    run = train(*two, "run.steps=4")
    step, rows = run.tensors()["steps/4"], table(run.trajectories("min_version == 3")).set_index("trajectory_id")
    row = rows.loc[step["trajectory_id"][:][0]]
    expected = tiny.logprobs(export, row.token_ids).detach().numpy()[row.loss_mask[1:]]
    np.testing.assert_allclose(row.logprobs[row.loss_mask], expected, atol=2e-4)
    np.testing.assert_allclose(step["logprobs"][: len(row.token_ids)][row.loss_mask], expected, atol=2e-4)
    assert run.metrics().logprob_gap_max.max() < 2e-4
    assert not torch.equal(export.lm_head.weight, tiny.model().lm_head.weight)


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


def test_a_stopped_and_resumed_run_ends_with_the_same_weights(start, train, tmp_path):
    common = (
        "run.steps=12",
        "checkpoint.every=4",
        "rollout.workers=2",
        "train.schedule=cosine",
        "train.warmup_steps=2",
    )
    for reached in (2, 6):
        job = start(*common, f"run.dir={tmp_path}")
        until(lambda: job.run.step >= reached)  # noqa: B023
        job.stop()
        assert (job.status, job.run.status) == ("stopped", "stopped")
    resumed, straight = train(*common, f"run.dir={tmp_path}"), train(*common)
    assert distance(resumed, straight) == 0
    rows = table(resumed.trajectories())
    assert len(rows) == 96
    assert rows[rows.epoch < 2].groupby(["epoch", "prompt_id"]).group_id.nunique().tolist() == [1] * 20
    assert uncommitted(resumed) == []
    np.testing.assert_allclose(resumed.metrics().lr[[0, 1, 2, 7]], [5e-4, 1e-3, 1e-3, 5e-4])


def test_a_finished_run_is_left_alone_and_can_be_extended_with_a_new_rate(train, tmp_path):
    train(f"run.dir={tmp_path}")
    before = sorted(Path(tmp_path).rglob("*"))
    assert train(f"run.dir={tmp_path}").step == 3
    assert sorted(Path(tmp_path).rglob("*")) == before
    run = train(f"run.dir={tmp_path}", "run.steps=4", "train.lr=0.5")
    assert run.metrics().lr.tolist() == [1e-3] * 3 + [0.5]
    assert run.config["train"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("run.seed=1", "run.seed"),
        ("model.lora_rank=2", "model.lora_rank"),
        (f"data.train={TASK}:held_out", "data.train"),
    ],
)
def test_a_resume_that_would_change_the_meaning_of_the_run_is_refused(start, plain_run, change, named):
    with pytest.raises(storage.InputError, match=named):
        start(f"run.dir={plain_run.path}", change)


def test_a_resume_with_another_model_is_refused(start, plain_run, tmp_path):
    with pytest.raises(storage.InputError, match="other weights"):
        start(f"run.dir={plain_run.path}", f"model.name={tiny.save(tmp_path, seed=1)}")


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


def test_a_reward_that_always_raises_stops_the_run_until_it_is_mended(train, tmp_path):
    with pytest.raises(storage.RunError, match=r"(?s)task\.py.*in always_raises.*ZeroDivisionError"):
        train(f"reward.functions={TASK}:always_raises", f"run.dir={tmp_path}")
    assert storage.open_run(tmp_path).status == "failed"
    fates = table(train(f"run.dir={tmp_path}").ledger()).fate.value_counts().to_dict()
    assert fates == {"trained": 24, "failed": 8}


def test_start_works_inside_a_running_event_loop(start):
    async def cell():
        return start("run.steps=1").wait(show=False).step

    assert asyncio.run(cell()) == 1


def test_a_borrowed_cluster_is_left_as_it_was_found(client, plain_run):
    def members():
        from dataflow import host

        return len(host._members)

    assert set(client.run(members).values()) == {0}
    until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)), 10)
