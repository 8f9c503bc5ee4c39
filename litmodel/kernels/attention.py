"""Attention for a whole batch, on each back end: which kernel takes which of its sequences."""

from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from litmodel import kernels
from litmodel.kernels import fallback
from litmodel.kernels.cpu import launchers

if TYPE_CHECKING:
    from litmodel.model import Batch

_FEW_QUERIES = 8  # the CPU kernel reads a sequence's keys once for each query, and SDPA once for them all


def with_triton(q: Tensor, k: Tensor, v: Tensor, batch: "Batch", rule: dict[str, Any]) -> Tensor | None:
    if batch.kv_cache is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return None  # the kernels have no gradient through a cache
    where = batch.input_pos, batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return kernels.decode_attention(q, k, v, *where, **rule)
    return kernels.prefill_attention(q, k, v, batch.cu_seqlens, *where, **rule)


def with_native(q: Tensor, k: Tensor, v: Tensor, batch: "Batch", rule: dict[str, Any]) -> Tensor | None:
    """The engine puts a batch's decoding sequences first. The kernel takes those, and SDPA the prompts after them."""
    where = batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return launchers.decode_attention(q, k, v, batch.sequence_ids, batch.input_pos, *where, **rule)

    short = list(takewhile(lambda span: len(span.positions) <= _FEW_QUERIES, batch.spans))
    long = batch.spans[len(short) :]
    if not short or (long and rule["softcap"] is not None):
        return None
    n = short[-1].tokens.stop
    y = launchers.decode_attention(q[:n], k, v, batch.sequence_ids[:n], batch.input_pos[:n], *where, **rule)
    if y is None:
        return None
    return torch.cat([y, *(fallback.attend(q, k, v, span, rule["scale"], rule["window"]) for span in long)])


def with_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: "Batch", rule: dict[str, Any]) -> Tensor | None:
    if rule["softcap"] is not None or not q.dtype == k.dtype == v.dtype:
        return None
    ys = [fallback.attend(q, k, v, span, rule["scale"], rule["window"]) for span in batch.spans]
    return torch.cat(ys) if len(ys) > 1 else ys[0]
