import math

import pytest
import torch

from litmodel.kernels.dispatch import Kernels, Unchecked
from litmodel.kernels.fallback import linear
from litmodel.kernels.probes import batch_with
from litmodel.model import attention


@pytest.mark.parametrize("rows", [0, 1, 3, 5, 64])
@pytest.mark.parametrize("out_features", [37, 48])
@torch.no_grad()
def test_every_arrangement_is_the_same_product(rows, out_features):
    x, weight, bias = torch.randn(rows, 40)[:, :20], torch.randn(out_features, 20), torch.randn(out_features)
    torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)


def attend(kernels, q, k, v, sinks, window):
    T = len(q)
    where = {"input_pos": torch.arange(T), "input_pos_maxp1": torch.tensor([T]), "cu_seqlens": torch.tensor([0, T])}
    return attention(q, k, v, batch_with(kernels, **where), 0.3, window, None, sinks)


@pytest.mark.parametrize("window", [None, 20])
def test_training_with_sinks_gives_the_same_and_keeps_no_matrix_of_scores(window):
    T, kept = 1025, []  # under a window, the last query is on its own
    inputs = [torch.randn(T, heads, 8) for heads in (2, 1, 1)] + [torch.tensor([-math.inf, 3.0])]
    inputs = [x.double().requires_grad_() for x in inputs]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.numel()), x)[1], lambda x: x):
        ours = attend(Unchecked("fallback"), *inputs, window)
    assert sum(kept) < T * T  # the scores of one of the two heads
    theirs, dy = attend(Kernels(), *inputs, window), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))
