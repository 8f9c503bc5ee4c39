"""The attention that each key receives, for a cache that evicts by it. `spans.Received.add` is the definition.

    total_j += Σ_h Σ_p 2^(score(q_hp, k_j) - lse_hp)        over a group's heads h, and the queries p >= first_query

A weight is known only once its query has seen every key. So the attention kernels leave each query's lse, and this
kernel then makes the scores again, as the backward pass does. A program owns a tile of one sequence's keys, for one
key/value head, and walks the queries that count. Each total has one writer, so there are no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.attention import flash
from litmodel.ops.launch import cdiv
from litmodel.spans import Received

_POSITIONS_AT_ONCE = tl.constexpr(256)


@triton.jit
def survey(input_pos: tl.tensor, n_queries: tl.tensor, reached: tl.tensor) -> tl.tuple:
    """A sequence's lowest and highest positions, and the first of its queries whose position is `reached` or later."""
    lowest, highest, earliest = 2**31 - 1, -1, n_queries
    for start in range(0, n_queries, _POSITIONS_AT_ONCE):
        query = tl.minimum(start + tl.arange(0, _POSITIONS_AT_ONCE), n_queries - 1)
        position = tl.load(input_pos + query).to(tl.int32)
        lowest, highest = tl.minimum(lowest, tl.min(position)), tl.maximum(highest, tl.max(position))
        earliest = tl.minimum(earliest, tl.min(tl.where(position >= reached, query, n_queries)))
    return lowest, highest, earliest


@triton.jit(
    do_not_specialize=[
        "cu_seqlens",
        "input_pos",
        "maxp1",
        "maxp1_stride",
        "page_table",
        "table_stride",
        "N",
        "n_tiles",
        "first_query",
    ]
)
def received_kernel(
    q: tl.tuple,
    k: tl.tuple,
    totals: tl.tuple,
    lse: tl.tensor,  # (n_head, N)
    cu_seqlens: tl.tensor,
    input_pos: tl.tensor,
    maxp1: tl.tensor,
    maxp1_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    first_query: tl.tensor,
    mods: tl.tuple,
    spec: tl.constexpr,
) -> None:
    sequence, start, kv_head = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles * spec.block_k, tl.program_id(1)
    if cu_seqlens is None:
        first, n_queries = sequence, 1
    else:
        first = tl.load(cu_seqlens + sequence).to(tl.int32)
        n_queries = tl.load(cu_seqlens + sequence + 1).to(tl.int32) - first
    lowest, highest, earliest = survey(input_pos + first, n_queries, tl.maximum(first_query, start))
    end = tl.minimum(highest + 1, tl.load(maxp1 + sequence * maxp1_stride).to(tl.int32))
    if (highest < first_query) | (start >= end):
        return

    slot = start + tl.arange(0, spec.block_k)
    kv = flash.select_kv(k, totals, sequence, kv_head, page_table, table_stride)  # the totals are laid out as v is
    key_pointers, total_pointers = flash.locate_kv(kv, start, end, spec)
    keys = flash.load_heads(key_pointers, slot < end, spec)
    if spec.is_int8:
        k_scale = tl.load(flash.locate_scales(key_pointers, spec), mask=slot < end, other=0.0)

    # As in the decode kernel, a row is one of the group's heads of one query.
    sums = tl.full((spec.block_k,), 0, tl.float32)
    for row_start in range(earliest * spec.group, n_queries * spec.group, spec.block_q):
        row = row_start + tl.arange(0, spec.block_q)
        token = first + tl.minimum(row // spec.group, n_queries - 1)  # spare rows repeat the last query
        head = kv_head * spec.group + row % spec.group
        position = tl.load(input_pos + token).to(tl.int32)
        row_lse = tl.load(lse + head.to(tl.int64) * N + token)
        queries = flash.load_heads(flash.select(q, token, head).pointer, None, spec)
        products = flash.dot_heads(keys, queries)  # (block_k, block_q)
        if spec.is_int8:
            products *= k_scale[:, None]
        at = flash.At(sequence, head[None, :], position[None, :], slot[:, None])
        weights = tl.exp2(flash.modified(products, mods, at, spec) * spec.to_base_2 - row_lse[None, :])
        counts = (row < n_queries * spec.group) & (position >= first_query)
        sums += tl.sum(tl.where(flash.sees(mods, at, spec) & counts[None, :], weights, 0.0), 1)

    # A new key has no total yet, and the first query that counts starts them all anew.
    n_old = tl.where(lowest > first_query, tl.minimum(lowest, end), 0)
    tl.store(total_pointers, sums + tl.load(total_pointers, mask=slot < n_old, other=0.0), mask=slot < end)


def add_received(
    received: Received,
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    where: flash.Where,
    rule: flash.Rule,
    budget: int | None = None,
) -> None:
    """`lse` is what the attention kernels left for these queries. No sequence has more keys than any `budget`."""
    N, (_, n_groups, row_length, _) = len(q), k.shape
    S = N if where.cu_seqlens is None else where.cu_seqlens.size(0) - 1
    capacity = row_length * (1 if where.page_table is None else where.page_table.size(1))
    # The decode kernel's tiles serve, but here it is the queries that stream by: a few at a time, double-buffered.
    tiles = flash.choose_tiles("decode", q, rule)
    tiles = tiles._replace(queries=min(tiles.queries, 32), stages=min(tiles.stages, 2))
    n_tiles = cdiv(min(capacity, budget or capacity), tiles.keys)

    totals = flash.Strided(received.totals, *received.totals.stride()[:3])
    tensors = flash.strided(q), flash.strided(k), totals, lse
    constants = flash.constants(q, k, k, rule, tiles, paged=where.page_table is not None)
    numbers, mods = (N, n_tiles, received.first_query), flash.mods_of(rule.expression)
    received_kernel[S * n_tiles, n_groups](*tensors, *where.arguments(), *numbers, mods, **constants)
