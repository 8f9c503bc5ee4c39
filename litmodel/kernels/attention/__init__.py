"""Attention for a whole batch. Each back end has one kernel for prompts (prefill), and one for few queries (decode)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from litmodel import spans
from litmodel.kernels import ragged
from litmodel.model import Batch, KVCache
from litmodel.ops import is_stock

# A sequence with up to this many new tokens goes to the decode kernel. Speculative decoding checks that many at once.
FEW_QUERIES = 8


def takes(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: Any, window: Any, softcap: Any, sinks: Any, *mods: Any
) -> bool:
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor) or q.size(-1) != v.size(-1):
        return False
    if (cache := batch.kv_cache) is None:
        return True
    if not is_stock(cache, KVCache.read) or batch.received or k.dtype != q.dtype:
        return False
    if batch.windowed:
        return True
    if batch.page_table is not None or any(mods):
        return is_stock(cache, KVCache.slots, KVCache.key_positions)
    # The kernels take a slot's number for its position. That does no harm if a query sees every filled slot.
    return (batch.decoding and not window) or is_stock(cache, KVCache.key_positions)


def by_slot(batch: Batch) -> Batch:
    """For a cache that evicts: the batch as it would be if each query were in its sequence's last filled slot."""
    if batch.kv_cache is None or batch.windowed or is_stock(batch.kv_cache, KVCache.key_positions):
        return spans.by_slot(batch)
    n_filled = batch.input_pos_maxp1.clamp(max=batch.kv_cache.row_length)
    return replace(batch, input_pos=n_filled - 1, input_pos_maxp1=n_filled)


def shrink(q: Tensor, k: Tensor, v: Tensor, batch: Batch, *rule: Any) -> tuple:
    tokens, sequences, small = ragged.cut(by_slot(batch))
    values = batch.token_values
    if batch.kv_cache is None:
        small = replace(small, token_values=None if values is None else values[tokens])
        return q[tokens], k[tokens], v[tokens], small, *rule
    page_table = None if batch.page_table is None else batch.page_table[sequences]
    if page_table is None:  # the rows become a cache of their own. k and v may be one tensor
        length = int(small.input_pos_maxp1.max())
        rows = {id(x): x[:, :, :length][sequences] for x in (k, v, values) if x is not None}
        k, v, values = rows[id(k)], rows[id(v)], rows.get(id(values))
    small = replace(small, kv_cache=KVCache([k], [v]), page_table=page_table, token_values=values)
    return q[tokens], k, v, small, *rule


def join(ys: list[Tensor]) -> Tensor:
    return torch.cat(ys) if len(ys) > 1 else ys[0]
