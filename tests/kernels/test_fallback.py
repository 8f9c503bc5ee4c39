"""PyTorch's fused operations, which run where there is no kernel, equal the references."""

import math

import pytest
import torch
from answered import answered_by

from litmodel.kernels.matmul.fallback import with_every_thread
from litmodel.kernels.ragged import batch_of
from litmodel.model import attention


@pytest.mark.parametrize("rows", [0, 1, 3, 5, 64])
@pytest.mark.parametrize("out_features", [37, 48])
@torch.no_grad()
def test_every_arrangement_is_the_same_product(rows, out_features):
    x, weight, bias = torch.randn(rows, 40)[:, :20], torch.randn(out_features, 20), torch.randn(out_features)
    torch.testing.assert_close(with_every_thread(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("window", [None, 20])
def test_training_with_sinks_gives_the_same_and_keeps_no_matrix_of_scores(window):
    T, kept = 1025, []  # under a window, the last query is on its own
    inputs = [torch.randn(T, heads, 8) for heads in (2, 1, 1)] + [torch.tensor([-math.inf, 3.0])]
    inputs = [x.double().requires_grad_() for x in inputs]
    arguments = *inputs[:3], batch_of("cpu", [T]), 0.3, window, None, inputs[3]
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.numel()), x)[1], lambda x: x)
    with keeping, answered_by("fallback", attention):
        ours = attention(*arguments)
    assert sum(kept) < T * T  # the scores of one of the two heads
    theirs, dy = attention.reference(*arguments), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))
