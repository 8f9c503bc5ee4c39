"""The backward pass of the chunked delta rule. Write Z = beta (V - from_start K S), so that U = (I + A)⁻¹ Z.

The forward pass keeps only its inputs, so it first runs again, to give U and each chunk's S. Then, with dS the gradient
of the memory after a chunk:

    reverse_scan_kernel    dZ = (I + A)⁻ᵀ (scoresᵀ dY + to_end K dS)
                           dS = from_start[-1] dS + Qᵀ (from_start dY) - Kᵀ (from_start beta dZ), for the chunk before

    pairs_kernel           d_scores = dY Uᵀ and dA = -dZ Uᵀ: what a chunk's tokens do to each other. Also dV = beta dZ
    gradients_kernel       adds what they read from S and write to it, and so has dQ, dK, d_decay and d_beta

A fade is exp of a sum of decays. So its gradient times itself, here called its pull, goes to every decay in that sum.

The last two kernels could be one. But it would be short of registers, and would give `tl.dot` the transpose of another
dot's result, which Triton 3.4 to 3.7.0 are reported to miscompile on an H100.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.attention import flash
from litmodel.kernels.causal_conv.triton import VARYING
from litmodel.kernels.delta_rule.forward import (
    Chunk,
    dot,
    fade_across,
    fade_between,
    load_gate,
    load_keys,
    load_values,
    locate_gate,
    locate_prepared,
    locate_state,
    plan_chunks,
    prepare,
    scan,
    scan_grid,
    store_tile,
)


class Pairs(NamedTuple):
    """The gradients that come from pairs of one chunk's tokens. They are laid out as `Prepared` is."""

    dQK: Any  # of Q Kᵀ
    dKK: Any  # of K Kᵀ
    pull_up_to: Any  # for each token, on all the chunk's decays up to its own
    d_beta: Any


