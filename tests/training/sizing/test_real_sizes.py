"""The estimate of a rank's memory, against the real trainer on fake tensors."""

import pytest

from tests import qwen3
from tests.training.sizing import fake_gpu
from training import load_config
from training.sizing import GIB
from training.sizing.estimate import Workload, estimate
from training.sizing.hardware import Hardware

pytestmark = pytest.mark.sizes


def measured_and_estimated(tmp_path, recipe, size, gpus, gib, overrides=(), **shape):
    fake_gpu.add_weights(folder := qwen3.save(tmp_path / "model", size, **shape))
    config = load_config(recipe, f"model.name={folder}", *overrides)
    found = estimate(config, Workload(folder, 40960), Hardware(gpus, gib * GIB))
    ranks = len(found.layout.roles["trainer"])
    measured = fake_gpu.peak(config, tmp_path / "run", found.row, ranks, found.replicas, gib * GIB)
    print(f"{found.row} tokens on {ranks} ranks: {measured / GIB:.1f} GiB, estimated as {found.trainer / GIB:.1f}")
    return measured, found


@pytest.mark.parametrize(
    ("recipe", "size", "gpus"), [("qwen3-4b-lora", "4B", 1), ("qwen3-8b", "8B", 8), ("qwen3-30b-a3b", "30B-A3B", 32)]
)
def test_each_recipe_trains_its_longest_row_in_70_gib(tmp_path, recipe, size, gpus):
    measured, found = measured_and_estimated(tmp_path, recipe, size, gpus, 80)
    assert found.row > 16384
    assert measured < 70 * GIB
    assert found.trainer == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("gpus", "gib", "overrides", "shape"),
    [
        (32, 40, ["train.kl=0.1", "rollout.max_new_tokens=3072"], {}),
        (1, 24, ["train.activation_checkpointing=false"], {"model_type": "gemma2", "vocab_size": 256000}),
        (4, 40, ["rollout.max_new_tokens=1024", "train.micro_batch_tokens=2048"], {"model_type": "qwen3_5_text"}),
    ],
    ids=["replicas and a reference", "capped logits", "recurrent layers"],
)
def test_the_estimate_holds_for_other_models_and_settings(tmp_path, gpus, gib, overrides, shape):
    measured, found = measured_and_estimated(
        tmp_path, "qwen3-8b", "4B", gpus, gib, overrides, num_hidden_layers=4, **shape
    )
    assert found.trainer == pytest.approx(measured, rel=0.15)
