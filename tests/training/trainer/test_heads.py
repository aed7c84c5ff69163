"""Logits come in chunks whatever a model does to them."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollout.model.causal_lm import CausalLM
from tests import tiny
from tests.training.trainer.formulas import assert_gradients
from training.trainer import heads, logprobs

VOCABULARY, TOKENS = 1009, 600


class MostLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("lfm2", {}), ("gemma2", {"final_logit_softcapping": 2.0}), ("cohere", {}), ("phi", {}), ("opt", {"ffn_dim": 8})],
    ids=["bare", "a cap", "a scale", "a bias", "a body inside another"],
)
def test_no_more_logits_exist_or_are_kept_than_a_chunks(kind, changes, monkeypatch):
    monkeypatch.setattr(heads, "CHUNK", 128 * VOCABULARY)
    monkeypatch.setattr(heads, "KEPT", 0)
    net, kept = tiny.model(kind, vocab_size=VOCABULARY, **changes), []
    lm, ids = CausalLM(net, torch.device("cpu")), np.arange(TOKENS) % 200 + 2
    assert lm.bare_head == (kind in ("lfm2", "opt"))
    rows = [logprobs.Sequence(ids, np.arange(1, TOKENS), np.zeros(0), 0.7)]
    saving = torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t.shape[-1:]), t)[1], lambda t: t)
    with MostLogits() as most:
        with saving:
            found, _ = logprobs.over_padded_rows(lm, rows, heads.bare if lm.bare_head else heads.own)
        found.sum().backward()
    assert (most.rows, (VOCABULARY,) in kept) == (128, False)
    gradients = {name: parameter.grad for name, parameter in net.named_parameters()}
    torch.testing.assert_close(found, expected := tiny.logprobs(net, ids, 0.7))
    assert_gradients(net, expected.sum(), gradients)
