"""The short causal convolution, on a ragged batch. Channel by channel, with n = size - 1:

    y[t] = bias + Σ_i weight[i] x[t - n + i]
    dx[t] = Σ_i weight[i] dy[t + n - i]        d_weight[i] = Σ_t x[t] dy[t + n - i]        d_bias = Σ_t dy[t]

One program takes a tile of one sequence's tokens, and a block of channels. Only a sequence's first tile reads the past,
so that same program writes the new past, and no other can be caught reading it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.attention import flash
from litmodel.kernels.causal_conv import shrink, takes
from litmodel.layers.short_conv import causal_conv
from litmodel.model import Batch
from litmodel.ops.launch import cdiv, next_power_of_2

_TILE = 32, 128  # tokens and channels
_DECODE_TILE = 1, 1024
_LONGEST = 16  # the loop over the taps is unrolled, and the past must not reach beyond the first tile

# Triton would compile anew whenever one of these changed between being 1, a multiple of 16, and neither.
VARYING = ["cu_seqlens", "input_pos", "state_rows", "n_rows", "n_sequences", "n_heads"]


class _Spec(NamedTuple):
    """All that is fixed when a kernel compiles."""

    channels: int
    size: int
    taps: int  # size, padded to a power of two
    tokens: int  # in a tile
    block: int  # channels in a tile


@triton.jit
def find_state(
    input_pos: tl.tensor, state_rows: tl.tensor, n_rows: tl.tensor, sequence: tl.tensor, first: tl.tensor
) -> tl.tuple:
    """A sequence's row of the states, whether there is such a row, and whether what it holds is the sequence's."""
    row = sequence if state_rows is None else tl.load(state_rows + sequence)
    exists = (row >= 0) & (row < n_rows)
    has_past = exists & (tl.load(input_pos + first) != 0)
    # Triton's interpreter would take a bare comparison of scalars for an integer, which cannot be a mask.
    return row.to(tl.int64), tl.where(exists, True, False), tl.where(has_past, True, False)


@triton.jit
def _load_tokens(x: tl.tensor, stride: tl.tensor, t: tl.tensor, c: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x + t.to(tl.int64) * stride + c, mask=mask, other=0).to(tl.float32)


@triton.jit
def _load_weights(weight: tl.tensor, start: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """(block, taps), from channel `start` on. A channel's taps lie side by side, so they are read all at once."""
    c, i = start + tl.arange(0, spec.block)[:, None], tl.arange(0, spec.taps)[None, :]
    return tl.load(weight + c * spec.size + i, mask=(c < spec.channels) & (i < spec.size), other=0).to(tl.float32)


