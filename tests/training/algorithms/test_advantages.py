"""Advantages, built in and the user's own."""

import numpy as np
import pytest

import storage
from rollout.code import Code
from storage.groups import Group, Row
from tests.runs import TASK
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


def test_an_advantage_of_the_wrong_shape_stops_the_run(train):
    with pytest.raises(storage.RunError, match="a finite number for each"):
        train(f"train.advantage={TASK}:too_few")
