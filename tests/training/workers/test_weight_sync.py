"""Generators, trainer and the exported model hold the same weights."""

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.runs import TASK, distance, table


def test_sampler_trainer_and_transformers_agree_at_temperature_0_6(train):
    run = train("rollout.temperature=0.6", "run.steps=2")
    rows = table(run.trajectories()).set_index("trajectory_id")
    step = run.tensors()["steps/1"]
    offsets, trained = step["offsets"][:], step["logprobs"][:]
    for number, key in enumerate(step["trajectory_id"][:]):
        row = rows.loc[key]
        expected = tiny.logprobs(tiny.model(), row.token_ids, 0.6).detach().numpy()[row.loss_mask[1:]]
        np.testing.assert_allclose(row.logprobs[row.loss_mask], expected, atol=2e-4)
        own = trained[offsets[number] : offsets[number + 1]]
        np.testing.assert_allclose(own[row.loss_mask], expected, atol=2e-4)
        assert np.isnan(own[~row.loss_mask]).all()
        assert (row.logprobs[~row.loss_mask] == 0).all()
        assert (row.versions == np.where(row.loss_mask, 0, -1)).all()
    assert run.metrics().logprob_gap_max.max() < 2e-4


def test_tied_weights_agree_everywhere_with_two_ranks(train, tmp_path):
    two = ("train.workers=2", f"run.dir={tmp_path}", "train.lr=1e-2")
    export = AutoModelForCausalLM.from_pretrained(train(*two).model_path())
    run = train(*two, "run.steps=4")
    step, rows = run.tensors()["steps/4"], table(run.trajectories("min_version == 3")).set_index("trajectory_id")
    row = rows.loc[step["trajectory_id"][:][0]]
    expected = tiny.logprobs(export, row.token_ids).detach().numpy()[row.loss_mask[1:]]
    np.testing.assert_allclose(row.logprobs[row.loss_mask], expected, atol=2e-4)
    np.testing.assert_allclose(step["logprobs"][: len(row.token_ids)][row.loss_mask], expected, atol=2e-4)
    assert run.metrics().logprob_gap_max.max() < 2e-4
    assert not torch.equal(export.lm_head.weight, tiny.model().lm_head.weight)


def test_lora_trains_publishes_and_exports_its_adapter(train, tmp_path):
    lora = ("model.lora_rank=4", "train.lr=1e-2", "train.kl=0.1", "train.workers=2", f"data.eval={TASK}:held_out")
    train(*lora, f"run.dir={tmp_path}", "run.steps=2")
    run = train(*lora, f"run.dir={tmp_path}")
    assert distance(run, train(*lora)) == 0
    metrics = run.metrics()
    assert metrics.logprob_gap_max.max() < 2e-4
    assert metrics.kl[0] == 0 < metrics.kl[2]
    merged = AutoModelForCausalLM.from_pretrained(run.model_path())
    adapted = peft.PeftModel.from_pretrained(tiny.model(), f"{run.model_path()}/adapter")
    row = table(run.trajectories("split == 'eval' and min_version == 3")).iloc[0]
    for net, agrees in ((merged, True), (adapted, True), (tiny.model(), False)):
        logprobs = tiny.logprobs(net, row.token_ids).detach().numpy()[row.loss_mask[1:]]
        assert np.allclose(logprobs, row.logprobs[row.loss_mask], atol=2e-4) == agrees
