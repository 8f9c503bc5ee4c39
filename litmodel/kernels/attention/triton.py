"""Which Triton kernel takes which of a batch's sequences. What the two share is in flash.py."""

from torch import Tensor

from litmodel.kernels.attention import FEW_QUERIES, by_slot, decode, expressions, flash, prefill, shrink, takes
from litmodel.kernels.attention.received import add_received
from litmodel.model import Batch, attention
from litmodel.mods import Mod
from litmodel.ops.arguments import needs_grad
from litmodel.ops.launch import empty_like


@attention.kernel("triton", when=takes, shrink=shrink)
def with_triton(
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
    """The host does not know a ragged batch's lengths. So it launches both kernels, and each skips the other's part."""
    try:
        rule = flash.Rule(scale, window, expressions.trace(q, batch, softcap, score_mod, mask_mod))
    except expressions.Untraceable:
        return None
    sinks = flash.checked_sinks(sinks, q)
    if (cache := batch.kv_cache) is None:
        return prefill.without_cache(q, k, v, sinks, batch.cu_seqlens, rule)
    if needs_grad(q, k, v, sinks, rule.expression and rule.expression.tensors):
        return None  # the kernels have no gradient through a cache
    if k.dtype != v.dtype or k.element_size() > q.element_size():
        return None  # the tiles are chosen for q's dtype, and a wider cache would not fit
    if not (flash.has_aligned_scales(k) and flash.has_aligned_scales(v)):
        return None
    batch, y = by_slot(batch), empty_like(q)
    cu_seqlens = None if batch.decoding else batch.cu_seqlens
    where = flash.Where(cu_seqlens, batch.input_pos, batch.input_pos_maxp1, batch.page_table)
    arguments = y, q, k, v, sinks, where, rule
    lse = flash.empty_lse(q) if batch.received else None

    longest = batch.tokens_each or len(q)
    is_ragged = batch.tokens_each is None and len(batch.input_pos_maxp1) > 1
    if batch.decoding:
        decode.decode_into(*arguments, lse=lse)
    elif longest <= FEW_QUERIES or is_ragged:
        decode.decode_into(*arguments, most_queries=FEW_QUERIES, lse=lse)
    if longest > FEW_QUERIES and not batch.decoding:
        prefill.prefill_into(*arguments, lse=lse, skip_up_to=FEW_QUERIES)
    if batch.received and lse is not None:
        add_received(batch.received, q, k, lse, where, rule, cache.budget)
    return y
