"""Attention for a whole batch, on each back end: which kernel takes which of its sequences."""

from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from litmodel.kernels import fallback
from litmodel.kernels.cpu import launchers

if TYPE_CHECKING:
    from litmodel.model import Batch

# A sequence with up to this many new tokens goes to the decode kernel. Speculative decoding checks that many at once.
FEW_QUERIES = 8


def with_triton(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: "Batch", rule: dict[str, Any]
) -> Tensor | None:
    """The host does not know a ragged batch's lengths. So it launches both kernels, and each skips the other's part."""
    from litmodel.kernels import decode, flash, prefill  # these need Triton, and the other back ends do not

    if batch.kv_cache is None:
        return prefill.prefill_attention(q, k, v, batch.cu_seqlens, sinks=sinks, **rule)
    if flash.needs_grad(q, k, v, sinks):
        return None  # the kernels have no gradient through a cache
    in_cache = batch.input_pos, batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return decode.decode_attention(q, k, v, *in_cache, sinks=sinks, **rule)

    longest = batch.tokens_each or len(q)
    is_ragged = batch.tokens_each is None and len(batch.input_pos_maxp1) > 1
    y, where = q.new_empty(q.shape), flash.Where(batch.cu_seqlens, *in_cache)
    arguments = y, q, k, v, flash.checked_sinks(sinks, q), where, flash.Rule(**rule)
    if longest <= FEW_QUERIES or is_ragged:
        decode.decode_into(*arguments, most_queries=FEW_QUERIES)
    if longest > FEW_QUERIES:
        prefill.prefill_into(*arguments, skip_up_to=FEW_QUERIES)
    return y


def with_native(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: "Batch", rule: dict[str, Any]
) -> Tensor | None:
    """The engine puts a batch's decoding sequences first. One call takes all those, and then one each prompt."""
    rule = {**rule, "sinks": sinks}
    where = batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return launchers.decode_attention(q, k, v, batch.sequence_ids, batch.input_pos, *where, **rule)

    short, ys = [], []
    if batch.kv_cache is not None:
        short = list(takewhile(lambda span: len(span.positions) <= FEW_QUERIES, batch.spans))
    if short:
        n = short[-1].tokens.stop
        ys.append(launchers.decode_attention(q[:n], k, v, batch.sequence_ids[:n], batch.input_pos[:n], *where, **rule))
    for span in batch.spans[len(short) :]:
        positions = torch.tensor(span.positions)
        ys.append(launchers.prefill_attention(q[span.tokens], span.read(k), span.read(v), positions, **rule))
    taken = [y for y in ys if y is not None]
    return _join(taken) if len(taken) == len(ys) else None


def with_sdpa(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: "Batch", rule: dict[str, Any]
) -> Tensor | None:
    if rule["softcap"] is not None or not q.dtype == k.dtype == v.dtype:
        return None
    return _join([fallback.attend(q, k, v, sinks, span, rule["scale"], rule["window"]) for span in batch.spans])


def _join(ys: list[Tensor]) -> Tensor:
    return torch.cat(ys) if len(ys) > 1 else ys[0]
