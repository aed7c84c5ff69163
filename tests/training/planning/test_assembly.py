"""A plan's updates, and the average that goes with them."""

from storage.plan import PlannedRow
from training.config.loading import config_from
from training.planning.assembly import average_of, split_updates


def rows_of(episodes):
    return [PlannedRow(0, n, str(n), episode, "g", 1.0, 5) for n, episode in enumerate(episodes)]


def test_updates_hold_whole_episodes_and_count_each_once():
    config = config_from({}, ["model.name=any", "train.algorithm=gspo", "train.updates=2"])
    updates = split_updates(rows_of("aaaabcd"), config)
    assert [("".join(row.episode_id for row in one.rows), one.denominator) for one in updates] == [
        ("aaaab", 2),
        ("cd", 2),
    ]
    assert average_of(rows_of("aaaabcd"), config) == {"average": "episodes"}
    assert average_of(rows_of("abcd"), config) == {"average": "sequences"}
