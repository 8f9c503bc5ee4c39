"""The Python side of decode.c and prefill.c."""

from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from litmodel.kernels.attention import FEW_QUERIES, by_slot, join, shrink, takes
from litmodel.kernels.build import are_fp32, call, fp32, int64, is_cache
from litmodel.model import Batch, attention

_WIDEST_HEAD = 576  # prefill.c keeps a tile of queries on its thread's stack


@attention.kernel("native", when=takes, shrink=shrink, training=False)
def with_c(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """The engine puts a batch's decoding sequences first. One call takes all those, and then one each prompt."""
    batch = by_slot(batch)
    rule: dict[str, Any] = {"scale": scale, "window": window, "softcap": softcap, "sinks": sinks}
    where = batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return decode_attention(q, k, v, batch.sequence_ids, batch.input_pos, *where, **rule)

    short, ys = [], []
    if batch.kv_cache is not None:
        short = list(takewhile(lambda span: len(span.positions) <= FEW_QUERIES, batch.spans))
    if short:
        n = short[-1].tokens.stop
        ys.append(decode_attention(q[:n], k, v, batch.sequence_ids[:n], batch.input_pos[:n], *where, **rule))
    for span in batch.spans[len(short) :]:
        positions = torch.tensor(span.positions)
        ys.append(prefill_attention(q[span.tokens], *span.filled(k, v), positions, **rule))
    taken = [y for y in ys if y is not None]
    return join(taken) if len(taken) == len(ys) else None


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Tensor,
    input_pos: Tensor,
    input_pos_maxp1: Tensor,
    page_table: Tensor | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Attention for N single queries. `sequences` (N,) says whose each is; the rest is as in decode.py."""
    N, n_head, head_size = q.shape
    if q.dtype != torch.float32 or not is_cache(k, v, head_size) or n_head % k.size(1):
        return None
    if not sequences.shape == input_pos.shape == (N,) or (sinks is not None and sinks.shape != (n_head,)):
        return None
    if page_table is not None and len(page_table) < len(input_pos_maxp1):
        return None

    n_rows, n_groups, row_length, _ = k.shape
    threads = torch.get_num_threads()
    n_splits = 1 if N * n_groups >= 4 * threads else threads
    y, partial = q.new_empty(q.shape), q.new_empty(N, n_head, n_splits, 2 + head_size)
    pages = (None, 1) if page_table is None else (int64(page_table), page_table.size(1))
    where = int64(sequences), int64(input_pos), int64(input_pos_maxp1), *pages
    sizes = N, n_head, n_groups, head_size, n_rows, row_length, n_splits
    options = float(scale), window, float(softcap or 0), None if sinks is None else fp32(sinks)
    call("decode_attention", fp32(q), k, v, y, partial, *where, *sizes, *options)
    return y


def prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    input_pos: Tensor,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Attention within one sequence. q is (T, n_head, head_size), and k and v are (n_groups, L, head_size)."""
    (T, n_head, head_size), (n_groups, L, _) = q.shape, k.shape
    if not are_fp32(q, k, v) or not k.shape == v.shape == (n_groups, L, head_size):
        return None
    if n_head % n_groups or input_pos.shape != (T,) or head_size > _WIDEST_HEAD:
        return None
    if sinks is not None and sinks.shape != (n_head,):
        return None

    y = q.new_empty(q.shape)
    k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (k, v))
    keys = k, k.stride(0), k.stride(1)
    values = v, v.stride(0), v.stride(1)
    sizes = T, L, n_head, n_groups, head_size
    options = float(scale), window, float(softcap or 0), None if sinks is None else fp32(sinks)
    call("prefill_attention", fp32(q), *keys, *values, y, int64(input_pos), *sizes, *options)
    return y
