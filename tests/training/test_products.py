"""The trainer's matrix products, against torch's own."""

import copy
import subprocess
import sys

import pytest
import torch

from training.trainer import products


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("piece", [1, 20, 1000])
def test_a_product_is_added_in_place_in_pieces_of_any_size(monkeypatch, dtype, piece):
    monkeypatch.setattr(products, "PIECE", piece)
    total, left, right = (torch.randn(shape, dtype=dtype) for shape in ((11, 6), (5, 11), (5, 6)))
    expected = total + left.T @ right
    assert products.add_product(total, left.T, right) is total
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(7,), (1, 7), (3, 7), (1,), (0,)])
def test_a_linear_layer_keeps_its_outputs_and_gradients(rows, bias, frozen):
    plain = torch.nn.Linear(6, 4, bias).requires_grad_(not frozen)
    ours, inputs = copy.deepcopy(plain), torch.randn(*rows, 12)[..., ::2].requires_grad_()
    products.use_in_linear_layers(ours)

    def results(layer):
        outputs, trained = layer(inputs), [inputs, *(p for p in layer.parameters() if p.requires_grad)]
        # A plain sum's gradient is one number seen through strides of 0.
        losses = outputs.sum(), outputs.square().sum()
        return outputs, [torch.autograd.grad(loss, trained, retain_graph=True) for loss in losses]

    torch.testing.assert_close(results(ours), results(plain))


MANY_SHAPES = """
import psutil, torch
from training.trainer.products import product
for rows in range(1, 1000):
    product(torch.ones(rows, 64), torch.ones(64, 64))
    if rows in (200, 999):
        print(psutil.Process().memory_info().rss >> 20)
"""


def test_memory_does_not_grow_with_the_number_of_shapes():
    early, late = map(int, subprocess.check_output([sys.executable, "-c", MANY_SHAPES]).split())
    assert late - early < 40
