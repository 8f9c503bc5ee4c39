"""The gated delta rule on a GPU: one token at a time for decode, and in chunks for a prompt.

    step_kernel       S = exp(decay) S        S += k (beta (v - Sᵀ k))ᵀ        y = Sᵀ q

The chunked form is that of fallback.py, cut in two:

    prepare_kernel    what does not depend on S, for all chunks at once: the fades, (I + A)⁻¹, and between ∘ Q Kᵀ
    scan_kernel       what does: it walks along one sequence's chunks, with S in registers

A column of S never meets another, so a head's columns are shared out among several programs.
tutorials/delta-net.md goes through all this step by step.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.attention import flash
from litmodel.kernels.causal_conv.triton import VARYING, find_state, state_arguments
from litmodel.model import Batch
from litmodel.ops.launch import cdiv, hardware, needs_small_tiles, next_power_of_2

LARGEST_KEY = 256


class Spec(NamedTuple):
    """All that is fixed when a kernel compiles."""

    group: int  # value heads to a key head
    key_size: int
    value_size: int
    block_k: int  # key_size, padded to a power of two
    block_v: int  # the columns of S that a program takes at a time
    chunk: int  # tokens


class Chunk(NamedTuple):
    """Some neighbouring tokens of one sequence."""

    first: Any  # where they start among the batch's N
    mask: Any  # (chunk,): which are there. The others read as 0, so they neither fade S nor write to it


class Prepared(NamedTuple):
    """What `prepare_kernel` leaves for each chunk and head. Chunks are numbered as `flash.find_tile` says."""

    inverse: Any  # (chunks, heads, chunk, chunk): (I + A)⁻¹
    scores: Any  # likewise: between ∘ Q Kᵀ
    from_start: Any  # (chunks, heads, chunk)
    to_end: Any  # likewise


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")  # or fp32 would be rounded to TF32


@triton.jit
def _locate_tile(x: tl.tuple, chunk: tl.tuple, head: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Pointers to some channels of one head of a chunk's tokens, and which of them are real."""
    tokens = flash.head_tile(x, chunk.first, head, 0, chunk.mask.shape[0])
    return tokens[:, None] + channel[None, :], chunk.mask[:, None] & (channel[None, :] < SIZE)


@triton.jit
def load_keys(x: tl.tuple, chunk: tl.tuple, head: tl.tensor, channel: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The queries or the keys that this value head uses."""
    pointers, mask = _locate_tile(x, chunk, head // spec.group, channel, spec.key_size)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_values(x: tl.tuple, chunk: tl.tuple, head: tl.tensor, channel: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    pointers, mask = _locate_tile(x, chunk, head, channel, spec.value_size)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(
    x: tl.tuple, tile: tl.tensor, chunk: tl.tuple, head: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr
) -> None:
    pointers, mask = _locate_tile(x, chunk, head, channel, SIZE)
    tl.store(pointers, tile, mask=mask)


@triton.jit
def locate_gate(x: tl.tensor, chunk: tl.tuple, head: tl.tensor, n_heads: tl.tensor) -> tl.tensor:
    """Pointers into `decay` or `beta`, which are (N, heads)."""
    return x + (chunk.first + tl.arange(0, chunk.mask.shape[0])).to(tl.int64) * n_heads + head


@triton.jit
def load_gate(x: tl.tensor, chunk: tl.tuple, head: tl.tensor, n_heads: tl.tensor) -> tl.tensor:
    return tl.load(locate_gate(x, chunk, head, n_heads), mask=chunk.mask, other=0.0)


@triton.jit
def locate_state(number: tl.tensor, key: tl.tensor, column: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The offsets of a tile of the `number`th S in a tensor of them, and which are inside that S."""
    offset = number.to(tl.int64) * spec.key_size * spec.value_size + (key[:, None] * spec.value_size + column[None, :])
    return offset, (key[:, None] < spec.key_size) & (column[None, :] < spec.value_size)


@triton.jit
def locate_prepared(number: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The offsets of the `number`th vector, and of the `number`th matrix, in the tensors of `Prepared`."""
    i, start = tl.arange(0, spec.chunk), number.to(tl.int64) * spec.chunk
    return start + i, start * spec.chunk + (i[:, None] * spec.chunk + i[None, :])


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=VARYING)
def step_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    decay: tl.tensor,
    beta: tl.tensor,
    y: tl.tuple,
    memory: tl.tensor,
    input_pos: tl.tensor,
    state_rows: tl.tensor,
    n_rows: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    token, head = program // n_heads, program % n_heads
    key, column = tl.arange(0, spec.block_k), tl.program_id(1) * spec.block_v + tl.arange(0, spec.block_v)
    is_key, is_column = key < spec.key_size, column < spec.value_size
    row, exists, has_past = find_state(input_pos, state_rows, n_rows, token, token)
    offset, inside = locate_state(row * n_heads + head, key, column, spec)

    S = tl.load(memory + offset, mask=inside & has_past, other=0.0)
    q_t = tl.load(flash.select(q, token, head // spec.group).pointer + key, mask=is_key, other=0.0).to(tl.float32)
    k_t = tl.load(flash.select(k, token, head // spec.group).pointer + key, mask=is_key, other=0.0).to(tl.float32)
    v_t = tl.load(flash.select(v, token, head).pointer + column, mask=is_column, other=0.0).to(tl.float32)
    q_t, k_t = _unit_length(q_t) * spec.key_size**-0.5, _unit_length(k_t)

    S *= tl.exp(tl.load(decay + program))
    correction = tl.load(beta + program) * (v_t - tl.sum(S * k_t[:, None], 0))
    S += k_t[:, None] * correction[None, :]
    tl.store(flash.select(y, token, head).pointer + column, tl.sum(S * q_t[:, None], 0), mask=is_column)
    tl.store(memory + offset, S, mask=inside & exists)


@triton.jit
def fade_between(decay: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """[i, j] is exp of the decays after token j, up to and including token i's. Above the diagonal it is 0."""
    i, j = tl.arange(0, spec.chunk)[:, None], tl.arange(0, spec.chunk)[None, :]
    return tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, decay[:, None], 0.0), 0)), 0.0)


