import pytest

from storage.errors import InputError
from tests import qwen3
from training import load_config
from training.sizing import GIB
from training.sizing.replicas import choose_replicas


def replicas(folder, *overrides, ranks=16, per_machine=8, gib=80):
    config = load_config(None, f"model.name={folder}", "data.train=x", "rollout.max_new_tokens=16384", *overrides)
    return choose_replicas(config, folder, 40960, ranks, per_machine, gib and gib * GIB)


def test_a_model_is_sharded_within_each_machine_that_holds_it(tmp_path):
    dense, mixture = (qwen3.save(tmp_path / size, size) for size in ("8B", "30B-A3B"))
    assert replicas(dense) == 2
    assert replicas(dense, ranks=32) == 4
    assert replicas(dense, gib=24) == 1
    assert replicas(mixture) == 1
    assert replicas(mixture, gib=140) == 2
    assert replicas(mixture, "model.lora_rank=32") == 2


def test_with_no_choice_the_model_is_not_read():
    assert replicas("nowhere", ranks=8) == replicas("nowhere", ranks=15) == replicas("nowhere", gib=None) == 1
    assert replicas("nowhere", "train.replicas=4") == 4


def test_replicas_must_divide_the_ranks():
    with pytest.raises(InputError, match=r"train\.replicas=3 does not divide the trainer's 16 rank"):
        replicas("nowhere", "train.replicas=3")
