"""Attention for a whole batch. Each back end has one kernel for prompts (prefill), and one for few queries (decode)."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from litmodel import spans
from litmodel.buffers import SCALE_BYTES
from litmodel.kernels import ragged
from litmodel.model import Batch, KVCache
from litmodel.ops import is_stock
from litmodel.spans import Received, Span

# A sequence with up to this many new tokens goes to the decode kernel. Speculative decoding checks that many at once.
FEW_QUERIES = 8

_LARGEST_PAGE = 256  # of the cache that is made for a check. A ring is one page, and may have thousands of slots


def takes(q: Tensor, k: Tensor, v: Tensor, batch: Batch, *rule: Any) -> bool:
    """For the kernels that read a cache where it lies. It has any float dtype, or is int8 as buffers.py lays it out."""
    if batch.kv_cache is not None and not is_stock(batch.kv_cache, KVCache.read):
        return False
    return q.size(-1) == head_size_of(v) and knows_positions(batch, *rule)


def head_size_of(stored: Tensor) -> int:
    return stored.size(-1) - (SCALE_BYTES if stored.dtype == torch.int8 else 0)


def knows_positions(batch: Batch, scale: Any, window: Any, softcap: Any, sinks: Any, *mods: Any) -> bool:
    """Whether a kernel can find each key and its position, and follow this rule for weighing it."""
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        return False
    if (cache := batch.kv_cache) is None:
        return True
    if batch.windowed:  # only the window keeps a kernel from the keys that are gone
        return bool(window) and window <= batch.windowed.window
    if batch.received:  # a window that is as long as the context hides nothing
        hides_keys = any(mods) or (window and not 0 < batch.block_size <= window)
        return not hides_keys and is_stock(cache, KVCache.slots, KVCache.key_positions)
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
    """A few queries. With a cache, some of their keys are copied to a small one, as the real one may be huge."""
    batch = by_slot(batch)
    tokens, sequences, small = ragged.cut(batch)
    if batch.kv_cache is None:
        small = replace(small, token_values=None if batch.token_values is None else batch.token_values[tokens])
        return q[tokens], k[tokens], v[tokens], small, *rule

    lengths = small.input_pos_maxp1.tolist()
    row_length = max(lengths) if batch.page_table is None else min(k.size(2), _LARGEST_PAGE)
    n_rows = len(lengths) * math.ceil(max(lengths) / row_length)
    table = torch.arange(n_rows, device=q.device).view(len(lengths), -1)

    def to_cache(like: Tensor, by_sequence: tuple[Tensor, ...]) -> Tensor:
        """What was read ends at each sequence's last position, so it fills any window."""
        is_as_stored = (like.dtype, like.size(3)) == (by_sequence[0].dtype, by_sequence[0].size(2))
        buffer = ragged.small_cache(like if is_as_stored else by_sequence[0][None].contiguous(), n_rows, row_length)
        for pages, length, x in zip(table, lengths, by_sequence, strict=True):
            positions = torch.arange(length - x.size(1), length, device=q.device)
            buffer[pages[positions // row_length], :, positions % row_length] = x.transpose(0, 1)
        return buffer

    chosen = [span for span in batch.spans if span.sequence in sequences]
    firsts = [_first_keys(span, n) for span, n in zip(chosen, lengths, strict=True)]
    keys, values = zip(*(_read(k, v, span, batch) for span in firsts), strict=True)
    small_k = to_cache(k, keys)
    small_v = small_k if v is k else to_cache(v, values)
    changes: dict[str, Any] = {"kv_cache": KVCache([small_k], [small_v]), "layer": 0, "page_tables": None}
    if batch.page_table is not None:
        changes["page_table"] = table.to(batch.page_table.dtype)
    if batch.token_values is not None:
        changes["token_values"] = to_cache(batch.token_values, tuple(s.filled(batch.token_values)[0] for s in firsts))
    if batch.windowed:
        changes["windowed"] = batch.windowed._replace(page_size=row_length)
    if batch.received:  # some of the queries must count, and there must be old totals to add to or to drop
        totals = ragged.small_cache(batch.received.totals, n_rows, row_length).fill_(0.1)
        changes["received"] = Received(totals, min(batch.received.first_query, max(lengths) // 2))
    return q[tokens], small_k, small_v, replace(small, **changes), *rule


def _first_keys(span: Span, n: int) -> Span:
    """The span, with no more than n keys."""
    where = span.where[:, :n] if isinstance(span.where, Tensor) else span.where
    return span._replace(where=where, key_pos=span.key_pos[:n])


def _read(k: Tensor, v: Tensor, span: Span, batch: Batch) -> tuple[Tensor, ...]:
    """A span's keys and values as they are stored, unless the cache has its own way to read them."""
    cache, (keys, values) = batch.kv_cache, span.filled(k, v)
    if cache is None or is_stock(cache, KVCache.read):
        return keys, values
    return cache.read(batch.layer, keys, values, span)


def join(ys: list[Tensor]) -> Tensor:
    return torch.cat(ys) if len(ys) > 1 else ys[0]
