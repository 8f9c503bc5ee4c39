"""Which Triton kernel takes which of a batch's sequences. What the two share is in flash.py."""

from torch import Tensor

from litmodel.kernels.attention import FEW_QUERIES, by_slot, decode, flash, prefill, shrink, takes
from litmodel.model import Batch, attention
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
) -> Tensor | None:
    """The host does not know a ragged batch's lengths. So it launches both kernels, and each skips the other's part."""
    if batch.kv_cache is None:
        return prefill.prefill_attention(
            q, k, v, batch.cu_seqlens, scale=scale, window=window, softcap=softcap, sinks=sinks
        )
    if needs_grad(q, k, v, sinks):
        return None  # the kernels have no gradient through a cache
    batch, y = by_slot(batch), empty_like(q)
    cu_seqlens = None if batch.decoding else batch.cu_seqlens
    where = flash.Where(cu_seqlens, batch.input_pos, batch.input_pos_maxp1, batch.page_table)
    arguments = y, q, k, v, flash.checked_sinks(sinks, q), where, flash.Rule(scale, window, softcap)

    longest = batch.tokens_each or len(q)
    is_ragged = batch.tokens_each is None and len(batch.input_pos_maxp1) > 1
    if batch.decoding:
        decode.decode_into(*arguments)
    elif longest <= FEW_QUERIES or is_ragged:
        decode.decode_into(*arguments, most_queries=FEW_QUERIES)
    if longest > FEW_QUERIES and not batch.decoding:
        prefill.prefill_into(*arguments, skip_up_to=FEW_QUERIES)
    return y
