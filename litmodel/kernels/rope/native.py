"""The Python side of rope.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.build import CACHE_FORMATS, are_fp32, by_token, call, fp32, int64, is_cache, row_bytes
from litmodel.kernels.rope import buffers_of, shrink, takes
from litmodel.model import Batch, Rope, rotate_and_cache
from litmodel.ops.arguments import needs_grad


@rotate_and_cache.kernel("native", when=takes, shrink=shrink)
def with_c(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch
) -> tuple[Tensor, Tensor, Tensor] | None:
    cache, slots = buffers_of(batch, layer), batch.cache_slots
    (N, _, head_size), n_groups = q.shape, k.size(1)
    pairs = rope[0].size(-1) if rope else 0
    if not are_fp32(q, k, v) or not k.shape == v.shape == (N, n_groups, head_size):
        return None
    if 2 * pairs > head_size or any(table.shape != (N, 1, pairs) for table in rope or ()):
        return None
    if cache and not (is_cache(*cache, head_size) and cache[0].size(1) == n_groups and len(slots) == 2):
        return None
    if any(index.shape != (N,) for index in slots):
        return None
    if not needs_grad(q, k, v):
        return _rotate(q, k, v, rope, interleaved, cache, slots)
    if rope is not None:
        q, k = _Differentiable.apply(q, k, *rope, interleaved)
    return q, k, v


def _rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rope: Rope | None,
    interleaved: bool = False,
    cache: tuple[Tensor, Tensor] | None = None,
    slots: tuple[Tensor, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    (N, n_head, head_size), n_groups, pairs = q.shape, k.size(1), rope[0].size(-1) if rope else 0
    q_out = q.new_empty(q.shape)
    k_out, v_out = cache or (k.new_empty(k.shape), v)
    cos, sin = map(fp32, rope) if rope else (None, None)
    rows, offsets = map(int64, slots) if cache else (None, None)
    inputs = *by_token(q), *by_token(k), *by_token(v), cos, sin, pairs, interleaved
    layout = CACHE_FORMATS[k_out.dtype], row_bytes(k_out), k_out.size(0), k_out.size(2) if cache else 1
    outputs = q_out, k_out, v_out, rows, offsets, *layout
    call("rotate_and_cache", *inputs, *outputs, N, n_head, n_groups, head_size)
    return q_out, k_out, v_out


class _Differentiable(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(q, k, k, (cos, sin), interleaved)[:2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        gradients = _rotate(dq, dk, dk, (cos, -sin))[:2]
        for gradient in gradients if ctx.interleaved else ():  # the pairs came out as two halves
            rotated = gradient[..., : 2 * cos.size(-1)]
            rotated.copy_(torch.stack(rotated.chunk(2, dim=-1), dim=-1).flatten(-2))
        return *gradients, None, None, None
