"""The Python side of decode.c, prefill.c and backward.c."""

import struct
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.errors import LitModelError
from litmodel.kernels.attention import FEW_QUERIES, by_slot, expressions, join, shrink, takes
from litmodel.kernels.attention.expressions import Expression
from litmodel.kernels.attention.expressions.graph import Graph
from litmodel.kernels.attention.expressions.printing import C_ELEMENTS, as_c
from litmodel.kernels.build import (
    CACHE_FORMATS,
    are_fp32,
    are_slots,
    call,
    fp32,
    has_dense_rows,
    int64,
    is_cache,
    row_bytes,
)
from litmodel.model import Batch, attention
from litmodel.mods import Mod
from litmodel.ops.arguments import needs_grad
from litmodel.ops.replay import replayed_as_python
from litmodel.spans import Received, Span

_WIDEST_HEAD = 576  # tiles.h keeps a tile of queries on its thread's stack
_KEYS = 48  # in a tile, as in softmax.h


class Rule(NamedTuple):
    """How queries weigh keys."""

    scale: float
    window: int | None = None
    sinks: Tensor | None = None
    expression: Expression | None = None


@attention.kernel("native", when=takes, shrink=shrink)
def with_c(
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
    try:
        expression = expressions.trace(q, batch, softcap, score_mod, mask_mod)
    except expressions.Untraceable:
        return None
    if q.size(1) % k.size(1) or (sinks is not None and sinks.shape != (q.size(1),)):
        return None
    rule, read = Rule(scale, window, sinks, expression), expression.tensors if expression else ()
    if not needs_grad(q, k, v, sinks, read):
        y = _forward(q, k, v, by_slot(batch), rule)
    elif batch.kv_cache is None and are_fp32(k, v) and _fit(q, k, v, batch):
        y = _Differentiable.apply(batch.spans, rule, q, k, v, sinks, *read)
    else:
        return None
    if y is not None and expression and expression.graph.checks:
        _refuse_failed_checks(y, q, read)
    return y


def _forward(q: Tensor, k: Tensor, v: Tensor, batch: Batch, rule: Rule) -> Tensor | None:
    """The engine puts a batch's decoding sequences first. One call takes all those, and then one each prompt."""
    if batch.decoding:
        return decode_attention(q, k, v, batch, rule)

    short = []
    if batch.kv_cache is not None:
        short = list(takewhile(lambda span: len(span.positions) <= FEW_QUERIES, batch.spans))
    prompts = batch.spans[len(short) :]
    # This is the last chance to decline. Once a sequence has added to `received`, PyTorch would add it again.
    if prompts and not _fit(q, k, v, batch):
        return None
    ys = []
    if short:
        if (y := decode_attention(q[: short[-1].tokens.stop], k, v, batch, rule)) is None:
            return None
        ys.append(y)
    for span in prompts:
        ys.append(prefill_attention(q, k, v, span, rule, received=batch.received))
    return join(ys)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch, rule: Rule) -> Tensor | None:
    """Attention for the batch's first N queries, each by itself."""
    (N, n_head, head_size), page_table = q.shape, batch.page_table
    if q.dtype != torch.float32 or not is_cache(k, v, head_size):
        return None
    if batch.sequence_ids.shape != batch.input_pos.shape or len(batch.input_pos) < N:
        return None
    if page_table is not None and len(page_table) < len(batch.input_pos_maxp1):
        return None

    n_rows, n_groups, row_length, _ = k.shape
    n_pages = 1 if page_table is None else page_table.size(1)
    capacity = n_pages * row_length
    received: tuple = None, 0, 0, None, None
    if batch.received:
        totals, first_query = batch.received
        if totals.shape != (*k.shape[:3], 1) or not are_fp32(totals) or not has_dense_rows(totals):
            return None
        if batch.kv_cache and batch.kv_cache.budget:  # the scores are saved, and a page table may be far wider
            capacity = min(capacity, batch.kv_cache.budget)
        received = totals, row_bytes(totals), first_query, q.new_empty(N, n_head, capacity), q.new_empty(N, n_head)

    threads = torch.get_num_threads()
    n_splits = 1 if N * n_groups >= 4 * threads else threads
    y, states = q.new_empty(q.shape), q.new_empty(N, n_head, 2 + head_size)
    most_tiles = min(capacity, rule.window or capacity) // _KEYS + 2
    parts = q.new_empty(most_tiles, *states.shape) if n_splits > 1 else None
    tensors = fp32(q), k, v, CACHE_FORMATS[k.dtype], row_bytes(k), y, states, parts
    where = map(int64, (batch.sequence_ids, batch.input_pos, batch.input_pos_maxp1))
    pages = None if page_table is None else int64(page_table), n_pages
    sizes = N, n_head, n_groups, head_size, n_rows, row_length, capacity, n_splits
    mods = _Mods(rule.expression, "decode.c")
    options = float(rule.scale), rule.window, _sinks(rule), mods.fields
    call("decode_attention", *tensors, *where, *pages, *sizes, *options, *received, source=mods.source)
    return y