@triton.jit(do_not_specialize=VARYING)
def reverse_scan_kernel(
    q: tl.tuple,
    k: tl.tuple,
    beta: tl.tensor,
    prepared: tl.tuple,
    dy: tl.tuple,
    dz: tl.tuple,
    d_states: tl.tensor,  # dS after each chunk
    cu_seqlens: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0) // n_heads, tl.program_id(0) % n_heads
    first = tl.load(cu_seqlens + sequence).to(tl.int32)
    length = tl.load(cu_seqlens + sequence + 1).to(tl.int32) - first
    i, key = tl.arange(0, spec.chunk), tl.arange(0, spec.block_k)
    column = tl.program_id(1) * spec.block_v + tl.arange(0, spec.block_v)
    dS = tl.full((spec.block_k, spec.block_v), 0, tl.float32)

    n_chunks = tl.cdiv(length, spec.chunk)
    for n_done in range(n_chunks):
        start = (n_chunks - 1 - n_done) * spec.chunk
        number = (first // spec.chunk + sequence + start // spec.chunk) * n_heads + head
        vector, matrix = locate_prepared(number, spec)
        chunk = Chunk(first + start, start + i < length)
        Q, K = load_keys(q, chunk, head, key, spec), load_keys(k, chunk, head, key, spec)
        dY = load_values(dy, chunk, head, column, spec)
        betas = load_gate(beta, chunk, head, n_heads)[:, None]
        from_start = tl.load(prepared.from_start + vector)[:, None]

        narrow_dS = dS.to(K.dtype)
        saved, is_saved = locate_state(number, key, column, spec)
        tl.store(d_states + saved, narrow_dS, mask=is_saved)
        dU = tl.load(prepared.to_end + vector)[:, None] * dot(K, narrow_dS)
        dU += dot(tl.trans(tl.load(prepared.scores + matrix)), dY)
        dZ = dot(tl.trans(tl.load(prepared.inverse + matrix)), dU.to(K.dtype))
        store_tile(dz, dZ, chunk, head, column, spec.value_size)

        dS = dS * fade_across(prepared, number, spec) + dot(tl.trans(Q), (from_start * dY).to(K.dtype))
        dS += dot(tl.trans(K), (-from_start * betas * dZ).to(K.dtype))


@triton.jit(do_not_specialize=VARYING)
def pairs_kernel(
    k: tl.tuple,
    v: tl.tuple,
    u: tl.tuple,
    dy: tl.tuple,
    dz: tl.tuple,
    dv: tl.tuple,
    decay: tl.tensor,
    beta: tl.tensor,
    prepared: tl.tuple,
    pairs: tl.tuple,
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    head = number % n_heads
    _, first, length, start = flash.find_tile(cu_seqlens, n_sequences, number // n_heads, spec.chunk)
    if start >= length:
        return
    i = tl.arange(0, spec.chunk)
    chunk = Chunk(first + start, start + i < length)
    betas = load_gate(beta, chunk, head, n_heads)

    d_scores = tl.full((spec.chunk, spec.chunk), 0, tl.float32)
    dA, d_betas = tl.zeros_like(d_scores), tl.zeros_like(betas)
    for first_column in range(0, spec.value_size, spec.block_v):
        column = first_column + tl.arange(0, spec.block_v)
        U, dZ = load_values(u, chunk, head, column, spec), load_values(dz, chunk, head, column, spec)
        d_scores += dot(load_values(dy, chunk, head, column, spec), tl.trans(U))
        dA -= dot(dZ, tl.trans(U))
        d_betas += tl.sum(dZ.to(tl.float32) * load_values(v, chunk, head, column, spec), 1)
        store_tile(dv, betas[:, None] * dZ, chunk, head, column, spec.value_size)

    vector, matrix = locate_prepared(number, spec)
    below = i[:, None] > i[None, :]
    between = fade_between(load_gate(decay, chunk, head, n_heads), spec)
    faded_dA = tl.where(below, dA * between, 0.0)
    tl.store(pairs.dQK + matrix, d_scores * between)
    tl.store(pairs.dKK + matrix, betas[:, None] * faded_dA)

    K = load_keys(k, chunk, head, tl.arange(0, spec.block_k), spec)
    by_beta = faded_dA * dot(K, tl.trans(K))
    tl.store(pairs.d_beta + vector, d_betas + tl.sum(by_beta, 1))
    pull = betas[:, None] * by_beta + tl.where(below, d_scores * tl.load(prepared.scores + matrix), 0.0)
    # between[i, j] has the decays up to i, less those up to j.
    tl.store(pairs.pull_up_to + vector, tl.sum(pull, 1) - tl.sum(pull, 0))


@triton.jit(do_not_specialize=VARYING)
def gradients_kernel(
    q: tl.tuple,
    k: tl.tuple,
    u: tl.tuple,
    dy: tl.tuple,
    dz: tl.tuple,
    dq: tl.tuple,  # dq and dk have a head for each value head
    dk: tl.tuple,
    beta: tl.tensor,
    d_decay: tl.tensor,
    d_beta: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    prepared: tl.tuple,
    pairs: tl.tuple,
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    head = number % n_heads
    _, first, length, start = flash.find_tile(cu_seqlens, n_sequences, number // n_heads, spec.chunk)
    if start >= length:
        return
    i, block = tl.arange(0, spec.chunk), tl.arange(0, spec.block_v)  # S is read in square tiles
    chunk = Chunk(first + start, start + i < length)
    vector, matrix = locate_prepared(number, spec)
    betas = load_gate(beta, chunk, head, n_heads)[:, None]
    from_start, to_end = tl.load(prepared.from_start + vector)[:, None], tl.load(prepared.to_end + vector)[:, None]
    dQK, dKK = tl.load(pairs.dQK + matrix), tl.load(pairs.dKK + matrix)
    d_betas, pull_up_to = tl.load(pairs.d_beta + vector), tl.load(pairs.pull_up_to + vector)
    pull_after, d_fade_across = tl.zeros_like(pull_up_to), tl.full((spec.block_v,), 0, tl.float32)

    for first_key in range(0, spec.key_size, spec.block_v):
        key = first_key + block
        dQ = tl.full((spec.chunk, spec.block_v), 0, tl.float32)
        dK_read, dK_written = tl.zeros_like(dQ), tl.zeros_like(dQ)  # a key both reads S and writes to it
        for first_column in range(0, spec.value_size, spec.block_v):
            column = first_column + block
            saved, is_saved = locate_state(number, key, column, spec)
            S = tl.load(states + saved, mask=is_saved, other=0.0)
            dS = tl.load(d_states + saved, mask=is_saved, other=0.0)
            dQ += dot(load_values(dy, chunk, head, column, spec), tl.trans(S))
            dK_read += dot(load_values(dz, chunk, head, column, spec), tl.trans(S))
            dK_written += dot(load_values(u, chunk, head, column, spec), tl.trans(dS))
            d_fade_across += tl.sum(S.to(tl.float32) * dS, 1)
        dQ, dK_read, dK_written = from_start * dQ, -from_start * dK_read, to_end * dK_written

        Q, K = load_keys(q, chunk, head, key, spec), load_keys(k, chunk, head, key, spec)
        d_betas += tl.sum(dK_read * K, 1)
        pull_up_to += tl.sum(dQ * Q + betas * dK_read * K, 1)
        pull_after += tl.sum(dK_written * K, 1)
        dK = betas * dK_read + dK_written + dot(tl.trans(dQK), Q) + dot(dKK, K) + dot(tl.trans(dKK), K)
        store_tile(dq, dQ + dot(dQK, K), chunk, head, key, spec.key_size)
        store_tile(dk, dK, chunk, head, key, spec.key_size)

    # Token i's decay is among those after any j < i, among those up to any j >= i, and in the whole chunk's fade.
    d_decays = tl.sum(tl.where(i[None, :] < i[:, None], pull_after[None, :], pull_up_to[None, :]), 1)
    d_decays += tl.sum(d_fade_across) * fade_across(prepared, number, spec)
    tl.store(locate_gate(d_decay, chunk, head, n_heads), d_decays, mask=chunk.mask)
    tl.store(locate_gate(d_beta, chunk, head, n_heads), d_betas, mask=chunk.mask)


class Differentiable(torch.autograd.Function):
    """The chunked form with no cache."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, cu_seqlens: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v, decay, beta, cu_seqlens)
        return scan(q, k, v, beta, prepare(q, k, v, decay, beta, cu_seqlens), cu_seqlens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, decay, beta, cu_seqlens = ctx.saved_tensors
        (N, n_heads, _), (spec, options) = v.shape, plan_chunks(k, v)
        prepared = prepare(q, k, v, decay, beta, cu_seqlens)
        n_chunks = len(prepared.inverse)
        states, d_states = v.new_empty(2, n_chunks, n_heads, spec.key_size, spec.value_size)
        u = scan(q, k, v, beta, prepared, cu_seqlens, states=states)

        dy, dz, dv = dy.contiguous(), v.new_empty(v.shape), v.new_empty(v.shape)
        tensors = *map(flash.strided, (q, k)), beta, prepared, *map(flash.strided, (dy, dz)), d_states
        grid = scan_grid(v, cu_seqlens, spec)
        reverse_scan_kernel[grid](*tensors, cu_seqlens, n_heads, spec, **options)

        pairs = Pairs(*(x.new_empty(x.shape) for x in prepared))
        each_chunk, shared = (n_chunks * n_heads,), (prepared, pairs, cu_seqlens, cu_seqlens.size(0) - 1, n_heads, spec)
        pairs_kernel[each_chunk](*map(flash.strided, (k, v, u, dy, dz, dv)), decay, beta, *shared, **options)

        dq, dk = k.new_empty(2, N, n_heads, spec.key_size)
        d_decay, d_beta = decay.new_empty(decay.shape), beta.new_empty(beta.shape)
        heads = map(flash.strided, (q, k, u, dy, dz, dq, dk))
        gradients_kernel[each_chunk](*heads, beta, d_decay, d_beta, states, d_states, *shared, **options)
        if spec.group > 1:
            dq, dk = (x.unflatten(1, (-1, spec.group)).sum(2) for x in (dq, dk))
        return dq, dk, dv, d_decay, d_beta, None
