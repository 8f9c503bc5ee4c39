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

# The CPU's decode kernel reads a sequence's keys once for each query, and its prefill kernel once a tile.
_FEW_QUERIES = 8


def with_triton(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: "Batch", rule: dict[str, Any]
) -> Tensor | None:
    if sinks is not None:
        return None
    if batch.kv_cache is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return None  # the kernels have no gradient through a cache
    where = batch.input_pos, batch.input_pos_maxp1, batch.page_table
    if batch.decoding:
        return kernels.decode_attention(q, k, v, *where, **rule)
    return kernels.prefill_attention(q, k, v, batch.cu_seqlens, *where, **rule)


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
        short = list(takewhile(lambda span: len(span.positions) <= _FEW_QUERIES, batch.spans))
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
    if rule["softcap"] is not None or sinks is not None or not q.dtype == k.dtype == v.dtype:
        return None
    return _join([fallback.attend(q, k, v, span, rule["scale"], rule["window"]) for span in batch.spans])


def _join(ys: list[Tensor]) -> Tensor:
    return torch.cat(ys) if len(ys) > 1 else ys[0]