def prefill_attention(
    q: Tensor, k: Tensor, v: Tensor, span: Span, rule: Rule, lse: Tensor | None = None, received: Received | None = None
) -> Tensor:
    """Attention within one sequence of a batch."""
    q, (k, v) = q[span.tokens], span.filled(k, v)
    (T, n_head, head_size), (n_groups, n_keys, _) = q.shape, k.shape
    lse = q.new_empty(n_head, T) if received else lse
    y, mods = q.new_empty(q.shape), _Mods(rule.expression, "prefill.c")
    tensors = fp32(q), *_with_byte_strides(k), *_with_byte_strides(v), CACHE_FORMATS[k.dtype], y, lse
    where = int64(span.query_pos), span.first_key, T, span.first_key + n_keys
    options = float(rule.scale), rule.window, _sinks(rule), mods.fields, span.sequence
    call("prefill_attention", *tensors, *where, n_head, n_groups, head_size, *options, source=mods.source)
    if received and lse is not None and max(span.positions) >= received.first_query:
        _add_received(received, q, k, lse, span, rule)
    return y


def _add_received(received: Received, q: Tensor, k: Tensor, lse: Tensor, span: Span, rule: Rule) -> None:
    """The second pass, over only the queries that count."""
    (_, n_head, head_size), (n_groups, L, _) = q.shape, k.shape
    counts = span.query_pos >= received.first_query
    positions, sums, mods = int64(span.query_pos[counts]), q.new_zeros(n_head, L), _Mods(rule.expression, "prefill.c")
    tensors = fp32(q[counts]), *_with_byte_strides(k), CACHE_FORMATS[k.dtype], fp32(lse[:, counts]), sums, positions
    sizes = len(positions), L, n_head, n_groups, head_size
    call("prefill_received", *tensors, *sizes, float(rule.scale), mods.fields, span.sequence, source=mods.source)
    # The queries are summed already, so `add` is told of a single one that gave all those weights.
    received.add(sums.view(n_groups, -1, 1, L), span._replace(query_pos=positions[:1]))


