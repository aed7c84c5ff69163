"""Training on stored groups, from the same run or from others."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

import storage
from tests import tiny
from tests.runs import distance, joined, table, uncommitted


def test_replay_mixes_in_this_runs_rows_that_match_and_resumes_exactly(train, tmp_path):
    replay = ("replay.fraction=0.5", "replay.query=reward > 0.5", "replay.window=3", "train.prompts_per_step=4")
    train(*replay, f"run.dir={tmp_path}")
    run = train(*replay, f"run.dir={tmp_path}", "run.steps=5")
    assert distance(run, train(*replay, "run.steps=5")) == 0
    rows = joined(run)
    again, first = rows[rows.fate == "replayed"], rows[rows.fate == "trained"].set_index("trajectory_id")
    assert again.groupby("step").group_id.nunique().to_dict() == {2: 2, 3: 2, 4: 2, 5: 2}
    assert (again.reward > 0.5).all()
    assert (again.advantage.values == first.advantage[again.trajectory_id].values).all()
    assert (again.step.values > first.step[again.trajectory_id].values).all()
    assert run.metrics().logprob_gap[1:].min() > 1e-3


def test_offline_training_starts_no_generator_and_copies_its_rows_in(start, plain_run, reproduce, tmp_path, capsys):
    source = shutil.copytree(plain_run.path, tmp_path / "source")
    run = start(f"replay.sources={source}", "replay.fraction=1").wait()
    assert "Layout: 1 trainer" in capsys.readouterr().out
    shutil.rmtree(source)
    rows = joined(run)
    assert (set(rows.fate), set(rows.run_id), set(rows.split)) == ({"replayed"}, {plain_run.id}, {"train"})
    assert (len(rows), rows.trajectory_id.is_unique, uncommitted(run)) == (24, True, [])
    assert distance(run, reproduce(run)) == 0


def test_fine_tuning_on_a_query_makes_those_rows_likelier(train, plain_run):
    run = train(
        f"replay.sources={plain_run.path}",
        "replay.fraction=1",
        "replay.query=passed",
        "train.algorithm=sft",
        "run.steps=6",
    )
    rows = joined(run).drop_duplicates("trajectory_id")
    assert set(rows.trajectory_id) == set(table(plain_run.trajectories("passed and split == 'train'")).trajectory_id)
    nets = tiny.model(), AutoModelForCausalLM.from_pretrained(run.model_path())
    for row in rows.itertuples():
        before, after = (tiny.logprobs(net, row.token_ids)[row.loss_mask[1:]].sum() for net in nets)
        assert after > before + 1


def test_bad_sources_and_queries_are_refused(start, plain_run, tmp_path):
    other = tiny.save(tmp_path / "model", vocab_size=263)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["novel"])
    tokenizer.save_pretrained(other)
    for overrides, cause in [
        ([f"replay.sources={tmp_path}"], "not a run directory"),
        ([], "nothing to replay"),
        ([f"replay.sources={plain_run.path}", "replay.query=reward > 9"], "matches no row"),
        ([f"replay.sources={plain_run.path}", "replay.query=pased"], "did you mean passed"),
        ([f"replay.sources={plain_run.path}", f"model.name={other}"], "another tokenizer"),
    ]:
        with pytest.raises(storage.InputError, match=cause):
            start("replay.fraction=1", f"run.dir={tmp_path}/new", *overrides)
    assert not (tmp_path / "new").exists()
