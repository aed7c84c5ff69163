"""The trainer's gradients against a plain, padded reference that is written here from the formulas."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from dataflow.cluster import Cluster
from dataflow.group import Each, WorkerGroup
from storage import tables, tensors
from storage.events import Execution
from storage.folder import Folder
from storage.plan import Plan, PlannedRow
from tests import tiny
from tests.faulty import RecordingRank
from training.config.keys import TensorsConfig
from training.config.loading import changed
from training.planning.updates import split_updates
from training.trainer.messages import PolicySetup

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


def reference_loss(algorithm, net, before, rows, advantages, kl=0.0, entropy_bonus=0.0, importance="truncate"):
    temperature = 1.0 if algorithm == "sft" else TEMPERATURE
    p, entropy, mask = padded(net, rows, temperature)
    q = padded(before, rows, temperature)[0].detach()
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
    loss = (loss + kl * ((q - p).exp() - (q - p) - 1) - entropy_bonus * entropy) * mask
    if algorithm == "gspo":
        return (loss / lengths).sum() / len(rows)
    return loss.sum() / (len(rows) * 256 if algorithm == "dr_grpo" else mask.sum())


@pytest.fixture(scope="module")
def cluster(client):
    with Cluster.join(client, "trainer tests", 60, 30) as cluster:
        yield cluster


@pytest.fixture
def step(cluster, tmp_path):
    """Takes one step on real ranks. Gives the result, and the weights and gradients of each update."""

    def step(model, rows, *overrides, ranks=1, budget=4096, advantages=ADVANTAGES, **setup):
        folder, config = Folder(tmp_path / "run"), changed({}, [f"model.name={model}", "train.lr=3e-3", *overrides])
        file = tables.write(folder, tables.place("rows", 0), pa.Table.from_pylist(rows, tables.TRAJECTORIES))
        planned = [
            PlannedRow(0, n, str(n), "", "", a, int(sum(r["loss_mask"])))
            for n, (r, a) in enumerate(zip(rows, advantages))
        ]
        settings, updates = config.train.objective.model_dump(), split_updates(planned, config)
        plan = Plan(step=1, lr=config.train.lr, settings=settings, files=[file], updates=updates)
        arguments = (PolicySetup(model, **setup), Each(range(ranks)), ranks, "127.0.0.1", (), 1, 60)
        group = WorkerGroup(cluster, cluster.workers().result()[:ranks], "trainer", RecordingRank, *arguments)
        try:
            why_no_tree = group.join(*group[0].listen().result(), []).result()[0]
            execution = Execution(ranks=ranks, threads=1, micro_batch_tokens=budget)
            result = group.train(folder, plan.write(folder), execution, TensorsConfig(enabled=False)).result()[0]
            tensors.create_groups(folder)
            arrays = {name: array[:] for name, array in tensors.open_group(folder, result.files)["steps/1"].arrays()}
            return result, group[0].recorded().result(), why_no_tree, arrays
        finally:
            group.close().result()

    return step


def assert_gradients(net, loss, gradients):
    net.zero_grad()
    loss.backward()
    assert gradients.keys() == dict(net.named_parameters()).keys()
    expected = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
    found = torch.cat([gradients[name].flatten() for name, _ in net.named_parameters()])
    assert expected.norm() > 0
    assert (found - expected).norm() / expected.norm() < 2e-5


@pytest.mark.parametrize(("kind", "changes"), tiny.ARCHITECTURES)
def test_gradients_equal_those_of_padded_rows(step, kind, changes, tmp_path):
    net = tiny.model(kind, **changes)
    rows = make_rows(net)
    result, updates, why_no_tree, _ = step(tiny.save(tmp_path / "model", kind, **changes), rows)
    assert bool(why_no_tree) == bool(changes.get("sliding_window") or kind == "lfm2")
    loss = reference_loss("grpo", net, net, rows, ADVANTAGES)
    assert result.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_gradients(net, loss, updates[0][1])


@pytest.mark.parametrize(("ranks", "budget"), [(1, 4096), (2, 40)])
@pytest.mark.parametrize(
    ("algorithm", "extra"),
    [(name, {}) for name in ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "sft")]
    + [("grpo", {"kl": 0.5, "entropy_bonus": 0.1, "importance": "mask"})],
)
def test_each_algorithm_matches_its_formula_over_two_updates(step, tiny_model, algorithm, extra, ranks, budget):
    net, before = tiny.model(), tiny.model()
    rows = make_rows(net)
    overrides = [f"train.{key}={value}" for key, value in (extra | {"algorithm": algorithm, "updates": 2}).items()]
    result, updates, _, _ = step(tiny_model, rows, *overrides, ranks=ranks, budget=budget)
    losses = []
    for half, (weights, gradients) in zip((slice(4), slice(4, 8)), updates, strict=True):
        net.load_state_dict(weights, strict=False)
        losses.append(reference_loss(algorithm, net, before, rows[half], ADVANTAGES[half], **extra))
        assert_gradients(net, losses[-1], gradients)
    assert result.metrics["loss"] == pytest.approx(sum(losses).item() / 2, rel=1e-4, abs=1e-6)
    assert algorithm in ("sft", "cispo") or result.metrics["clip_fraction"] > 0


@pytest.mark.parametrize(
    ("ranks", "budget", "count", "setup"),
    [
        (1, 40, 8, {}),
        (2, 4096, 8, {}),
        (2, 170, 8, {"activation_checkpointing": True}),
        (3, 1, 8, {}),
        (2, 4096, 1, {}),
    ],
    ids=["one rank accumulates", "even", "uneven", "a row at a time", "one rank has nothing"],
)
def test_several_ranks_equal_one(step, tiny_model, ranks, budget, count, setup):
    net = tiny.model()
    rows = make_rows(net)[:count]
    _, updates, _, _ = step(tiny_model, rows, ranks=ranks, budget=budget, **setup)
    assert_gradients(net, reference_loss("grpo", net, net, rows, ADVANTAGES[:count]), updates[0][1])


def test_the_update_is_torchs_adamw_with_clipping(step, tiny_model):
    overrides = ("train.updates=3", "train.weight_decay=0.1", "train.max_grad_norm=0.05", "train.betas=[0.8, 0.9]")
    result, updates, _, _ = step(tiny_model, make_rows(net := tiny.model()), *overrides, ranks=2)
    optimiser, norms = torch.optim.AdamW(net.parameters(), 3e-3, (0.8, 0.9), weight_decay=0.1), []
    for weights, gradients in updates:
        for name, parameter in net.named_parameters():
            torch.testing.assert_close(weights[name], parameter.detach(), atol=2e-6, rtol=0)
            parameter.grad = gradients[name]
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 0.05).item())
        optimiser.step()
    assert result.metrics["grad_norm"] == pytest.approx(np.mean(norms), rel=1e-4)


@pytest.mark.parametrize(("ranks", "budget"), [(1, 4096), (1, 100), (2, 100)])
def test_micro_batch_means_are_not_averaged(step, tiny_model, ranks, budget):
    rows = [
        {"token_ids": [2] + [token] * size, "loss_mask": [False] + [True] * size, "logprobs": [0.0] * (size + 1)}
        for token, size in ((3, 100), (4, 900))
    ]
    result, *_ = step(tiny_model, rows, "train.importance=none", ranks=ranks, budget=budget, advantages=[-2.0, -0.5])
    assert result.metrics["loss"] == pytest.approx(0.65)


def test_rows_with_no_advantage_are_skipped_and_still_in_the_denominator(step, tiny_model):
    rows = make_rows(tiny.model())
    result, _, _, arrays = step(tiny_model, rows, "train.importance=none")
    tokens = sum(row["loss_mask"].sum() for row in rows)
    assert result.metrics["trained_tokens"] == tokens - 2
    for row, advantage, weights in zip(rows, ADVANTAGES, np.split(arrays["loss_weight"], arrays["offsets"][1:-1])):
        expected = np.where(row["loss_mask"] & (advantage != 0), advantage / tokens, np.nan)
        np.testing.assert_allclose(weights, expected, rtol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bfloat16_compute_stays_close(step, tiny_model, ranks):
    rows = make_rows(net := tiny.model())
    _, updates, _, _ = step(tiny_model, rows, dtype="bfloat16", ranks=ranks)
    reference_loss("grpo", net, net, rows, ADVANTAGES).backward()
    for name, parameter in net.named_parameters():
        assert updates[0][0][name].dtype == torch.float32
        assert torch.cosine_similarity(parameter.grad.flatten(), updates[0][1][name].flatten(), 0) > 0.99