@triton.jit
def _invert(A: tl.tensor, dtype: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """(I + A)⁻¹, where A is 0 on and above the diagonal. The matmuls take their operands in `dtype`.

    X is the inverse of the blocks along the diagonal, and each round joins them in pairs:

        ┌ M₁   0 ┐⁻¹   ┌  X₁        0 ┐
        └ C   M₂ ┘   = └ -X₂ C X₁  X₂ ┘

    No entry ever passes 1. In the series I - A + A² - ..., a repeated key would take them to 10¹⁷.
    """
    i, j = tl.arange(0, spec.chunk)[:, None], tl.arange(0, spec.chunk)[None, :]
    X = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -A, 0.0)).to(dtype)
    A = A.to(dtype)
    for level in tl.static_range(1, spec.chunk.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, A, 0.0)  # i and j are in the two halves of one pair
        X = (X - dot(dot(X, corners).to(dtype), X)).to(dtype)
    return X


@triton.jit(do_not_specialize=VARYING)
def prepare_kernel(
    q: tl.tuple,
    k: tl.tuple,
    decay: tl.tensor,
    beta: tl.tensor,
    prepared: tl.tuple,
    cu_seqlens: tl.tensor,
    n_sequences: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    number = tl.program_id(0)  # it counts the heads of each chunk in turn
    head = number % n_heads
    _, first, length, start = flash.find_tile(cu_seqlens, n_sequences, number // n_heads, spec.chunk)
    if start >= length:
        return
    i, key = tl.arange(0, spec.chunk), tl.arange(0, spec.block_k)
    chunk = Chunk(first + start, start + i < length)
    Q, K = load_keys(q, chunk, head, key, spec), load_keys(k, chunk, head, key, spec)
    decays, betas = load_gate(decay, chunk, head, n_heads), load_gate(beta, chunk, head, n_heads)

    vector, matrix = locate_prepared(number, spec)
    below = i[:, None] > i[None, :]
    tl.store(prepared.from_start + vector, tl.exp(tl.cumsum(decays, 0)))
    tl.store(prepared.to_end + vector, tl.exp(tl.sum(tl.where(below, decays[:, None], 0.0), 0)))
    between = fade_between(decays, spec)
    tl.store(prepared.scores + matrix, between * dot(Q, tl.trans(K)))
    A = tl.where(below, betas[:, None] * between * dot(K, tl.trans(K)), 0.0)
    # The inverse needs none of bf16's range, and fp16 has three more bits.
    tl.store(prepared.inverse + matrix, _invert(A, tl.float32 if K.dtype == tl.float32 else tl.float16, spec))


@triton.jit
def fade_across(prepared: tl.tuple, number: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """How much of S is left after a whole chunk: the last of `from_start`."""
    return tl.load(prepared.from_start + (number.to(tl.int64) + 1) * spec.chunk - 1)


@triton.jit(do_not_specialize=VARYING)
def scan_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    beta: tl.tensor,
    prepared: tl.tuple,
    out: tl.tuple,  # y. Or, if there are `states`, the corrections
    states: tl.tensor,  # for the backward pass: S before each chunk. Or None
    memory: tl.tensor,
    cu_seqlens: tl.tensor,
    input_pos: tl.tensor,
    state_rows: tl.tensor,
    n_rows: tl.tensor,
    n_heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0) // n_heads, tl.program_id(0) % n_heads
    first = tl.load(cu_seqlens + sequence).to(tl.int32)
    length = tl.load(cu_seqlens + sequence + 1).to(tl.int32) - first
    if length <= 0:
        return
    i, key = tl.arange(0, spec.chunk), tl.arange(0, spec.block_k)
    column = tl.program_id(1) * spec.block_v + tl.arange(0, spec.block_v)
    S = tl.full((spec.block_k, spec.block_v), 0, tl.float32)
    if memory is not None:
        row, exists, has_past = find_state(input_pos, state_rows, n_rows, sequence, first)
        offset, inside = locate_state(row * n_heads + head, key, column, spec)
        S = tl.load(memory + offset, mask=inside & has_past, other=0.0)

    for start in range(0, length, spec.chunk):
        number = (first // spec.chunk + sequence + start // spec.chunk) * n_heads + head
        vector, matrix = locate_prepared(number, spec)
        chunk = Chunk(first + start, start + i < length)
        K, V = load_keys(k, chunk, head, key, spec), load_values(v, chunk, head, column, spec)
        betas = load_gate(beta, chunk, head, n_heads)[:, None]
        from_start = tl.load(prepared.from_start + vector)[:, None]

        narrow_S = S.to(K.dtype)  # only the matmuls' copy is rounded, so the errors do not pile up in S
        errors = V - from_start * dot(K, narrow_S)
        U = dot(tl.load(prepared.inverse + matrix), (betas * errors).to(K.dtype))
        if states is None:
            Q = load_keys(q, chunk, head, key, spec)
            result = from_start * dot(Q, narrow_S) + dot(tl.load(prepared.scores + matrix), U.to(K.dtype))
        else:
            result = U
            saved, is_saved = locate_state(number, key, column, spec)
            tl.store(states + saved, narrow_S, mask=is_saved)
        store_tile(out, result, chunk, head, column, spec.value_size)

        written = (tl.load(prepared.to_end + vector)[:, None] * U).to(K.dtype)
        S = S * fade_across(prepared, number, spec) + dot(tl.trans(K), written)

    if memory is not None:
        offset, inside = locate_state(row * n_heads + head, key, column, spec)
        tl.store(memory + offset, S, mask=inside & exists)


def step(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor, batch: Batch) -> Tensor:
    """One token for each sequence. `decay` and `beta` are fp32 and contiguous."""
    (N, n_heads, value_size), y = v.shape, v.new_empty(v.shape)
    spec = _spec(k, v, block_v=32, chunk=1)  # 32 columns are 128 bytes, a whole line of the GPU's cache
    grid = N * n_heads, cdiv(value_size, spec.block_v)
    tensors = *map(flash.strided, (q, k, v)), decay, beta, flash.strided(y), memory
    step_kernel[grid](*tensors, *state_arguments(memory, batch), n_heads, spec)
    return y


def prepare(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, cu_seqlens: Tensor) -> Prepared:
    """The first half of the chunked form. q and k have been scaled already."""
    (N, n_heads, _), n_sequences = v.shape, cu_seqlens.size(0) - 1
    spec, options = plan_chunks(k, v)
    shape = N // spec.chunk + n_sequences, n_heads, spec.chunk
    prepared = Prepared(*v.new_empty(2, *shape, spec.chunk), *decay.new_empty(2, *shape))
    tensors = flash.strided(q), flash.strided(k), decay, beta, prepared
    prepare_kernel[(shape[0] * n_heads,)](*tensors, cu_seqlens, n_sequences, n_heads, spec, **options)
    return prepared


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    prepared: Prepared,
    cu_seqlens: Tensor,
    memory: Tensor | None = None,
    batch: Batch | None = None,
    states: Tensor | None = None,
) -> Tensor:
    """The second half. It returns y; or, if it is to fill in `states`, the corrections.

    With a `memory`, `batch` says whose each row is.
    """
    out, (spec, options) = v.new_empty(v.shape), plan_chunks(k, v)
    tensors = *map(flash.strided, (q, k, v)), beta, prepared, flash.strided(out), states, memory
    sequences = cu_seqlens, *state_arguments(memory, batch)
    scan_kernel[scan_grid(v, cu_seqlens, spec)](*tensors, *sequences, v.size(1), spec, **options)
    return out


def scan_grid(v: Tensor, cu_seqlens: Tensor, spec: Spec) -> tuple[int, int]:
    return (cu_seqlens.size(0) - 1) * v.size(1), cdiv(spec.value_size, spec.block_v)


def plan_chunks(k: Tensor, v: Tensor) -> tuple[Spec, dict[str, int]]:
    """The constants and the launch options that all the chunked kernels share."""
    if needs_small_tiles(k) or k.size(2) > 128:
        return _spec(k, v, block_v=16, chunk=16), {"num_warps": 8, "num_stages": 1}
    # NVIDIA's tensor cores, but for an H100's or a B200's, need their operands in registers. That takes more threads.
    warps = 8 if 64 * 1024 < hardware(k.device).shared_memory < 227 * 1024 else 4
    return _spec(k, v, block_v=32, chunk=64), {"num_warps": warps, "num_stages": 2}


def _spec(k: Tensor, v: Tensor, block_v: int, chunk: int) -> Spec:
    block_k = max(16, next_power_of_2(k.size(2)))  # a dot needs at least 16
    return Spec(v.size(1) // k.size(1), k.size(2), v.size(2), block_k, block_v, chunk)
