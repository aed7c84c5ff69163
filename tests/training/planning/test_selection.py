"""Which groups are trained, and what takes the others' turn."""

from tests.runs import TASK, joined, table

EASY = f"reward.functions={TASK}:easy_below_six"


def test_a_filter_decides_which_groups_train_and_refill_replaces_the_others(train):
    for refill in ("false", "true"):
        groups = joined(train(EASY, "filter.groups=pass_rate < 1", f"filter.refill={refill}")).drop_duplicates(
            "group_id"
        )
        assert (groups.fate == groups.passed.map({True: "filtered", False: "trained"})).all()
        counted = groups if refill == "false" else groups[groups.fate == "trained"]
        assert counted.groupby("step").size().tolist() == [2, 2, 2]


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
