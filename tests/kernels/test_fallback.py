import pytest
import torch

from litmodel.kernels.fallback import linear


@pytest.mark.parametrize("rows", [0, 1, 3, 5, 64])
@pytest.mark.parametrize("out_features", [37, 48])
@torch.no_grad()
def test_every_arrangement_is_the_same_product(rows, out_features):
    x, weight, bias = torch.randn(rows, 40)[:, :20], torch.randn(out_features, 20), torch.randn(out_features)
    torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)
