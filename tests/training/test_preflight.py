"""What is refused before a cluster starts."""

import pytest

import storage
from tests import tiny
from tests.runs import TASK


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