@triton.jit
def _tap(weights: tl.tensor, i: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """weights[:, i] as a row. Triton cannot index a tile, so this sums it with the other columns masked."""
    return tl.sum(tl.where(tl.arange(0, spec.taps)[None, :] == i, weights, 0), 1)[None, :]


@triton.jit
def _inputs(
    x: tl.tensor,
    stride: tl.tensor,
    past: tl.tensor,
    has_past: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Tokens t of one sequence. Those before token 0 come from its past, or are zero."""
    inside = c < spec.channels
    tile = _load_tokens(x, stride, t, c, inside & (t >= 0) & (t < length))
    if past is not None:
        tile += _load_tokens(past, spec.channels, t + (spec.size - 1), c, inside & (t < 0) & has_past)
    return tile


@triton.jit(do_not_specialize=VARYING)
def conv_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    past: tl.tensor,
    cu_seqlens: tl.tensor,  # None in a decode step, where token s is sequence s
    n_sequences: tl.tensor,
    input_pos: tl.tensor,
    state_rows: tl.tensor,
    n_rows: tl.tensor,
    spec: tl.constexpr,
) -> None:
    if cu_seqlens is None:
        sequence, first, length, start = tl.program_id(0), tl.program_id(0), 1, 0
    else:
        sequence, first, length, start = flash.find_tile(cu_seqlens, n_sequences, tl.program_id(0), spec.tokens)
        if start >= length:
            return
    t = start + tl.arange(0, spec.tokens)[:, None]
    c = tl.program_id(1) * spec.block + tl.arange(0, spec.block)[None, :]
    x += first.to(tl.int64) * stride
    has_past = False
    if past is not None:
        row, exists, has_past = find_state(input_pos, state_rows, n_rows, sequence, first)
        past += row * (spec.size - 1) * spec.channels

    weights = _load_weights(weight, tl.program_id(1) * spec.block, spec)
    total = tl.full((spec.tokens, spec.block), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + c, mask=c < spec.channels, other=0).to(tl.float32)
    for i in tl.static_range(tl.constexpr(spec.size)):  # Triton 3.6 must be told that a field is constant
        total += _tap(weights, i, spec) * _inputs(x, stride, past, has_past, t - (spec.size - 1 - i), c, length, spec)
    tl.store(y + (first + t).to(tl.int64) * spec.channels + c, total, mask=(t < length) & (c < spec.channels))

    if past is not None:  # noqa: SIM102, as one test is made when compiling and the other when running
        if start == 0:
            slot = tl.arange(0, spec.taps)[:, None]
            latest = _inputs(x, stride, past, has_past, length - (spec.size - 1) + slot, c, length, spec)
            tl.debug_barrier()  # every thread has read the old past before any writes the new one
            tl.store(
                past + slot * spec.channels + c, latest, mask=exists & (slot < spec.size - 1) & (c < spec.channels)
            )


@triton.jit(do_not_specialize=VARYING)
def conv_backward_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,  # (tiles, size + 1, channels): each tile's share of d_weight, and then of d_bias. Or None
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    spec: tl.constexpr,
) -> None:
    _, first, length, start = flash.find_tile(cu_seqlens, n_sequences, tl.program_id(0), spec.tokens)
    t = start + tl.arange(0, spec.tokens)[:, None]
    c = tl.program_id(1) * spec.block + tl.arange(0, spec.block)[None, :]
    inside = c < spec.channels
    if sums is not None:  # a spare tile has no tokens, and writes zeros
        inputs = _load_tokens(x, stride, first + t, c, inside & (t < length))
        sums += tl.program_id(0).to(tl.int64) * (spec.size + 1) * spec.channels + c

    weights = _load_weights(weight, tl.program_id(1) * spec.block, spec)
    total = tl.full((spec.tokens, spec.block), 0, tl.float32)
    for i in tl.static_range(tl.constexpr(spec.size)):
        later = t + (spec.size - 1 - i)
        grad = _load_tokens(dy, spec.channels, first + later, c, inside & (later < length))
        total += _tap(weights, i, spec) * grad
        if sums is not None:
            tl.store(sums + i * spec.channels, tl.sum(inputs * grad, 0)[None, :], mask=inside)
    if sums is not None:  # the last tap's `grad` is that of the tile's own tokens
        tl.store(sums + spec.size * spec.channels, tl.sum(grad, 0)[None, :], mask=inside)
    tl.store(dx + (first + t).to(tl.int64) * spec.channels + c, total, mask=inside & (t < length))


@causal_conv.kernel("triton", when=takes, shrink=shrink)
def with_triton(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> Tensor | None:
    """It never syncs."""
    if x.dtype == torch.float64 or weight.size(2) > _LONGEST:
        return None
    x = x if x.stride(1) == 1 else x.contiguous()
    return _Conv.apply(x, weight.contiguous(), None if bias is None else bias.contiguous(), past, batch)


def state_arguments(states: Tensor | None, batch: Batch | None) -> tuple[Tensor | None, Tensor | None, int]:
    """What `find_state` needs: input_pos, state_rows and n_rows."""
    if states is None or batch is None:
        return None, None, 0
    return batch.input_pos, None if batch.state_rows is None else batch.state_rows.contiguous(), states.size(0)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> Tensor:
        y, cu_seqlens = x.new_empty(x.shape), batch.cu_seqlens.contiguous()
        ctx.save_for_backward(x, weight, cu_seqlens)
        past = past if weight.size(2) > 1 else None  # with one tap, it is empty
        grid, spec = _plan(x, weight, cu_seqlens, batch.decoding)
        sequences = None if batch.decoding else cu_seqlens, cu_seqlens.size(0) - 1, *state_arguments(past, batch)
        conv_kernel[grid](x, x.stride(0), weight, bias, y, past, *sequences, spec)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cu_seqlens = ctx.saved_tensors
        grid, spec = _plan(x, weight, cu_seqlens, decoding=False)
        dx, sums = x.new_empty(x.shape), None
        if any(ctx.needs_input_grad[1:3]):
            sums = x.new_empty(grid[0], spec.size + 1, spec.channels, dtype=torch.float32)
        sequences = cu_seqlens, cu_seqlens.size(0) - 1
        conv_backward_kernel[grid](x, x.stride(0), weight, dy.contiguous(), dx, sums, *sequences, spec)
        if sums is None:
            return dx, None, None, None, None
        sums = sums.sum(0)  # atomics would make the result differ from run to run
        return dx, sums[:-1].T[:, None], sums[-1] if ctx.needs_input_grad[2] else None, None, None


def _plan(x: Tensor, weight: Tensor, cu_seqlens: Tensor, decoding: bool) -> tuple[tuple[int, int], _Spec]:
    """The grid and the constants. The tiles are numbered as `flash.find_tile` says."""
    (N, channels), size = x.shape, weight.size(2)
    tokens, block = _DECODE_TILE if decoding else _TILE
    n_tiles = N if decoding else N // tokens + cu_seqlens.size(0) - 1
    return (n_tiles, cdiv(channels, block)), _Spec(channels, size, next_power_of_2(size), tokens, block)
