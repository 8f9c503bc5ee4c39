"""Which Triton kernels take a batch. They are in forward.py and backward.py."""

import torch
from torch import Tensor

from litmodel.kernels.delta_rule import backward, forward, shrink, takes
from litmodel.kernels.norm import triton as norm
from litmodel.layers.delta_net import delta_rule
from litmodel.model import Batch


@delta_rule.kernel("triton", when=takes, shrink=shrink)
def with_triton(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch
) -> Tensor | None:
    """The delta rule for the whole batch at once. It never syncs."""
    key_size = k.size(2)
    if v.dtype == torch.float64 or key_size > forward.LARGEST_KEY:
        return None
    decay, beta = decay.float().contiguous(), beta.float().contiguous()
    if memory is not None and batch.decoding:
        return forward.step(q, k, v, decay, beta, memory, batch)

    # To scale x to length one is to take its RMSNorm, and divide by the root of its size.
    q = norm.with_triton(q, decay.new_full((key_size,), 1 / key_size), 1e-6 / key_size, plus_one=False)
    k = norm.with_triton(k, decay.new_full((key_size,), key_size**-0.5), 1e-6 / key_size, plus_one=False)
    cu_seqlens = batch.cu_seqlens.contiguous()
    if memory is None:
        return backward.Differentiable.apply(q, k, v, decay, beta, cu_seqlens)
    prepared = forward.prepare(q, k, v, decay, beta, cu_seqlens)
    return forward.scan(q, k, v, beta, prepared, cu_seqlens, memory, batch)
