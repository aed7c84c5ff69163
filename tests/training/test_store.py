"""Filtering, curriculum, replay and reproduction: training that the store drives."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

import storage
from tests import tiny
from tests.runs import TASK, distance, history, table, uncommitted
from training.derived import reproducing
from training.job import Job

EASY = f"reward.functions={TASK}:easy_below_six"


def joined(run):
    return table(run.ledger()).merge(
        table(run.trajectories()).drop(columns=["group_id", "prompt_id"]), on="trajectory_id"
    )


@pytest.fixture
def reproduce(client, tmp_path_factory):
    def reproduce(run, *overrides):
        driver = reproducing.prepare(run.path, str(tmp_path_factory.mktemp("again")), overrides, client)
        return Job(driver.session, driver.run).wait(show=False)

    return reproduce


def test_a_filter_decides_which_groups_train_and_refill_replaces_the_others(train):
    for refill in ("false", "true"):
        groups = joined(train(EASY, "filter.groups=pass_rate < 1", f"filter.refill={refill}")).drop_duplicates(
            "group_id"
        )
        assert (groups.fate == groups.passed.map({True: "filtered", False: "trained"})).all()
        counted = groups if refill == "false" else groups[groups.fate == "trained"]
        assert counted.groupby("step").size().tolist() == [2, 2, 2]


def test_easy_prompts_retire_some_are_tried_again_and_a_resume_keeps_the_set(train, tmp_path):
    curriculum = (EASY, "filter.retire_above=0.9", "filter.max_retire_fraction=0.4", "filter.retry_fraction=0.25")
    first = train(*curriculum, f"run.dir={tmp_path}", "run.steps=5").prompts()
    retired = set(first[first.state == "retired"].prompt_id)
    assert (len(first), len(retired), set(first.attempts)) == (10, 4, {4})
    assert set(first[first.state == "retired"].pass_rate) == {1}
    assert sorted(first.recent_pass_rate) == [0] * 4 + [1] * 6
    run = train(*curriculum, f"run.dir={tmp_path}", "run.steps=12")
    drawn = joined(run).groupby("epoch").prompt_id.agg(set)
    assert drawn[1] == drawn[0] - retired
    assert len(drawn[2] & retired) == 1
    assert distance(run, train(*curriculum, "run.steps=12")) == 0

    informed = train(
        EASY, f"filter.history={run.path}", "filter.retire_above=0.9", "filter.max_retire_fraction=1", "run.steps=2"
    )
    assert not table(informed.trajectories()).passed.any()


def test_prompts_with_mixed_groups_are_favoured():
    from storage.groups import Group, Row
    from training.config.loading import config_from
    from training.planning.curriculum import Curriculum

    curriculum = Curriculum(config_from({}, ["model.name=m", "filter.favour_mixed=true"]), 100)
    for passes in (0, 4, 8):
        rows = [Row(None, n, "", str(n), 0.0, n < passes, [], None, "stop", 0, 1, 0.0) for n in range(8)]
        curriculum.observe([Group("g", 0, str(passes), "d", rows)], 1)
    kept = {key: sum(not curriculum.skips(key, position) for position in range(1000)) for key in ("0", "4", "8", "new")}
    assert 200 < kept["0"] == kept["8"] < 400 < 900 < kept["4"] < kept["new"] == 1000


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
    other = tiny.save(tmp_path / "model")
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


def test_an_asynchronous_run_is_reproduced_bit_for_bit(train, reproduce):
    run = train("rollout.workers=2", "train.workers=2", "rollout.max_staleness=2", "run.steps=6", "train.updates=2")
    again = reproduce(run)
    assert run.metrics().staleness_max.max() == 2
    assert distance(run, again) == 0
    assert "bit-equal" in reproducing.distance(history(run), history(again))
    assert table(again.ledger()).equals(table(run.ledger()))
    assert uncommitted(again) == []


def test_a_checkpoint_resumes_on_another_number_of_ranks_and_that_is_reproduced(train, reproduce, plain_run, tmp_path):
    for steps, ranks in ((1, 2), (2, 1), (3, 2)):
        run = train(f"run.dir={tmp_path}", f"run.steps={steps}", f"train.workers={ranks}")
    assert [outcome.execution.ranks for outcome in history(run).outcomes.values()] == [2, 1, 2]
    # A step moves each weight by about 1e-3.
    assert distance(run, plain_run) < 5e-5
    assert distance(run, reproduce(run)) == 0


def test_overrides_make_an_experiment_on_identical_data(plain_run, reproduce):
    run = reproduce(plain_run, "train.lr=1e-2", "train.algorithm=dr_grpo")
    rows = joined(run)
    assert rows.trajectory_id.tolist() == joined(plain_run).trajectory_id.tolist()
    assert rows.advantage.tolist() == pytest.approx(
        (rows.reward - rows.groupby("group_id").reward.transform("mean")).tolist()
    )
    assert run.metrics().lr.tolist() == [1e-2] * 3
    assert f"at most {distance(run, plain_run):.3g}" in reproducing.distance(history(plain_run), history(run))
    with pytest.raises(storage.InputError, match=r"rollout\.temperature cannot change"):
        reproduce(plain_run, "rollout.temperature=0.5")
    with pytest.raises(storage.InputError, match="already holds a run"):
        reproducing.prepare(plain_run.path, run.path, [])
