import pyarrow as pa
import pytest

from storage.errors import InputError
from storage.query import Query
from storage.tables import TRAJECTORIES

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
        ("finish_reason in ['length', 'error']", [1]),
        ('"it\'s" in completion', [1]),
        ("'a' not in completion", [1, 2]),
        ("components['format'] > 0 and components.format == 1", [0]),
        ("completion_tokens / 2 == 1.5", [0]),
    ],
)
def test_a_query_selects(text, rows):
    assert Query(text, TRAJECTORIES).rows(ROWS).tolist() == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rewrad > 0", "did you mean reward"),
        ("reward = 1", "does not parse"),
        ("reward > 'high'", "like with like"),
        ("reward", "true or false"),
        ("(reward > 0) & passed", "write and, or, not"),
        ("1 < 2", "names no column"),
        ("", "not a column"),
        ("open('ran', 'w')", "not a column"),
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
