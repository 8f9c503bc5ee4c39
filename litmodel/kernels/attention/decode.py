"""Attention for one query a sequence, or a few, against a cache (Flash-Decoding).

    y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j

over  p - window < j <= p  and  j < input_pos_maxp1,  where mask_mod keeps j.

All the time goes into reading the cache, so the heads of a query group, of all a sequence's queries, are the rows of
one tile, and read their key/value head once. A small batch would leave most of a GPU idle, so the keys are split among
several programs, and a second kernel weighs each split's y_i by its share of the softmax's denominator:

    y = Σ_i 2^lse_i y_i / Σ_i 2^lse_i

The grid depends only on shapes, and lengths are loaded on the device, so one CUDA graph serves every length.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.attention import expressions, flash
from litmodel.ops.arguments import needs_grad
from litmodel.ops.launch import cdiv, empty_like, hardware, next_power_of_2

MAX_SPLITS = 64  # the merge holds all the splits in registers
MAX_CHANNELS = 128  # and of each, up to this many of a head's channels


@triton.jit
def find_queries(cu_seqlens: tl.tensor, sequence: tl.tensor, MOST: tl.constexpr) -> tl.tuple:
    """A sequence's first token, and how many it has. One with more than MOST is not for us, and counts as empty."""
    if cu_seqlens is None:
        first, n_queries = sequence, 1
    else:
        first = tl.load(cu_seqlens + sequence).to(tl.int32)
        n_queries = tl.load(cu_seqlens + sequence + 1).to(tl.int32) - first
        n_queries = tl.where(n_queries > MOST, 0, n_queries)
    return first, n_queries


