"""Rows to train on, and each algorithm's loss over them, written from its formula on plain padded rows."""

import numpy as np
import pyarrow as pa
import torch

from storage import tables
from storage.plan import Plan, PlannedRow
from tests import tiny
from training.config.loading import config_from
from training.planning.assembly import average_of, split_updates

TEMPERATURE = 0.6
ADVANTAGES = [1.5, -0.5, 0.0, -1.0, 0.7, -0.3, 0.9, -1.2]


def make_rows(net):
    """Two groups under one system prompt, with a repeated completion, a prefix of another, and a second turn."""
    chance = np.random.default_rng(0)
    system, first, second, long = (chance.integers(2, 262, size).tolist() for size in (9, 5, 140, 30))
    rows = []
    for prompt, reply in [(first, r) for r in ([7, 8, 9], [7, 8, 9], [7, 8], long)] + [
        (second, r) for r in ([5], [5, 6, 1], long, long[:3])
    ]:
        ids = system + prompt + reply
        mask = np.arange(len(ids)) >= len(system + prompt)
        mask[-20:-12] &= len(reply) < 30
        logprobs = np.r_[0, tiny.logprobs(net, ids, TEMPERATURE).detach()] + chance.normal(0, 0.6, len(ids))
        rows.append({"token_ids": ids, "loss_mask": mask, "logprobs": logprobs * mask, "temperature": TEMPERATURE})
    return rows


def padded(net, rows, temperature):
    """Logprobs, entropies and the mask, each [rows, positions]."""
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row[key]) for row in rows], batch_first=True)
        for key in ("token_ids", "loss_mask")
    )
    distribution = (net(ids).logits[:, :-1] / temperature).log_softmax(-1)
    entropy = -(distribution.exp() * distribution).sum(-1)
    return distribution.gather(-1, ids[:, 1:, None])[..., 0], entropy, mask[:, 1:]


def reference_loss(
    algorithm, net, before, rows, advantages, kl=0.0, entropy_bonus=0.0, importance="truncate", start=None
):
    """`before` is the policy before the step's first update, and `start` the model that the run began with."""
    temperature = 1.0 if algorithm == "sft" else TEMPERATURE
    p, entropy, mask = padded(net, rows, temperature)
    q = padded(before, rows, temperature)[0].detach()
    r = padded(start, rows, temperature)[0].detach() if kl else q
    b = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["logprobs"][1:]).float() for row in rows], batch_first=True)
    a, lengths = torch.tensor(advantages)[:, None], mask.sum(1, keepdim=True)
    ratio, weight = (p - q).exp(), (q - b).exp()
    weight = weight.clamp(max=2) if importance == "truncate" else weight * (weight <= 2)
    if algorithm == "gspo":
        ratio = (((p - q) * mask).sum(1, keepdim=True) / lengths).exp()
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(algorithm, (0.2, 0.2))
    loss = -torch.minimum(ratio * a, ratio.clamp(1 - low, 1 + high) * a) * weight
    if algorithm == "cispo":
        loss = -ratio.detach().clamp(max=5) * a * p * weight
    if algorithm == "sft":
        loss = -a * p
    loss = (loss + kl * ((r - p).exp() - (r - p) - 1) - entropy_bonus * entropy) * mask
    if algorithm == "gspo":
        return (loss / lengths).sum() / len(rows)
    return loss.sum() / (len(rows) * 256 if algorithm == "dr_grpo" else mask.sum())


def write_plan(folder, rows, advantages, overrides, step=1):
    config = config_from({}, ["model.name=any", "train.lr=3e-3", *overrides])
    file = tables.write(folder, tables.new_path("rows", 0), pa.Table.from_pylist(rows, tables.TRAJECTORIES))
    planned = [
        PlannedRow(0, n, str(n), row.get("episode_id", str(n)), "", advantage, int(sum(row["loss_mask"])))
        for n, (row, advantage) in enumerate(zip(rows, advantages))
    ]
    settings = config.train.objective.model_dump() | average_of(planned, config)
    updates = split_updates(planned, config)
    return Plan(step=step, lr=config.train.lr, settings=settings, files=[file], updates=updates).write(folder)


def assert_gradients(net, loss, gradients, tolerance=2e-5):
    net.zero_grad()
    loss.backward()
    assert gradients.keys() == dict(net.named_parameters()).keys()
    expected = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
    found = torch.cat([gradients[name].flatten() for name, _ in net.named_parameters()])
    assert expected.norm() > 0
    assert (found - expected).norm() / expected.norm() < tolerance
