"""Which Triton kernel takes which of a batch's sequences. What the two share is in flash.py."""

from torch import Tensor

from litmodel.kernels.attention import FEW_QUERIES, by_slot, decode, expressions, flash, prefill, shrink, takes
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
    if batch.kv_cache is None:
        return prefill.without_cache(q, k, v, sinks, batch.cu_seqlens, rule)
    if needs_grad(q, k, v, sinks, rule.expression and rule.expression.tensors):
        return None  # the kernels have no gradient through a cache
    batch, y = by_slot(batch), empty_like(q)
    cu_seqlens = None if batch.decoding else batch.cu_seqlens
    where = flash.Where(cu_seqlens, batch.input_pos, batch.input_pos_maxp1, batch.page_table)
    arguments = y, q, k, v, sinks, where, rule

    longest = batch.tokens_each or len(q)
    is_ragged = batch.tokens_each is None and len(batch.input_pos_maxp1) > 1
    if batch.decoding:
        decode.decode_into(*arguments)
    elif longest <= FEW_QUERIES or is_ragged:
        decode.decode_into(*arguments, most_queries=FEW_QUERIES)
    if longest > FEW_QUERIES and not batch.decoding:
        prefill.prefill_into(*arguments, skip_up_to=FEW_QUERIES)
    return y
