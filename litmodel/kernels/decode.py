"""Attention for one query a sequence, against a cache (Flash-Decoding).

    y = Σ_j softmax_j(cap(q · k_j * scale)) v_j        over  p - window < j <= p  and  j < input_pos_maxp1

All the time goes into reading the cache, so the heads of a query group are the rows of one tile, and read their
key/value head once. A small batch would leave most of a GPU idle, so the keys are split among several programs, and a
second kernel weighs each split's y_i by its share of the softmax's denominator:

    y = Σ_i 2^lse_i y_i / Σ_i 2^lse_i

The grid depends only on shapes, and lengths are loaded on the device, so one CUDA graph serves every length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels import flash
from litmodel.kernels.launch import hardware, launch

MAX_SPLITS = 64  # the merge holds all of a head's splits in registers


@triton.jit(do_not_specialize=["input_pos", "maxp1", "maxp1_stride", "page_table", "table_stride"])
def decode_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    partial: tl.tensor,  # (S, n_head, splits, head_size)
    lse: tl.tensor,  # (S, n_head, splits)
    input_pos: tl.tensor,
    maxp1: tl.tensor,
    maxp1_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    spec: tl.constexpr,
) -> None:
    sequence, split, n_splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tiles_a_group: tl.constexpr = (spec.group + spec.block_q - 1) // spec.block_q  # 1, unless the group is huge
    kv_head, tile = tl.program_id(1) // tiles_a_group, tl.program_id(1) % tiles_a_group
    member = tile * spec.block_q + tl.arange(0, spec.block_q)
    head = kv_head * spec.group + member
    mask = member < spec.group

    # Only the keys that the query sees are shared out, in whole tiles, so the size of the cache costs nothing.
    position = tl.load(input_pos + sequence).to(tl.int32)
    first = flash.window_start(position, spec)
    last = tl.minimum(position + 1, tl.load(maxp1 + sequence * maxp1_stride).to(tl.int32))
    share = tl.cdiv(tl.maximum(last - first, 0), n_splits * spec.block_k) * spec.block_k
    start = first + split * share
    end = tl.minimum(start + share, last)

    queries = flash.load_heads(flash.select(q, sequence, head).pointer, mask, spec)
    kv = flash.select_kv(k, v, sequence, kv_head, page_table, table_stride)
    positions = tl.full((spec.block_q,), position, tl.int32)
    state = flash.attend(flash.start_softmax(spec), queries, positions, kv, start, end, spec, EDGE=True)

    output, row_lse = flash.finish_softmax(state)
    row = (sequence.to(tl.int64) * spec.n_head + head) * n_splits + split
    flash.store_heads(partial + row * spec.head_size, output, mask, spec)
    if lse is not None:
        tl.store(lse + row, row_lse, mask=mask)


@triton.jit(do_not_specialize=["n_splits"])
def merge_kernel(
    partial: tl.tensor, lse: tl.tensor, y: tl.tensor, n_splits: tl.tensor, SPLITS: tl.constexpr, spec: tl.constexpr
) -> None:
    """One program a sequence and head. A split with no keys holds zeros and the lowest lse, so it counts for none."""
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    row = head * n_splits + split
    mask = split < n_splits
    row_lse = tl.load(lse + row, mask=mask, other=float("-inf"))
    weight = tl.exp2(row_lse - tl.max(row_lse))
    outputs = flash.load_heads(partial + row * spec.head_size, mask, spec)
    merged = tl.sum(outputs * weight[:, None], 0) / tl.sum(weight)
    channel = tl.arange(0, spec.block_d)
    tl.store(y + head * spec.head_size + channel, merged, mask=channel < spec.head_size)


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
    n_splits: int | None = None,
) -> Tensor:
    """Attention for the newest token of each of S sequences. Returns (S, n_head, head_size), and never syncs.

    Args:
        q: (S, n_head, head_size).
        k, v: A layer's cache, (rows, n_query_groups, row_length, head_size), with the new tokens already written.
        input_pos: (S,), each query's slot in its sequence.
        input_pos_maxp1: (S,); no slot from there on is read. 0 marks a row of padding, which gives zeros.
        page_table: (S, pages), the cache rows that make up each sequence. Default: sequence s is row s.
        n_splits: How many programs share a sequence's keys. Default: enough for two on each multiprocessor.
    """
    (S, n_head, head_size), (_, n_groups, row_length, _) = q.shape, k.shape
    group, tiles = n_head // n_groups, flash.choose_tiles("decode", q)
    tiles = tiles._replace(queries=min(tiles.queries, max(16, triton.next_power_of_2(group))))  # a dot needs 16 rows
    tiles_a_sequence = n_groups * triton.cdiv(group, tiles.queries)
    if n_splits is None:
        capacity = row_length * (1 if page_table is None else page_table.size(1))
        wanted = 2 * hardware(q.device).multiprocessors // (S * tiles_a_sequence)
        n_splits = max(1, min(wanted, triton.cdiv(min(capacity, window or capacity), tiles.keys), MAX_SPLITS))

    y = q.new_empty(q.shape)
    partial, lse = y, None  # a single split is the answer
    if n_splits > 1:
        partial = q.new_empty(S, n_head, n_splits, head_size, dtype=torch.float32)
        lse = q.new_empty(S, n_head, n_splits, dtype=torch.float32)
    grid = (S, tiles_a_sequence, n_splits)
    lengths = (input_pos, *flash.with_stride(input_pos_maxp1), *flash.with_stride(page_table))
    constants = flash.constants(q, k, flash.Rule(scale, window, softcap), tiles, paged=page_table is not None)
    launch(decode_kernel, grid, *map(flash.strided, (q, k, v)), partial, lse, *lengths, **constants)
    if n_splits > 1:
        padded = triton.next_power_of_2(n_splits)
        launch(merge_kernel, (S * n_head,), partial, lse, y, n_splits, SPLITS=padded, spec=constants["spec"])
    return flash.NoGradient.apply(y, q, k, v) if flash.needs_grad(q, k, v) else y