@triton.jit(do_not_specialize=["cu_seqlens", "input_pos", "maxp1", "maxp1_stride", "page_table", "table_stride", "N"])
def decode_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    y: tl.tuple,
    sinks: tl.tensor,
    partial: tl.tensor,  # (S, MOST, n_head, splits, head_size), or None if there is a single split
    partial_lse: tl.tensor,  # (S, MOST, n_head, splits)
    lse: tl.tensor,  # (n_head, N), or None if it is not wanted
    N: tl.tensor,
    cu_seqlens: tl.tensor,
    input_pos: tl.tensor,
    maxp1: tl.tensor,
    maxp1_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    mods: tl.tuple,
    MOST: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    sequence, split, n_splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tiles_a_group: tl.constexpr = (MOST * spec.group + spec.block_q - 1) // spec.block_q  # 1, unless the group is large
    kv_head, tile = tl.program_id(1) // tiles_a_group, tl.program_id(1) % tiles_a_group
    first, n_queries = find_queries(cu_seqlens, sequence, MOST)
    if tile * spec.block_q >= n_queries * spec.group:
        return

    row = tile * spec.block_q + tl.arange(0, spec.block_q)
    mask = row < n_queries * spec.group
    query = tl.minimum(row // spec.group, n_queries - 1)  # spare rows repeat the last query
    head = kv_head * spec.group + row % spec.group
    position = tl.load(input_pos + first + query).to(tl.int32)

    # Only the keys that the queries see are shared out, in whole tiles, so the size of the cache costs nothing.
    keys_start = flash.window_start(tl.min(position), spec)
    keys_end = tl.minimum(tl.max(position) + 1, tl.load(maxp1 + sequence * maxp1_stride).to(tl.int32))
    share = tl.cdiv(tl.maximum(keys_end - keys_start, 0), n_splits * spec.block_k) * spec.block_k
    start = keys_start + split * share
    end = tl.minimum(start + share, keys_end)

    queries = flash.load_heads(flash.select(q, first + query, head).pointer, mask, spec)
    kv = flash.select_kv(k, v, sequence, kv_head, page_table, table_stride)
    state = flash.start_softmax(sinks, head, split == 0, spec)
    queries_at = sequence, head[:, None], position[:, None]
    state = flash.attend(state, queries, queries_at, kv, start, end, mods, spec, EDGE=True)

    output, row_lse = flash.finish_softmax(state, spec)
    if partial is None:
        flash.store_heads(flash.select(y, first + query, head).pointer, output, mask, spec)
        if lse is not None:
            tl.store(lse + head.to(tl.int64) * N + first + query, row_lse, mask=mask)
    else:
        place = ((sequence.to(tl.int64) * MOST + query) * spec.n_head + head) * n_splits + split
        flash.store_heads(partial + place * spec.head_size, output, mask, spec)
        tl.store(partial_lse + place, row_lse, mask=mask)


@triton.jit(do_not_specialize=["N", "cu_seqlens", "n_splits"])
def merge_kernel(
    partial: tl.tensor,
    partial_lse: tl.tensor,
    lse: tl.tensor,
    N: tl.tensor,
    y: tl.tuple,
    cu_seqlens: tl.tensor,
    n_splits: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MOST: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """A program takes one head of one query. A split with no keys has zeros and the lowest lse, and counts for none."""
    sequence, query, head = tl.program_id(0) // MOST, tl.program_id(0) % MOST, tl.program_id(1)
    first, n_queries = find_queries(cu_seqlens, sequence, MOST)
    if query >= n_queries:
        return

    split = tl.arange(0, SPLITS)
    place = (tl.program_id(0).to(tl.int64) * spec.n_head + head) * n_splits + split
    row_lse = tl.load(partial_lse + place, mask=split < n_splits, other=float("-inf"))
    weight = tl.exp2(row_lse - tl.max(row_lse))

    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    mask = (split < n_splits)[:, None] & (channel < spec.head_size)
    outputs = tl.load(partial + place[:, None] * spec.head_size + channel, mask=mask, other=0.0)
    merged = tl.sum(outputs * weight[:, None], 0) / tl.sum(weight)
    tl.store(flash.select(y, first + query, head).pointer + channel, merged, mask=channel < spec.head_size)
    if lse is not None:
        whole_lse = tl.max(row_lse) + tl.log2(tl.sum(weight))
        tl.store(lse + head.to(tl.int64) * N + first + query, whole_lse, mask=tl.program_id(2) == 0)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    input_pos: Tensor,
    input_pos_maxp1: Tensor,
    page_table: Tensor | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    n_splits: int | None = None,
) -> Tensor:
    """Attention for the newest token of each of S sequences. Returns (S, n_head, head_size), and never syncs.

    Args:
        q: (S, n_head, head_size).
        k, v: A layer's cache, (rows, n_query_groups, row_length, head_size), with the new tokens already written.
        input_pos: (S,), each query's slot in its sequence.
        input_pos_maxp1: (S,); no slot from there on is read. 0 marks a row of padding, which gives zeros.
        page_table: (S, pages), the cache rows that make up each sequence. Default: sequence s is row s.
        sinks: (n_head,), a score that each head adds to its softmax, for a key whose value is zero.
        n_splits: How many programs share a sequence's keys. Default: enough for two on each multiprocessor.
    """
    y, where = empty_like(q), flash.Where(None, input_pos, input_pos_maxp1, page_table)
    rule = flash.Rule(scale, window, expressions.of_soft_cap(q, softcap))
    decode_into(y, q, k, v, flash.checked_sinks(sinks, q), where, rule, n_splits=n_splits)
    return flash.NoGradient.apply(y, q, k, v, sinks) if needs_grad(q, k, v, sinks) else y


def decode_into(
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    where: flash.Where,
    rule: flash.Rule,
    most_queries: int = 1,
    n_splits: int | None = None,
    lse: Tensor | None = None,
) -> None:
    """Write y, and any lse, for the sequences with up to `most_queries` queries. With no cu_seqlens, each has one."""
    (N, n_head, head_size), (_, n_groups, row_length, _) = q.shape, k.shape
    S = N if where.cu_seqlens is None else where.cu_seqlens.size(0) - 1
    paged = where.page_table is not None
    capacity = row_length * (1 if where.page_table is None else where.page_table.size(1))
    n_keys, n_programs = min(capacity, rule.window or capacity), 2 * hardware(q.device).multiprocessors
    sizes = N, S, n_head // n_groups, n_groups, most_queries, n_keys
    tiles, grid = _plan(flash.choose_tiles("decode", q, rule, paged, k), *sizes, n_programs, n_splits)

    partial = partial_lse = None
    if (n_splits := grid[2]) > 1:
        partial_lse = q.new_empty((S, most_queries, n_head, n_splits), dtype=torch.float32)
        partial = partial_lse.new_empty((S, most_queries, n_head, n_splits, head_size))
    results = partial, partial_lse, lse, None if lse is None else N
    inputs, output = (flash.strided(q), flash.strided(k), flash.strided(v)), flash.strided(y)
    constants = flash.constants(q, k, v, rule, tiles, paged)
    mods = flash.mods_of(rule.expression)
    decode_kernel[grid](*inputs, output, sinks, *results, *where.arguments(), mods, most_queries, **constants)
    if n_splits > 1:
        splits, channels = next_power_of_2(n_splits), min(next_power_of_2(head_size), MAX_CHANNELS)
        grid = S * most_queries, n_head, cdiv(head_size, channels)
        merging = n_splits, splits, channels, most_queries, constants["spec"]
        warps = max(1, min(4, splits * channels // 128))  # so that each thread has four numbers to load at once
        merge_kernel[grid](*results, output, where.cu_seqlens, *merging, num_warps=warps)


@lru_cache(256)
def _plan(
    tiles: flash.Tiles,
    N: int,
    S: int,
    group: int,
    n_groups: int,
    most_queries: int,
    n_keys: int,
    n_programs: int,
    n_splits: int | None,
) -> tuple[flash.Tiles, tuple[int, int, int]]:
    """The tiles and the grid. By default the keys are split until there are `n_programs`, to fill the GPU."""
    rows = max(16, next_power_of_2(most_queries * group))  # tensor cores take at least 16
    tiles = tiles._replace(queries=min(tiles.queries, rows))
    if n_splits is None:
        busy_tiles = S * n_groups * cdiv(min(cdiv(N, S), most_queries) * group, tiles.queries)
        n_splits = max(1, min(n_programs // busy_tiles, cdiv(n_keys, tiles.keys), MAX_SPLITS))
    return tiles, (S, n_groups * cdiv(most_queries * group, tiles.queries), n_splits)
