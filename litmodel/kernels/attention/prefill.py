"""Flash attention for many queries a sequence: prompts, chunks on top of a cache, and training.

    y_p = Σ_j softmax_j(score_mod(q_p · k_j * scale)) v_j

over  p - window < j <= p  and  j < input_pos_maxp1,  where mask_mod keeps j.

One program takes a tile of one sequence's queries, for one head, and walks only the keys that they can see:

    keys ->   . . ░ █ █ █ ░ . .        . skipped     ░ masked: the window's edge, the diagonal     █ no mask needed
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.attention import expressions, flash
from litmodel.kernels.attention.prefill_backward import prefill_backward, sinks_backward
from litmodel.ops.arguments import needs_grad
from litmodel.ops.launch import cdiv


# Triton would compile anew whenever one of these changed between being 1, a multiple of 16, and neither.
@triton.jit(
    do_not_specialize=[
        "cu_seqlens",
        "input_pos",
        "maxp1",
        "maxp1_stride",
        "page_table",
        "table_stride",
        "n_sequences",
        "N",
        "skip_up_to",
    ]
)
def prefill_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    y: tl.tuple,
    sinks: tl.tensor,
    lse: tl.tensor,
    cu_seqlens: tl.tensor,
    input_pos: tl.tensor,
    maxp1: tl.tensor,
    maxp1_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    n_sequences: tl.tensor,
    N: tl.tensor,
    skip_up_to: tl.tensor,
    mods: tl.tuple,
    CACHED: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    # Late queries have the most keys. They go first, so that the GPU does not end up waiting on one long program.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, head = program // spec.n_head, program % spec.n_head
    sequence, first, length, start = flash.find_tile(cu_seqlens, n_sequences, tile, spec.block_q)
    if (start >= length) | (length <= skip_up_to):
        return

    index = start + tl.arange(0, spec.block_q)
    mask = index < length
    position = tl.minimum(index, length - 1)  # spare rows repeat the last query's, so as not to widen the range of keys
    if input_pos is not None:
        position = tl.load(input_pos + first + position).to(tl.int32)
    lowest, highest = tl.min(position), tl.max(position)
    end = highest + 1
    if maxp1 is not None:
        end = tl.minimum(end, tl.load(maxp1 + sequence * maxp1_stride).to(tl.int32))

    kv = flash.select_kv(k, v, sequence if CACHED else first, head // spec.group, page_table, table_stride)
    queries = flash.load_heads(flash.head_tile(q, first, head, start, spec.block_q), mask, spec)
    window_edge, inner, diagonal, end = flash.key_parts(lowest, highest, end, spec)
    state, queries_at = flash.start_softmax(sinks, head, True, spec), (sequence, head, position[:, None])
    if spec.window is not None:
        state = flash.attend(state, queries, queries_at, kv, window_edge, inner, mods, spec, EDGE=True)
    state = flash.attend(state, queries, queries_at, kv, inner, diagonal, mods, spec, EDGE=False)
    state = flash.attend(state, queries, queries_at, kv, diagonal, end, mods, spec, EDGE=True)

    output, row_lse = flash.finish_softmax(state, spec)
    flash.store_heads(flash.head_tile(y, first, head, start, spec.block_q), output, mask, spec)
    if lse is not None:
        tl.store(lse + head.to(tl.int64) * N + first + index, row_lse, mask=mask)


def prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    input_pos: Tensor | None = None,
    input_pos_maxp1: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention for the N tokens of S sequences. Returns (N, n_head, head_size), and never syncs.

    Args:
        q: (N, n_head, head_size).
        k, v: The tokens' own, (N, n_query_groups, head_size): then order alone decides who sees whom, the three
            arguments about the cache are ignored, and gradients flow. Or a layer's cache, (rows, n_query_groups,
            row_length, head_size), with the new tokens already written.
        cu_seqlens: (S + 1,); sequence s is the tokens cu_seqlens[s]:cu_seqlens[s + 1].
        input_pos: (N,), each query's slot in its sequence.
        input_pos_maxp1: (S,); no slot from there on is read.
        page_table: (S, pages), the cache rows that make up each sequence. Default: sequence s is row s.
        sinks: (n_head,), a score that each head adds to its softmax, for a key whose value is zero.
    """
    rule = flash.Rule(scale, window, expressions.of_soft_cap(q, softcap))
    sinks = flash.checked_sinks(sinks, q)
    if k.ndim == 3:
        return without_cache(q, k, v, sinks, cu_seqlens, rule)
    y = q.new_empty(q.shape)
    prefill_into(y, q, k, v, sinks, flash.Where(cu_seqlens, input_pos, input_pos_maxp1, page_table), rule)
    return flash.NoGradient.apply(y, q, k, v, sinks) if needs_grad(q, k, v, sinks) else y


def without_cache(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, rule: flash.Rule
) -> Tensor:
    """Gradients reach the tensors that the mods read, too."""
    read = rule.expression.tensors if rule.expression else ()
    if needs_grad(q, k, v, sinks, read):
        return _Differentiable.apply(cu_seqlens, rule, q, k, v, sinks, *read)
    y = q.new_empty(q.shape)
    prefill_into(y, q, k, v, sinks, flash.Where(cu_seqlens), rule)
    return y


def prefill_into(
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    where: flash.Where,
    rule: flash.Rule,
    lse: Tensor | None = None,
    skip_up_to: int = 0,
) -> None:
    """Write the rows of y, and of any lse, of the sequences that have more than `skip_up_to` queries."""
    assert where.cu_seqlens is not None
    (N, n_head, _), S = q.shape, where.cu_seqlens.size(0) - 1
    paged = where.page_table is not None
    tiles = flash.choose_tiles("prefill", q, rule, paged, k)
    grid = ((cdiv(N, tiles.queries) + S) * n_head,)
    tensors = *map(flash.strided, (q, k, v, y)), sinks, lse
    constants = flash.constants(q, k, v, rule, tiles, paged)
    mods = flash.mods_of(rule.expression)
    prefill_kernel[grid](*tensors, *where.arguments(), S, N, skip_up_to, mods, CACHED=k.ndim == 4, **constants)


class _Differentiable(torch.autograd.Function):
    """Saves one number a query and head, from which the backward pass rebuilds the attention weights."""

    @staticmethod
    def forward(ctx: Any, cu_seqlens: Tensor, rule: flash.Rule, *inputs: Any) -> Tensor:
        q, k, v, sinks, *_ = inputs
        y, lse = q.new_empty(q.shape), flash.empty_lse(q)
        prefill_into(y, q, k, v, sinks, flash.Where(cu_seqlens), rule, lse)
        ctx.save_for_backward(y, lse, cu_seqlens, *inputs)
        # The expression's tensors are among those saved, which checkpointing may drop.
        ctx.rule, ctx.graph = rule._replace(expression=None), rule.expression and rule.expression.graph
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, lse, cu_seqlens, q, k, v, sinks, *read = ctx.saved_tensors
        rule = ctx.rule._replace(expression=ctx.graph and expressions.Expression(ctx.graph, tuple(read)))
        d_read = tuple(
            torch.zeros_like(x, dtype=torch.float32) if is_wanted else None
            for x, is_wanted in zip(read, ctx.needs_input_grad[6:], strict=True)
        )
        dq, dk, dv, delta = prefill_backward(q, k, v, y, dy, lse, cu_seqlens, rule, d_read)
        d_sinks = sinks_backward(sinks, lse, delta) if ctx.needs_input_grad[5] else None
        return None, None, dq, dk, dv, d_sinks, *d_read
