"""Attention by PyTorch's `scaled_dot_product_attention` (SDPA): for Apple's GPUs, half precision on a CPU, or no C."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.attention import by_slot, join, knows_positions, shrink
from litmodel.model import Batch, KVCache, attention
from litmodel.mods import Mod
from litmodel.ops import is_stock

_QUERIES_AT_ONCE = 256  # under a window


def _takes(q: Tensor, k: Tensor, v: Tensor, batch: Batch, *rule: Any) -> bool:
    """It calls a cache's own `read`, unless `by_slot` would give that other positions than the reference does."""
    cache = batch.kv_cache
    can_read = cache is None or is_stock(cache, KVCache.read) or is_stock(cache, KVCache.key_positions)
    return can_read and not batch.received and knows_positions(batch, *rule)


@attention.kernel("fallback", when=_takes, shrink=shrink)
def with_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    score_mod: Mod | None,
    mask_mod: Mod | None,
) -> Tensor | None:
    if softcap is not None or score_mod or mask_mod:
        return None
    ys = []
    for span in by_slot(batch).spans:
        keys, values = span.filled(k, v)
        if batch.kv_cache is not None:
            keys, values = batch.kv_cache.read(batch.layer, keys, values, span)
        if values.size(-1) != q.size(-1):
            return None
        dtype = torch.promote_types(q.dtype, torch.promote_types(keys.dtype, values.dtype))  # so that none is rounded
        queries = q[span.tokens].transpose(0, 1)
        positions = [position - span.first_key for position in span.positions]
        ys.append(attend(queries.to(dtype), keys.to(dtype), values.to(dtype), sinks, positions, scale, window))
    return join(ys).to(q.dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, query_pos: list[int], scale: float, window: int | None
) -> Tensor:
    """Attention within one sequence. q, k and v are (heads, tokens, head_size), and the first key has position 0."""
    (n_head, T, head_size), (n_groups, L, _) = q.shape, k.shape
    n_sinks = 0 if sinks is None else 1
    if T == L and (window or L) >= L and query_pos == list(range(L)):
        # A whole prompt: PyTorch knows this triangular mask, and skips the half that it hides.
        if sinks is not None:
            q, k, v = _with_sink_key(q, k, v, sinks, scale)
            q = F.pad(q, (0, 0, 1, 0))  # a spare query for the sink's slot keeps the mask a triangle
        y = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, scale=scale, enable_gqa=True)
        return y[0, :, n_sinks:, :head_size].transpose(0, 1)

    # SDPA keeps a mask for its backward pass. Under a window, a few queries at a time need only a small one.
    ys, step = [], _QUERIES_AT_ONCE if window else T
    for start, queries in zip(range(0, T, step), q.split(step, dim=1), strict=True):
        positions = query_pos[start : start + step]
        first = max(0, min(positions) - window + 1) if window else 0  # no window reaches back past this key
        end = min(max(positions) + 1, L)
        keys, values = k[:, first:end], v[:, first:end]
        if sinks is not None:
            queries, keys, values = _with_sink_key(queries, keys, values, sinks, scale)

        mask = None  # a single query sees all the keys that are left
        if len(positions) > 1:
            distance = torch.tensor(positions, device=q.device)[:, None] - torch.arange(first, end, device=q.device)
            mask = (distance >= 0) & (distance < (window or math.inf))
            mask = F.pad(mask, (n_sinks, 0), value=True).repeat(n_head // n_groups, 1)

        # A group's heads all read the same k and v, so stack them as more queries, and k and v are never copied.
        stacked = queries.reshape(1, n_groups, -1, queries.size(2))
        y = F.scaled_dot_product_attention(stacked, keys[None], values[None], mask, scale=scale)
        ys.append(y.reshape(queries.shape)[..., :head_size].transpose(0, 1))
    return join(ys)


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA has no sinks, so put a real key first, whose value is zero and whose score is each head's sink.

    Heads get eight more channels, as SDPA's fast back ends want a multiple of eight. A query holds its sink there, the
    new key holds ones, and the other keys hold zeros.
    """
    (n_head, T, head_size), lowest = q.shape, torch.finfo(q.dtype).min
    product = (sinks.flatten().to(torch.promote_types(q.dtype, torch.float32)) / scale).clamp(min=lowest)
    rounded = product.to(q.dtype)
    in_two_parts = torch.stack([rounded, (product - rounded).to(q.dtype)], dim=1)  # so that half precision loses none
    q = torch.cat([q, F.pad(in_two_parts, (0, 6))[:, None].expand(n_head, T, 8)], dim=2)
    k, v = F.pad(k, (0, 8, 1, 0)), F.pad(v, (0, 8, 1, 0))
    k[:, 0, head_size:] = 1
    return q, k, v
