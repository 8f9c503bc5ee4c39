"""The backward pass of flash attention. With s the scores and p = softmax(s), rebuilt as 2^(s - lse):

    dv = pᵀ dy        ds = p * (dy vᵀ - delta)        dq = ds k * scale        dk = dsᵀ q * scale

where delta = Σ y * dy over a head's channels. With a score_mod, ds then goes back through it.

dq sums over keys, while dk and dv sum over queries, so there are two kernels, each owning the tile that it writes.
That computes p twice, but needs no atomics, and gives the same bits every run. Only the tensors that a
score_mod reads get their gradients by atomics.

A sink is counted in lse, so neither kernel needs to know of it. Its own gradient is ds for a key whose v is zero.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.attention import flash
from litmodel.ops.launch import cdiv


@triton.jit(do_not_specialize=["cu_seqlens", "n_sequences", "N"])
def dq_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    y: tl.tuple,
    dy: tl.tuple,
    dq: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    N: tl.tensor,
    mods: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """A tile of one head's queries walks their keys, as in the forward pass. It also writes delta."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    tile, head = program // spec.n_head, program % spec.n_head
    sequence, first, length, start = flash.find_tile(cu_seqlens, n_sequences, tile, spec.block_q)
    if start >= length:
        return

    position = start + tl.arange(0, spec.block_q)
    mask = position < length
    queries = flash.load_heads(flash.head_tile(q, first, head, start, spec.block_q), mask, spec)
    outputs = flash.load_heads(flash.head_tile(y, first, head, start, spec.block_q), mask, spec)
    d_outputs = flash.load_heads(flash.head_tile(dy, first, head, start, spec.block_q), mask, spec)
    statistic = head.to(tl.int64) * N + first + position
    row_lse = tl.load(lse + statistic, mask=mask, other=0.0)
    row_delta = tl.zeros_like(row_lse)
    for i in tl.static_range(len(outputs)):
        row_delta += tl.sum(outputs[i].to(tl.float32) * d_outputs[i].to(tl.float32), 1)
    tl.store(delta + statistic, row_delta, mask=mask)

    kv = flash.select_kv(k, v, first, head // spec.group, None, 0)
    end = tl.minimum(start + spec.block_q, length)
    parts = flash.key_parts(start, end - 1, end, spec)
    acc = flash.zero_heads(spec.block_q, spec)
    for part in tl.static_range(1 if spec.window is None else 0, 3):  # unrolled, so that part 1 has no masks
        for key_start in range(parts[part], parts[part + 1], spec.block_k):
            at = flash.At(sequence, head, position[:, None], key_start + tl.arange(0, spec.block_k)[None, :])
            visible = flash.sees(mods, at, spec) & mask[:, None]
            if flash.is_needed(visible) if spec.has_mask_mod else True:
                keys, values = flash.load_kv(kv, key_start, end, spec, EDGE=part != 1)
                products = flash.dot_heads(queries, keys)  # (block_q, block_k)
                p = tl.exp2(flash.modified(products, mods, at, spec) * spec.to_base_2 - row_lse[:, None])
                ds = p * (flash.dot_heads(d_outputs, values) - row_delta[:, None])
                if spec.has_score_mod:
                    if mods.add_gradients is not None:
                        mods.add_gradients(mods, at, products * spec.scale, ds, visible)
                    ds = mods.score_gradient(mods, at, products * spec.scale, ds) + tl.zeros_like(ds)
                if part != 1 or spec.has_mask_mod:
                    ds = tl.where(visible, ds, 0)
                acc = flash.add_weighted(acc, ds, keys)
    acc = flash.times(acc, spec.scale)
    flash.store_heads(flash.head_tile(dq, first, head, start, spec.block_q), acc, mask, spec)


@triton.jit(do_not_specialize=["cu_seqlens", "n_sequences", "N"])
def dkdv_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dy: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    N: tl.tensor,
    mods: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """A tile of keys walks the queries that see it, for every head of its group. Scores are held transposed."""
    n_groups: tl.constexpr = spec.n_head // spec.group
    tile, kv_head = tl.program_id(0) // n_groups, tl.program_id(0) % n_groups  # here the early tiles are the longest
    sequence, first, length, start = flash.find_tile(cu_seqlens, n_sequences, tile, spec.block_k)
    if start >= length:
        return

    slot = start + tl.arange(0, spec.block_k)
    keys, values = flash.load_kv(flash.select_kv(k, v, first, kv_head, None, 0), start, length, spec, EDGE=True)
    reach = length if spec.window is None else spec.window
    last_slot = start + spec.block_k - 1
    dk_acc = flash.zero_heads(spec.block_k, spec)
    dv_acc = flash.zero_heads(spec.block_k, spec)
    n_tiles = tl.cdiv(tl.minimum(last_slot + reach, length) - start, spec.block_q)
    for step in range(spec.group * n_tiles):  # heads and tiles in one loop, so that loads run ahead across heads too
        head, query_start = kv_head * spec.group + step // n_tiles, start + step % n_tiles * spec.block_q
        position = query_start + tl.arange(0, spec.block_q)
        mask = position < length  # the other rows have dy = delta = 0, and so add nothing
        at = flash.At(sequence, head, position[None, :], slot[:, None])
        if flash.is_needed(flash.sees(mods, at, spec) & mask[None, :]) if spec.has_mask_mod else True:
            queries = flash.load_heads(flash.head_tile(q, first, head, query_start, spec.block_q), mask, spec)
            d_outputs = flash.load_heads(flash.head_tile(dy, first, head, query_start, spec.block_q), mask, spec)
            statistics = head.to(tl.int64) * N + first + position
            row_lse = tl.load(lse + statistics, mask=mask, other=0.0)
            row_delta = tl.load(delta + statistics, mask=mask, other=0.0)
            products = flash.dot_heads(keys, queries)  # (block_k, block_q)
            p = tl.exp2(flash.modified(products, mods, at, spec) * spec.to_base_2 - row_lse[None, :])
            # Only the diagonal and the window's edge need a mask. But a mod may make NaN of any score that is not seen.
            if spec.has_score_mod or spec.has_mask_mod:
                p = tl.where(flash.sees(mods, at, spec) & mask[None, :], p, 0)
            elif (query_start < last_slot) | (query_start + spec.block_q > start + reach):
                p = tl.where(flash.sees(mods, at, spec), p, 0)
            dv_acc = flash.add_weighted(dv_acc, p, d_outputs)
            ds = p * (flash.dot_heads(values, d_outputs) - row_delta[None, :])
            if spec.has_score_mod:
                ds = tl.where(p == 0, 0, mods.score_gradient(mods, at, products * spec.scale, ds))
            dk_acc = flash.add_weighted(dk_acc, ds, queries)
    dk_acc = flash.times(dk_acc, spec.scale)
    flash.store_heads(flash.head_tile(dk, first, kv_head, start, spec.block_k), dk_acc, slot < length, spec)
    flash.store_heads(flash.head_tile(dv, first, kv_head, start, spec.block_k), dv_acc, slot < length, spec)


def prefill_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    dy: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    rule: flash.Rule,
    d_read: tuple,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk, dv and delta, given the forward pass's output y, its (n_head, N) lse, and the gradient dy of y.

    It adds to `d_read`, the gradients of the tensors that the mods read.
    """
    (N, n_head, _), S = q.shape, cu_seqlens.size(0) - 1
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    delta = torch.empty_like(lse)  # the first kernel fills it in for the second
    shared = lse, delta, cu_seqlens, S, N, flash.mods_of(rule.expression, d_read)

    tiles = flash.choose_tiles("dq", q, rule)
    grid = ((cdiv(N, tiles.queries) + S) * n_head,)
    constants = flash.constants(q, k, v, rule, tiles)
    dq_kernel[grid](*map(flash.strided, (q, k, v, y, dy, dq)), *shared, **constants)

    tiles = flash.choose_tiles("dkdv", q, rule)
    grid = ((cdiv(N, tiles.keys) + S) * k.size(1),)
    constants = flash.constants(q, k, v, rule, tiles)
    dkdv_kernel[grid](*map(flash.strided, (q, k, v, dy, dk, dv)), *shared, **constants)
    return dq, dk, dv, delta


def sinks_backward(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """Each head's sum of ds over its queries. There is one number a query and head, so PyTorch is fast enough."""
    p = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - lse)
    return -(p * delta).sum(dim=1).to(sinks.dtype)
