"""Logits come in chunks whatever a model does to them."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollout.model.causal_lm import CausalLM
from tests import tiny
from tests.training.trainer.formulas import assert_gradients
from training.trainer import heads, logprobs

VOCABULARY, HIDDEN, TOKENS = 1009, 64, 600


class MostLogits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.rows, self.alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            self.rows = max(self.rows, result.numel() // VOCABULARY)
            if result.shape[-2:-1] != (HIDDEN,):
                self.alive.add(result.untyped_storage())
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
            found, entropy = logprobs.over_padded_rows(lm, rows, heads.bare if lm.bare_head else heads.own)
        found.sum().backward()
    assert (most.rows, (VOCABULARY,) in kept) == (128, False)
    # The entropy has had no gradient, so its part of the graph still stands.
    assert (entropy.requires_grad, [size for logits in most.alive if (size := logits.nbytes()) > 1e5]) == (True, [])
    gradients = {name: parameter.grad for name, parameter in net.named_parameters()}
    torch.testing.assert_close(found, expected := tiny.logprobs(net, ids, 0.7))
    assert_gradients(net, expected.sum(), gradients)


def test_a_models_own_head_gives_the_entropys_gradient():
    net, ids = tiny.model("cohere"), np.arange(300) % 200 + 2
    rows = [logprobs.Sequence(ids, np.arange(1, len(ids)), np.zeros(0), 0.7)]

    def loss(head):
        found, entropy = logprobs.over_padded_rows(CausalLM(net, torch.device("cpu")), rows, head)
        return found.sum() + entropy.square().sum()

    loss(heads.own).backward()
    assert_gradients(net, loss(heads.whole), {name: parameter.grad for name, parameter in net.named_parameters()})
