import json
import math

import pyarrow as pa
import pytest

from storage.errors import InputError
from storage.query import Query
from storage.tables import TRAJECTORIES
from tests.written import Written, row
from training.cli import execute
from training.planning.selection import SUMMARY

ROWS = pa.Table.from_pylist(
    [
        {"reward": 1.0, "passed": True, "completion": "Paris", "completion_tokens": 3, "components": {"format": 1.0}},
        {
            "reward": 0.25,
            "passed": False,
            "completion": "it's Rome",
            "completion_tokens": 300,
            "finish_reason": "length",
        },
        {"completion": "", "completion_tokens": 1, "error": "boom"},
    ],
    TRAJECTORIES,
)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("passed", [0]),
        ("not passed", [1]),
        ("passed == true or completion_tokens > 100", [0, 1]),
        ("0 < reward < 1", [1]),
        (" reward >= -1\n and error is None ", [0, 1]),
        ("reward == None", [2]),
        ("reward not in [1] and not passed in [1]", [1, 2]),
        ("finish_reason in ['length', 'error']", [1]),
        ('"it\'s" in completion', [1]),
        ("'a' not in completion", [1, 2]),
        ("components['format'] > 0 and components.format == 1", [0]),
        ("completion_tokens / 2 == 1.5", [0]),
    ],
)
def test_a_query_selects(text, rows):
    assert Query(text, TRAJECTORIES).rows(ROWS).tolist() == rows


ODD = pa.Table.from_pylist(
    [
        {"reward": 0.0, "completion_tokens": 0, "seed": 2**63 - 1, "components": {"a": 0.0}},
        {"reward": math.nan, "completion_tokens": 2**31 - 1, "seed": -(2**63), "components": {"a": math.inf}},
        {"reward": 2.0, "completion_tokens": 4, "seed": 3, "components": {"a": 1.0}},
    ],
    TRAJECTORIES,
)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1 / reward < 100", [2]),
        ("not (1 / reward > 100)", [2]),
        ("reward / reward != 5", [2]),
        ("8 / completion_tokens >= 2", [2]),
        ("8 / completion_tokens not in [2]", [1]),
        ("reward / 0 > 0 or seed == 3", [2]),
        ("reward > 1 / 0", []),
        ("1 / reward is None", [0, 1]),
        ("not reward > 1", [0]),
        ("reward != 2", [0]),
        ("reward not in [2]", [0]),
        ("seed * seed > 9 and seed + seed != 0", [0, 1]),
        ("seed > 0.5", [0, 2]),
        ("seed == 9223372036854775806", []),
        ("seed in [3.0, 0.5]", [2]),
        ("completion_tokens in [4, 1099511627776]", [2]),
        ("completion_tokens < 1099511627776", [0, 1, 2]),
        ("reward < 9007199254740993", [0, 2]),
        ("not reward * 1e308 < 0", [0]),
        ("not components.a - components.a > 0", [0, 2]),
        ("reward in []", []),
    ],
)
def test_what_has_no_value_matches_nothing_and_raises_nothing(text, rows):
    assert Query(text, TRAJECTORIES).rows(ODD).tolist() == rows
    assert Query(text, TRAJECTORIES).rows(TRAJECTORIES.empty_table()).tolist() == []


def test_show_blames_no_file_for_a_division_by_zero(tmp_path, capsys):
    run = Written(tmp_path / "run").step([row("a", "b", reward=0.0), row("c", "d", reward=2.0)])
    assert execute(["show", run.path, "--query", "1 / reward < 100"]) == 0
    assert "1 rollout(s) match." in capsys.readouterr().out


def test_a_group_of_equal_rewards_does_not_match_a_ratio():
    groups = [{"reward_mean": mean, "reward_std": std} for mean, std in ((0, 0), (1, 0), (0.5, 0.5))]
    assert Query("reward_mean / reward_std < 100", SUMMARY).rows(pa.Table.from_pylist(groups, SUMMARY)).tolist() == [2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rewrad > 0", "did you mean reward"),
        ("reward = 1", "does not parse"),
        ("reward > 'high'", "like with like"),
        ("reward", "true or false"),
        ("completion * 1 > 0", "like with like"),
        ("(reward > 0) & passed", "write and, or, not"),
        ("1 < 2", "names no column"),
        ("", "not a column"),
        ("open('ran', 'w')", "the only function"),
        ("completion.__class__ == 1", "like with like"),
        ("passed or " * 2000 + "passed", "10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_query_is_refused_with_its_cause(text, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        Query(text, TRAJECTORIES)
    assert not list(tmp_path.iterdir())


DATA = [
    {"kind": "agg", "level": 3, "hard": True, "info": {"tags": ["a", "b"]}},
    {"kind": "join", "level": "12", "hard": "false", "info": '{"tags": ["b"]}'},
    {"level": [1], "info": 7},
]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('row["kind"] == "agg"', [0]),
        ('row.kind != "agg"', [1]),
        ("row.kind is None", [2]),
        ("2 < row.level <= 12 and row.level * 2 > 6", [1]),
        ("row.level in [3, 4]", [0]),
        ('row.kind in ["join"]', [1]),
        ("row.hard", [0]),
        ("not row.hard or row.hard == true", [0, 1]),
        ('row["info"]["tags"][-1] == "b"', [0, 1]),
        ('"a" in row.info.tags', [0]),
        ('matches(row.kind, "^j")', [1]),
        (r'matches(completion, "(?i)^PAR|\d")', [0, 2]),
        (r'not matches(completion, r"\bRome\b")', [0, 2]),
    ],
)
def test_the_datas_own_columns_and_patterns(text, rows):
    cells = [{"row": json.dumps(one), "completion": said} for one, said in zip(DATA, ("Paris", "in Rome", "Romeo 2"))]
    assert Query(text, TRAJECTORIES).rows(pa.Table.from_pylist(cells, TRAJECTORIES)).tolist() == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('kind == "agg"', r'write row\["kind"\]'),
        ('matches(completion, "(?<=a)b")', "no lookaround"),
        (r'matches(completion, "\bRome")', "backspace"),
        ("len(completion) > 3", "the only function is"),
        ('matches(reward, "1")', "like with like"),
    ],
)
def test_mistakes_with_those_are_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        Query(text, TRAJECTORIES)
