"""Rotate q and k, and put k and v in the cache, in one launch.

    (x1, x2) -> (x1 cos - x2 sin, x2 cos + x1 sin)        for each pair of channels; any others are copied

A pair goes in as channels (i, i + pairs) or, if interleaved, as (2i, 2i + 1). It always comes out as (i, i + pairs).
A rotation's transpose is its inverse, so the backward pass is the same kernel, turning the other way.

A cache may have a dtype of its own. A head is then rounded twice, as in the reference: to the activations' dtype, and
then to the cache's. For int8 that gives the very bits of `buffers.encode`.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.attention.flash import LARGEST_CODE, has_aligned_scales, locate_scales, strided
from litmodel.kernels.rope import buffers_of, shrink, takes
from litmodel.model import Batch, Rope, rotate_and_cache
from litmodel.ops.launch import cdiv, empty_like, next_power_of_2

_Pair = tuple[Tensor, Tensor]


class _Spec(NamedTuple):
    """The constants of a compilation."""

    n_head: int
    n_groups: int
    head_size: int
    pairs: int  # 0 in a layer that does not rotate
    interleaved: bool
    backward: bool
    block_heads: int
    block_size: int
    block_pairs: int


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, spec: tl.constexpr) -> None:
    """The channels from FIRST on. `source` and `target` are columns, which point at the start of each head."""
    if spec.head_size > FIRST:
        c = tl.arange(0, spec.block_size)[None, :]
        mask = mask & (c >= FIRST) & (c < spec.head_size)
        tl.store(target + c, tl.load(source + c, mask=mask), mask=mask)


@triton.jit
def _load_rotated(source: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The first and the second channel of each pair, rotated, in fp32."""
    i, both = tl.arange(0, spec.block_pairs)[None, :], tl.arange(0, 2 * spec.block_pairs)[None, :]
    mask_half, mask_both = mask & (i < spec.pairs), mask & (both < 2 * spec.pairs)
    angle = tl.program_id(0).to(tl.int64) * spec.pairs + i
    c = tl.load(cos + angle, mask=i < spec.pairs).to(tl.float32)
    s = tl.load(sin + angle, mask=i < spec.pairs).to(tl.float32)
    if spec.backward:
        s = -s
    if spec.interleaved and not spec.backward:  # loaded whole and split after, as a stride of 2 would load slowly
        x1, x2 = tl.split(tl.reshape(tl.load(source + both, mask=mask_both), spec.block_heads, spec.block_pairs, 2))
    else:
        x1, x2 = tl.load(source + i, mask=mask_half), tl.load(source + spec.pairs + i, mask=mask_half)
    return x1 * c - x2 * s, x2 * c + x1 * s


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, spec: tl.constexpr
) -> None:
    if spec.pairs > 0:
        i, both = tl.arange(0, spec.block_pairs)[None, :], tl.arange(0, 2 * spec.block_pairs)[None, :]
        mask_half, mask_both = mask & (i < spec.pairs), mask & (both < 2 * spec.pairs)
        y1, y2 = _load_rotated(source, mask, cos, sin, spec)
        y1, y2 = y1.to(source.dtype.element_ty), y2.to(source.dtype.element_ty)
        if spec.interleaved and spec.backward:
            tl.store(target + both, tl.interleave(y1, y2), mask=mask_both)
        else:
            tl.store(target + i, y1, mask=mask_half)
            tl.store(target + spec.pairs + i, y2, mask=mask_half)
    _copy(source, target, mask, 2 * spec.pairs, spec)


