"""The GPU's way to logprobs, traced by torch.compile on a CPU: all of it but the kernels."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rollout.model import attention, flex
from rollout.model.causal_lm import CausalLM
from tests import tiny
from tests.training.trainer.formulas import TEMPERATURE, assert_gradients, make_rows, padded
from training.trainer import activations, compiled
from training.trainer.logprobs import Sequence

CPU = torch.device("cpu")


@pytest.fixture
def compiler(monkeypatch):
    counter, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counter, **options))
    # It refuses gradients on a CPU, for which only the kernel is missing.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    for module, name in ((flex, "_kernel"), (compiled, "_fused_head")):
        once = getattr(module, name).__wrapped__()
        monkeypatch.setattr(module, name, lambda once=once: once)
    yield counter
    torch.compiler.reset()


def test_gradients_are_exact_and_no_new_length_is_compiled(compiler, monkeypatch):
    monkeypatch.setattr(compiled, "CHUNK", 30 * 262)
    net, plain = tiny.model(), tiny.model()
    lm = CausalLM(net, CPU)
    net.config._attn_implementation = attention.IMPLEMENTATION
    for layer, again in zip(net.model.layers, (False, True)):
        layer.forward = activations.checkpointed(compiled.fused(layer.forward), again, CPU)
    rows, counts = make_rows(plain), []
    long = [rows[0] | {"token_ids": [n % 262 for n in range(700)], "loss_mask": np.arange(700) > 600}]
    for batch in (rows + long, rows[:2], rows[3:], long):
        sequences = [
            Sequence(np.array(row["token_ids"]), np.flatnonzero(row["loss_mask"]), np.zeros(0), TEMPERATURE)
            for row in batch
        ]
        net.zero_grad()
        logprobs, entropy = compiled.over_tree(lm, sequences, compiled.head, [None])
        (logprobs.sum() + entropy.square().sum()).backward()
        expected, expected_entropy, mask = padded(plain, batch, TEMPERATURE)
        torch.testing.assert_close((logprobs, entropy), (expected[mask], expected_entropy[mask]))
        loss = expected[mask].sum() + expected_entropy[mask].square().sum()
        assert_gradients(plain, loss, {name: parameter.grad for name, parameter in net.named_parameters()})
        counts.append(compiler.frame_count)
    assert counts[0] <= 4 and len(set(counts)) == 1, counts
