"""The gated delta rule: a token at a time for decoding, and a chunk at a time for prompts and training."""

import torch
from torch import Tensor

from litmodel.kernels.causal_conv import cut_with_states, takes_states
from litmodel.model import Batch

_KEY_HEADS = 2  # the kernels are the same for any number, and for a gradient the reference keeps every token's S


def takes(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch) -> bool:
    (N, heads, value_size), (_, key_heads, key_size) = v.shape, k.shape
    if not (q.shape == k.shape == (N, key_heads, key_size) and decay.shape == beta.shape == (N, heads)):
        return False
    if heads % key_heads or not q.dtype == k.dtype == v.dtype:
        return False
    dtype = torch.promote_types(v.dtype, torch.float32)
    return takes_states((q, k, v, decay, beta), memory, (heads, key_size, value_size), dtype, batch)


def shrink(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch) -> tuple:
    heads = v.size(1) // k.size(1) * _KEY_HEADS
    tokens, memory, batch = cut_with_states(None if memory is None else memory[:, :heads], batch)
    by_head = (x[tokens, :heads] for x in (v, decay, beta))
    return q[tokens, :_KEY_HEADS], k[tokens, :_KEY_HEADS], *by_head, memory, batch
