"""Add to each token the low-rank change of its own adapter.

    y[m] += (x[m] A[rows]ᵀ) B[rows]        rows = offset ... offset + rank, from table[adapter_ids[m]]

One kernel shrinks x to its rank and a second expands that into y. Both take a tile of tokens and visit each adapter
that occurs in it, with the other adapters' tokens masked out. So tokens are never sorted, the grid depends on shapes
alone, and a prompt's long run of one adapter reads A and B once a tile.

A decode step has too few tiles to fill a GPU. So a tile's adapters are dealt out among several programs, and the first
product is split along k. The second kernel adds the splits in a fixed order: atomics would differ from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.multi_lora import shrink, takes
from litmodel.layers.multi_lora import add_each_lora
from litmodel.ops.launch import cdiv, hardware, needs_small_tiles

_FEW_TOKENS = 256
_MAX_SPLITS = 8
_BLOCK_R = tl.constexpr(16)
_NO_MORE = tl.constexpr(2**31 - 1)


@triton.jit
def _load_tile(adapter_ids: tl.tensor, n_tokens: tl.tensor, n_ids: tl.tensor, BLOCK_M: tl.constexpr) -> tuple:
    """This program's tokens and their adapters. An id that the table lacks counts as the base model's."""
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    ids = tl.load(adapter_ids + m, mask=m < n_tokens, other=-1)
    return m, tl.where(ids < n_ids, ids, -1).to(tl.int32)


@triton.jit
def _advance(ids: tl.tensor, adapter: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The adapter that comes `steps` after this one, among those in the tile."""
    adapter = tl.cast(adapter, tl.int32)
    for _ in range(steps):
        adapter = tl.min(tl.where(ids > adapter, ids, _NO_MORE), 0)
    return adapter


@triton.jit(do_not_specialize=["n_tokens", "n_ids"])
def lora_shrink_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    A: tl.tensor,
    low: tl.tensor,  # (SPLITS, n_tokens, width)
    width: tl.tensor,
    table: tl.tensor,
    adapter_ids: tl.tensor,
    n_tokens: tl.tensor,
    n_ids: tl.tensor,
    IN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m, ids = _load_tile(adapter_ids, n_tokens, n_ids, BLOCK_M)
    split, first_r = tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS * _BLOCK_R
    r = first_r + tl.arange(0, _BLOCK_R)
    steps: tl.constexpr = (IN + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K)
    adapter = _advance(ids, -1, tl.program_id(2) + 1)
    while adapter != _NO_MORE:
        offset, rank = tl.load(table + 2 * adapter), tl.load(table + 2 * adapter + 1)
        if first_r < rank:
            own = (ids == adapter)[:, None]
            acc = tl.zeros((BLOCK_M, _BLOCK_R), tl.float32)
            for step in range(steps):
                k = (split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
                inputs = tl.load(x + m[:, None] * x_stride + k[None, :], mask=own & (k[None, :] < IN), other=0)
                mask = (r[None, :] < rank) & (k[:, None] < IN)
                a = tl.load(A + (offset + r[None, :]) * IN + k[:, None], mask=mask, other=0)
                acc = tl.dot(inputs, a, acc, input_precision="ieee")
            tl.store(low + (split * n_tokens + m[:, None]) * width + r[None, :], acc, mask=own)
        adapter = _advance(ids, adapter, tl.num_programs(2))


@triton.jit(do_not_specialize=["n_tokens", "n_ids"])
def lora_expand_kernel(
    y: tl.tensor,
    y_strides: tl.tuple,
    B: tl.tensor,
    low: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    adapter_ids: tl.tensor,
    n_tokens: tl.tensor,
    n_ids: tl.tensor,
    OUT: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    m, ids = _load_tile(adapter_ids, n_tokens, n_ids, BLOCK_M)
    n = (tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    adapter = _advance(ids, -1, tl.program_id(2) + 1)
    while adapter != _NO_MORE:
        offset, rank = tl.load(table + 2 * adapter), tl.load(table + 2 * adapter + 1).to(tl.int32)
        if rank > 0:
            own = (ids == adapter)[:, None]
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for first_r in range(0, rank, _BLOCK_R):
                r = first_r + tl.arange(0, _BLOCK_R)
                shrunk = tl.zeros((BLOCK_M, _BLOCK_R), tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(low + (split * n_tokens + m[:, None]) * width + r[None, :], mask=own, other=0)
                b = tl.load(B + (offset + r[:, None]) * OUT + n, mask=(r[:, None] < rank) & (n < OUT), other=0)
                acc = tl.dot(shrunk.to(b.dtype), b, acc, input_precision="ieee")
            row_stride, column_stride = y_strides
            outputs = y + m[:, None] * row_stride + n * column_stride
            mask = own & (n < OUT)
            tl.store(outputs, tl.load(outputs, mask=mask, other=0).to(tl.float32) + acc, mask=mask)
        adapter = _advance(ids, adapter, tl.num_programs(2))


@add_each_lora.kernel("triton", when=takes, shrink=shrink, training=False, overwrites="y")
def with_triton(
    y: Tensor, x: Tensor, A: Tensor, B: Tensor, owner: Tensor, table: Tensor, adapter_ids: Tensor, max_rank: int
) -> Tensor:
    """Add each token's x Aᵀ B to y, in place, and return y. It never syncs, and has no gradient.

    Args:
        y: (N, out_features).
        x: (N, in_features).
        A: (all the ranks, in_features).
        B: (all the ranks, out_features).
        table: (ids, 2), each adapter's first row in A and B, and its rank. Rank 0 changes nothing.
        adapter_ids: (N,).
        max_rank: No rank in the table is larger.
    """
    (n_tokens, in_features), out_features = x.shape, y.size(1)
    if n_tokens == 0 or max_rank == 0:
        return y
    x = x if x.stride(1) == 1 else x.contiguous()
    few = n_tokens <= _FEW_TOKENS
    block_m, block_n, block_k = (16, 128, 128) if few else (64, 128, 64)
    if needs_small_tiles(x):
        block_n, block_k = block_n // 2, block_k // 2
    splits = min(cdiv(in_features, 4 * block_k), _MAX_SPLITS) if few else 1
    tiles, rank_blocks = cdiv(n_tokens, block_m), cdiv(max_rank, _BLOCK_R.value)
    hands = max(1, min(n_tokens, 16, 2 * hardware(x.device).multiprocessors // tiles))  # programs that share a tile

    low = x.new_empty(splits, n_tokens, rank_blocks * _BLOCK_R.value, dtype=torch.float32)
    shared = low, low.size(2), table.contiguous(), adapter_ids.contiguous(), n_tokens, len(table)
    grid = tiles, rank_blocks * splits, hands
    lora_shrink_kernel[grid](x, x.stride(0), A.contiguous(), *shared, in_features, splits, block_m, block_k)
    grid = tiles, cdiv(out_features, block_n), hands
    lora_expand_kernel[grid](y, y.stride(), B.contiguous(), *shared, out_features, splits, block_m, block_n)
    return y
