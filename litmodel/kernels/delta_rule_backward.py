"""The backward pass of the chunked delta rule. Write Z = beta (V - from_start K S), so that U = (I + A)⁻¹ Z.

The forward pass keeps only its inputs, so it first runs again, to give U and each chunk's S. Then, with dS the gradient
of the memory after a chunk:

    reverse_scan_kernel    dZ = (I + A)⁻ᵀ (scoresᵀ dY + to_end K dS)
                           dS = from_start[-1] dS + Qᵀ (from_start dY) - Kᵀ (from_start beta dZ), for the chunk before

    gradients_kernel       d_scores = dY Uᵀ and dA = -dZ Uᵀ, and from them the inputs' gradients, for all chunks at once

A fade is exp of a sum of decays. So its gradient times itself, here called its pull, goes to every decay in that sum.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels import delta_rule, flash
from litmodel.kernels.conv import VARYING
from litmodel.kernels.delta_rule import (
    dot,
    fade_across,
    fade_between,
    load_tile,
    locate_prepared,
    locate_state,
    store_tile,
)
from litmodel.kernels.launch import launch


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
        mask, gate = start + i < length, (first + start + i).to(tl.int64) * n_heads + head
        Q = load_tile(flash.head_tile(q, first, head // spec.group, start, spec.chunk), mask, key, spec.key_size)
        K = load_tile(flash.head_tile(k, first, head // spec.group, start, spec.chunk), mask, key, spec.key_size)
        dY = load_tile(flash.head_tile(dy, first, head, start, spec.chunk), mask, column, spec.value_size)
        betas = tl.load(beta + gate, mask=mask, other=0.0)[:, None]
        from_start = tl.load(prepared.from_start + vector)[:, None]

        narrow_dS = dS.to(K.dtype)
        saved, is_saved = locate_state(number, key, column, spec)
        tl.store(d_states + saved, narrow_dS, mask=is_saved)
        dU = tl.load(prepared.to_end + vector)[:, None] * dot(K, narrow_dS)
        dU += dot(tl.trans(tl.load(prepared.scores + matrix)), dY)
        dZ = dot(tl.trans(tl.load(prepared.inverse + matrix)), dU.to(K.dtype))
        store_tile(flash.head_tile(dz, first, head, start, spec.chunk), dZ, mask, column, spec.value_size)

        dS = dS * fade_across(prepared, number, spec) + dot(tl.trans(Q), (from_start * dY).to(K.dtype))
        dS += dot(tl.trans(K), (-from_start * betas * dZ).to(K.dtype))


@triton.jit(do_not_specialize=VARYING)
def gradients_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    u: tl.tuple,
    dy: tl.tuple,
    dz: tl.tuple,
    dq: tl.tuple,  # dq and dk have a head for each value head
    dk: tl.tuple,
    dv: tl.tuple,
    decay: tl.tensor,
    beta: tl.tensor,
    d_decay: tl.tensor,
    d_beta: tl.tensor,
    prepared: tl.tuple,
    states: tl.tensor,
    d_states: tl.tensor,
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
    i, block = tl.arange(0, spec.chunk), tl.arange(0, spec.block_v)  # keys' channels go in blocks of that size too
    mask, gate = start + i < length, (first + start + i).to(tl.int64) * n_heads + head
    below = i[:, None] > i[None, :]
    dtype: tl.constexpr = states.dtype.element_ty
    betas = tl.load(beta + gate, mask=mask, other=0.0)
    q_at = flash.head_tile(q, first, head // spec.group, start, spec.chunk)
    k_at = flash.head_tile(k, first, head // spec.group, start, spec.chunk)
    u_at = flash.head_tile(u, first, head, start, spec.chunk)
    dy_at = flash.head_tile(dy, first, head, start, spec.chunk)
    dz_at = flash.head_tile(dz, first, head, start, spec.chunk)

    # First, what the chunk's tokens do to each other.
    d_scores = tl.full((spec.chunk, spec.chunk), 0, tl.float32)
    dA, d_betas = tl.zeros_like(d_scores), tl.zeros_like(betas)
    for first_column in range(0, spec.value_size, spec.block_v):
        column = first_column + block
        V = load_tile(flash.head_tile(v, first, head, start, spec.chunk), mask, column, spec.value_size)
        U, dZ = load_tile(u_at, mask, column, spec.value_size), load_tile(dz_at, mask, column, spec.value_size)
        d_scores += dot(load_tile(dy_at, mask, column, spec.value_size), tl.trans(U))
        dA -= dot(dZ, tl.trans(U))
        d_betas += tl.sum(dZ.to(tl.float32) * V, 1)
        dV = betas[:, None] * dZ
        store_tile(flash.head_tile(dv, first, head, start, spec.chunk), dV, mask, column, spec.value_size)

    vector, matrix = locate_prepared(number, spec)
    between = fade_between(tl.load(decay + gate, mask=mask, other=0.0), spec)
    dQK, dA = (d_scores * between).to(dtype), tl.where(below, dA * between, 0.0)
    dKK = (betas[:, None] * dA).to(dtype)
    whole_K = load_tile(k_at, mask, tl.arange(0, spec.block_k), spec.key_size)
    by_beta = dA * dot(whole_K, tl.trans(whole_K))
    d_betas += tl.sum(by_beta, 1)
    pull = betas[:, None] * by_beta + tl.where(below, d_scores * tl.load(prepared.scores + matrix), 0.0)
    # between[i, j] holds the decays up to i, less those up to j.
    pull_up_to, pull_after = tl.sum(pull, 1) - tl.sum(pull, 0), tl.zeros_like(betas)

    # Then what they read from S, and write to it.
    from_start, to_end = tl.load(prepared.from_start + vector), tl.load(prepared.to_end + vector)
    d_fade_across = tl.full((spec.block_v,), 0, tl.float32)
    for first_key in range(0, spec.key_size, spec.block_v):
        key = first_key + block
        dQ = tl.full((spec.chunk, spec.block_v), 0, tl.float32)
        dK_read, dK_written = tl.zeros_like(dQ), tl.zeros_like(dQ)
        for first_column in range(0, spec.value_size, spec.block_v):
            column = first_column + block
            saved, is_saved = locate_state(number, key, column, spec)
            S = tl.load(states + saved, mask=is_saved, other=0.0)
            dS = tl.load(d_states + saved, mask=is_saved, other=0.0)
            dQ += dot(load_tile(dy_at, mask, column, spec.value_size), tl.trans(S))
            dK_read += dot(load_tile(dz_at, mask, column, spec.value_size), tl.trans(S))
            dK_written += dot(load_tile(u_at, mask, column, spec.value_size), tl.trans(dS))
            d_fade_across += tl.sum(S.to(tl.float32) * dS, 1)
        dQ, dK_read, dK_written = from_start[:, None] * dQ, -from_start[:, None] * dK_read, to_end[:, None] * dK_written

        Q, K = load_tile(q_at, mask, key, spec.key_size), load_tile(k_at, mask, key, spec.key_size)
        d_betas += tl.sum(dK_read * K, 1)
        dK_read *= betas[:, None]
        pull_up_to += tl.sum(dQ * Q + dK_read * K, 1)
        pull_after += tl.sum(dK_written * K, 1)
        dQ += dot(dQK, K)
        dK = dK_read + dK_written + dot(tl.trans(dQK), Q) + dot(dKK, K) + dot(tl.trans(dKK), K)
        store_tile(flash.head_tile(dq, first, head, start, spec.chunk), dQ, mask, key, spec.key_size)
        store_tile(flash.head_tile(dk, first, head, start, spec.chunk), dK, mask, key, spec.key_size)

    # Token i's decay is among those up to any j >= i, among those after any j < i, and in the whole chunk's fade.
    d_decays = tl.sum(tl.where(below, pull_after[None, :], pull_up_to[None, :]), 1)
    tl.store(d_decay + gate, d_decays + tl.sum(d_fade_across) * fade_across(prepared, number, spec), mask=mask)
    tl.store(d_beta + gate, d_betas, mask=mask)


class Differentiable(torch.autograd.Function):
    """The chunked form with no cache."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, cu_seqlens: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v, decay, beta, cu_seqlens)
        return delta_rule.scan(q, k, v, beta, delta_rule.prepare(q, k, v, decay, beta, cu_seqlens), cu_seqlens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, decay, beta, cu_seqlens = ctx.saved_tensors
        (N, n_heads, _), spec = v.shape, delta_rule.chunk_spec(k, v)
        prepared = delta_rule.prepare(q, k, v, decay, beta, cu_seqlens)
        n_chunks = len(prepared.inverse)
        states, d_states = v.new_empty(2, n_chunks, n_heads, spec.key_size, spec.value_size)
        u = delta_rule.scan(q, k, v, beta, prepared, cu_seqlens, states=states)

        dz, grid = v.new_empty(v.shape), delta_rule.scan_grid(v, cu_seqlens, spec)
        tensors = *map(flash.strided, (q, k)), beta, prepared, *map(flash.strided, (dy, dz)), d_states
        launch(reverse_scan_kernel, grid, *tensors, cu_seqlens, n_heads, spec, **delta_rule.scan_options(k))

        dq, dk = (k.new_empty(N, n_heads, spec.key_size) for _ in range(2))
        dv, d_decay, d_beta = (x.new_empty(x.shape) for x in (v, decay, beta))
        heads = map(flash.strided, (q, k, v, u, dy, dz, dq, dk, dv))
        rest = decay, beta, d_decay, d_beta, prepared, states, d_states, cu_seqlens, cu_seqlens.size(0) - 1, n_heads
        launch(gradients_kernel, (n_chunks * n_heads,), *heads, *rest, spec, **delta_rule.scan_options(k))
        if spec.group > 1:
            dq, dk = (x.unflatten(1, (-1, spec.group)).sum(2) for x in (dq, dk))
        return dq, dk, dv, d_decay, d_beta, None