class _Differentiable(torch.autograd.Function):
    """As in prefill.py, it saves one number a query and head, from which backward.c rebuilds the weights."""

    @staticmethod
    def forward(ctx: Any, spans: list[Span], rule: Rule, *inputs: Any) -> Tensor:
        q, k, v, *_ = inputs
        lses = [q.new_empty(q.size(1), len(span.positions)) for span in spans]
        ys = [prefill_attention(q, k, v, span, rule, lse) for span, lse in zip(spans, lses, strict=True)]
        y = join(ys)
        ctx.save_for_backward(y, torch.cat(lses, dim=1), *inputs)
        ctx.spans, ctx.rule, ctx.graph = spans, rule[:2], rule.expression and rule.expression.graph
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, lse, q, k, v, sinks, *read = ctx.saved_tensors
        (_, n_head, head_size), n_groups, (scale, window) = q.shape, k.size(1), ctx.rule
        mods = _Mods(ctx.graph and Expression(ctx.graph, tuple(read)), "backward.c", n_head)
        delta = (y * dy).sum(dim=-1).T  # (n_head, N)
        dq, dkv = q.new_empty(q.shape), q.new_empty(2, *k.shape)
        for span in ctx.spans:
            own, T, padded = span.tokens, len(span.positions), -(-head_size // 64) * 64
            keys, values = map(_with_strides, span.filled(k, v))
            by_head = q.new_zeros(2, n_head, T, padded)  # each head's own dk and dv
            given = fp32(q[own]), *keys, *values, fp32(dy[own]), fp32(lse[:, own]), fp32(delta[:, own])
            sizes = padded, torch.arange(T), T, n_head, n_groups, head_size
            options = float(scale), window, mods.fields, span.sequence
            call("attention_backward", *given, dq[own], *by_head, *sizes, *options, source=mods.source)
            dkv[:, own] = by_head[..., :head_size].unflatten(1, (n_groups, -1)).sum(dim=2).transpose(1, 2)
        d_sinks = None if sinks is None else -((sinks[:, None] - lse).exp() * delta).sum(dim=1)
        return None, None, dq, *dkv, d_sinks, *(x if x is None else x.sum(dim=0) for x in mods.gradients)


class _Mods:
    """An expression, as one of the C files takes it. With no expression, the stock kernel runs.

    Attributes:
        source: That file, with the expression's functions in front.
        fields: The bytes of its `struct Mods`.
        gradients: For backward.c, one for each trained tensor, with a first axis that is still to be summed.
    """

    def __init__(self, expression: Expression | None, file: str, n_head: int = 0) -> None:
        self.source, self.fields, self.gradients = None, None, []
        if expression is None:
            return
        graph, tensors = expression
        self.source = _source(graph, len(tensors), file)
        self._tensors = [
            x if x.dtype in C_ELEMENTS else fp32(x) if x.is_floating_point() else int64(x) for x in tensors
        ]
        fields = [x.data_ptr() for x in self._tensors] + [node.detail for node in graph.numbers]
        for number, x in enumerate(tensors if file == "backward.c" else ()):
            axes = {load.detail.head_axis for load in graph.gradients[1] if load.detail.tensor == number}
            # Threads take different heads. Unless each head has a part of the tensor to itself, each gets a copy.
            n_copies = 1 if len(axes) == 1 and None not in axes else n_head
            gradient = x.new_zeros(n_copies, *x.shape, dtype=torch.float64) if axes else None
            fields += [0, 0] if gradient is None else [gradient.data_ptr(), x.numel() * (n_copies > 1)]
            self.gradients.append(gradient)
        self.fields = b"".join(struct.pack("d" if isinstance(x, float) else "q", x) for x in [*fields, 0])


@lru_cache(256)
def _source(graph: Graph, n_tensors: int, file: str) -> str:
    return f'{as_c(graph, n_tensors, backward=file == "backward.c")}\n#include "attention/{file}"\n'


@replayed_as_python
def _refuse_failed_checks(y: Tensor, q: Tensor, read: tuple[Tensor, ...]) -> None:
    """Where PyTorch would have raised an error, the kernel made NaN. Only on a CPU is it cheap to look."""
    if y.sum().isnan() and q.isfinite().all():
        shapes = ", ".join(str(tuple(x.shape)) for x in read)
        raise LitModelError(
            "Attention gave NaN. If score_mod or mask_mod reads past the end of a tensor, clamp the index; their "
            f"tensors' shapes are {shapes}. With kernels=torch, PyTorch names the line."
        )


def _fit(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> bool:
    """Whether prefill.c takes them."""
    N, _, head_size = q.shape
    return are_fp32(q) and are_slots(k, v, head_size) and head_size <= _WIDEST_HEAD and len(batch.input_pos) == N


def _with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)


def _with_byte_strides(x: Tensor) -> tuple[Tensor, int, int]:
    x, group_stride, token_stride = _with_strides(x)
    return x, group_stride * x.element_size(), token_stride * x.element_size()


def _sinks(rule: Rule) -> Tensor | None:
    return None if rule.sinks is None else fp32(rule.sinks)
