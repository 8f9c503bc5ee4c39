"""The Python side of delta_rule.c."""

import torch
from torch import Tensor

from litmodel.kernels.build import by_token, call, fp32
from litmodel.kernels.causal_conv.native import sequences_of
from litmodel.kernels.delta_rule import shrink, takes
from litmodel.layers.delta_net import delta_rule
from litmodel.model import Batch


@delta_rule.kernel("native", when=takes, shrink=shrink, training=False)
def with_c(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch
) -> Tensor | None:
    """It serves half precision too, as the memory is fp32 whatever the rest is."""
    (N, heads, value_size), (_, key_heads, key_size) = v.shape, k.shape
    if v.dtype == torch.float64:
        return None
    inputs = *by_token(q.float()), *by_token(k.float()), *by_token(v.float()), fp32(decay), fp32(beta)
    y = v.new_empty(v.shape, dtype=torch.float32)
    scratch = y.new_empty(torch.get_num_threads(), key_size, value_size) if memory is None else None
    call("delta_rule", *inputs, y, memory, scratch, *sequences_of(batch), N, key_heads, heads, key_size, value_size)
    return y.to(v.dtype)