@triton.jit
def _largest(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits of each row's largest |x|. As integers they are in the same order, and a NaN is not passed over."""
    return tl.max(tl.where(mask, tl.abs(x), 0.0).to(tl.int32, bitcast=True), 1, keep_dims=True)


@triton.jit
def _codes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A plain division is not exact on a GPU, which would move a number that lies halfway between two codes."""
    codes = tl.floor(tl.div_rn(x, tl.broadcast_to(scale, x.shape)) + 0.5)
    return tl.where(codes == codes, codes, 0.0).to(tl.int8)  # zeros alone give 0 / 0, which is NaN


@triton.jit
def _encode(
    source: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """Store heads in int8, with so many pairs rotated. The scale needs all of a head before any of it is stored."""
    largest = tl.full((spec.block_heads, 1), 0, tl.int32)
    if PAIRS > 0:
        i = tl.arange(0, spec.block_pairs)[None, :]
        mask_half = mask & (i < PAIRS)
        y1, y2 = _load_rotated(source, mask, cos, sin, spec)
        y1, y2 = y1.to(source.dtype.element_ty).to(tl.float32), y2.to(source.dtype.element_ty).to(tl.float32)
        largest = tl.maximum(_largest(y1, mask_half), _largest(y2, mask_half))
    if spec.head_size > 2 * PAIRS:
        c = tl.arange(0, spec.block_size)[None, :]
        mask_rest = mask & (c >= 2 * PAIRS) & (c < spec.head_size)
        rest = tl.load(source + c, mask=mask_rest).to(tl.float32)
        largest = tl.maximum(largest, _largest(rest, mask_rest))

    scale = largest.to(tl.float32, bitcast=True) * (1 / LARGEST_CODE)
    tl.store(locate_scales(target, spec), scale, mask=mask)
    if PAIRS > 0:
        tl.store(target + i, _codes(y1, scale), mask=mask_half)
        tl.store(target + PAIRS + i, _codes(y2, scale), mask=mask_half)
    if spec.head_size > 2 * PAIRS:
        tl.store(target + c, _codes(rest, scale), mask=mask_rest)


@triton.jit
def _heads(x: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where these heads of one row start. x is a `flash.Strided`."""
    return x.pointer + row * x.row_stride + head * x.head_stride


@triton.jit(do_not_specialize=["n_rows", "row_length"])
def rope_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    q_out: tl.tuple,
    k_out: tl.tuple,
    v_out: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    n_rows: tl.tensor,
    row_length: tl.tensor,
    spec: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1).to(tl.int64) * spec.block_heads + tl.arange(0, spec.block_heads))[:, None]
    _rotate(_heads(q, token, head), _heads(q_out, token, head), head < spec.n_head, cos, sin, spec)
    mask = head < spec.n_groups
    if rows is None:
        _rotate(_heads(k, token, head), _heads(k_out, token, head), mask, cos, sin, spec)
    else:
        row, offset = tl.load(rows + token).to(tl.int64), tl.load(offsets + token).to(tl.int64)
        # The host cannot check a slot without a sync, and a bad one must not overwrite other memory.
        if (row >= 0) & (row < n_rows) & (offset >= 0) & (offset < row_length):
            k_slot = _heads(k_out, row, head) + offset * k_out.slot_stride
            v_slot = _heads(v_out, row, head) + offset * v_out.slot_stride
            if k_out.pointer.dtype.element_ty == tl.int8:
                _encode(_heads(k, token, head), k_slot, mask, cos, sin, spec.pairs, spec)
                _encode(_heads(v, token, head), v_slot, mask, cos, sin, 0, spec)
            else:
                _rotate(_heads(k, token, head), k_slot, mask, cos, sin, spec)
                _copy(_heads(v, token, head), v_slot, mask, 0, spec)


@rotate_and_cache.kernel("triton", when=takes, shrink=shrink)
def with_triton(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch
) -> tuple[Tensor, Tensor, Tensor] | None:
    if cache := buffers_of(batch, layer):
        if cache[0].dtype != cache[1].dtype or not all(map(has_aligned_scales, cache)):
            return None
        if cache[0].dtype == torch.int8 and k.dtype != v.dtype:
            return None  # under autocast, the reference rounds a key to v's dtype, and the kernel to its own
        return _run(q, k, v, rope, interleaved, cache, batch.cache_slots)[0], *cache
    if rope is not None:
        q, k = _Rotate.apply(q, k, *rope, interleaved)
    return q, k, v


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> _Pair:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _run(q, k, None, (cos, sin), interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return *_run(dq, dk, None, ctx.saved_tensors, ctx.interleaved, backward=True), None, None, None


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    rope: _Pair | None,
    interleaved: bool,
    cache: _Pair | None = None,
    slots: tuple[Tensor, ...] = (),
    backward: bool = False,
) -> _Pair:
    n_tokens, n_head, head_size = q.shape
    q_out = empty_like(q)
    k_out, v_out = cache or (empty_like(k), None)
    if v_out is not None and (k_out.stride(-1) != 1 or v_out.stride(-1) != 1):
        raise ValueError("The channels of a cache must lie side by side.")
    if n_tokens:
        n_rows, n_groups, row_length, *_ = k_out.shape
        spec = _spec(n_head, n_groups, head_size, rope[0].shape[-1] if rope else 0, interleaved, backward)
        heads = [None if x is None else strided(x) for x in (q, k, v, q_out, k_out, v_out)]
        by_token = [x if x is None else x.contiguous() for x in (*(rope or (None, None)), *(slots or (None, None)))]
        grid = n_tokens, cdiv(n_head, spec.block_heads)
        rope_kernel[grid](*heads, *by_token, n_rows, row_length, spec)
    return q_out, k_out


@functools.cache
def _spec(n_head: int, n_groups: int, head_size: int, pairs: int, interleaved: bool, backward: bool) -> _Spec:
    block_size = next_power_of_2(head_size)
    blocks = max(1, 2048 // block_size), block_size, next_power_of_2(pairs)
    return _Spec(n_head, n_groups, head_size, pairs, interleaved, backward, *blocks)
