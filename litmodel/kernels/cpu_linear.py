"""y = x Wᵀ + b, arranged so that a CPU reads W at memory speed when x has few rows.

Decoding multiplies each weight by a handful of rows, so its time is the time to read the weights. The BLAS call behind
`F.linear` gives a single row to a single thread, and for a few rows it first repacks all of W. Both have a cure that
is still a plain matrix product. (oneDNN is a little quicker yet, but its sums carry up to three times the error.)
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 64  # from about here the arithmetic outweighs the reading, and F.linear is as good


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x of shape (rows, in_features), in the dtype of x."""
    if weight.dtype != x.dtype:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    rows, out_features = x.size(0), weight.size(0)
    if rows > _FEW_ROWS or not x.is_cpu or x.dtype != torch.float32 or torch.is_grad_enabled():
        return F.linear(x, weight, bias)
    if rows == 1:  # a batched product gives each thread its own slab of W's rows
        slabs = math.gcd(out_features, 4 * torch.get_num_threads())
        y = torch.bmm(weight.view(slabs, out_features // slabs, -1), x.T.expand(slabs, -1, 1)).view(1, out_features)
    else:  # with W on the left, it is the small x that gets repacked, and fastest in whole vectors of eight
        y = (weight @ F.pad(x, (0, 0, 0, -rows % 8 if rows > 4 else 0)).T).T[:rows].contiguous()
    return y if bias is None else y.add_(bias)
