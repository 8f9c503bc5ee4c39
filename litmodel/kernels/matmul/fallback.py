"""A linear layer for a few rows, on a CPU that has no C compiler."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.matmul import shrink
from litmodel.model import linear

_FEW_ROWS = 64  # from about here the arithmetic outweighs reading the weights, and F.linear is as good


def _has_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (x.is_cpu and x.ndim == 2 and len(x) <= _FEW_ROWS):
        return False
    return x.dtype == weight.dtype == torch.float32 and weight.is_contiguous()


@linear.kernel("fallback", when=_has_few_rows, shrink=shrink, training=False)
def with_every_thread(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The BLAS behind `F.linear` gives a single row to a single thread, and for a few it first repacks all of W."""
    rows, out_features = x.size(0), weight.size(0)
    if rows == 1:  # a batched matmul gives each thread its own slab of W's rows
        slabs = math.gcd(out_features, 4 * torch.get_num_threads())
        y = torch.bmm(weight.view(slabs, out_features // slabs, -1), x.T.expand(slabs, -1, 1)).view(1, out_features)
    else:  # with W on the left, it is the small x that gets repacked, and fastest in whole vectors of eight
        y = (weight @ F.pad(x, (0, 0, 0, -rows % 8 if rows > 4 else 0)).T).T[:rows].contiguous()
    return y if bias is None else y.add_(bias)
