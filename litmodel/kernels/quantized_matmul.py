"""A linear layer, straight from int8 or int4 codes.

    int8    y[m, n] = b[n] + scale[n] Σ_k x[m, k] code[n, k]
    int4    y[m, n] = b[n] + Σ_k x[m, k] (scale[n, g] (code[n, k] - 8) + zero[n, g])        g = k // 32

W exists only in registers, so a matmul with few rows takes the time to read the codes. They are read in chunks of 16
bytes, the widest load that a thread has: 16 int8 codes, or one int4 group.

One row needs no tensor cores, and a program takes just a few channels, so there are enough programs to fill a GPU.
More rows go through `tl.dot`, whose tiles are larger. If that leaves too few programs, k is split among several, and a
last kernel adds their sums in a fixed order: atomics would make the result differ from run to run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.launch import hardware, launch, needs_small_tiles

_MAX_SPLITS = 8


class _Spec(NamedTuple):
    """The constants of a compilation. A model has only a few shapes of weight, and knowing them folds masks away."""

    in_features: int
    out_features: int
    int4: bool
    row_bytes: int
    chunk: int  # codes in 16 bytes
    block_m: int
    block_n: int
    chunks: int  # along k, in one step of the loop


@triton.jit
def _zeros(HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Triton 3.6 cannot put the fields of a `_Spec` straight into a shape."""
    return tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def _to_float(code: tl.tensor, MIDDLE: tl.constexpr) -> tl.tensor:
    """code - MIDDLE. A GPU converts integers slowly, but with these exponent bits the code already is 2²³ + code."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + MIDDLE)


@triton.jit
def _load_codes(codes: tl.tensor, n: tl.tensor, first_chunk: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """(channels, chunks, codes in a chunk), in fp32 and centred on 0."""
    # Loaded as whole rows and reshaped after, which makes neighbouring threads read neighbouring chunks.
    byte = (first_chunk * 16 + tl.arange(0, spec.chunks * 16))[None, :]
    mask = (n[:, None] < spec.out_features) & (byte < spec.row_bytes)
    bits = tl.load(codes + n[:, None].to(tl.int64) * spec.row_bytes + byte, mask=mask, other=0)
    bits = bits.to(tl.uint8).to(tl.int32)
    if spec.int4:
        centred = tl.interleave(_to_float(bits & 15, 8), _to_float(bits >> 4, 8))
    else:
        centred = _to_float(bits ^ 128, 128)  # flipping the sign bit adds 128
    return tl.reshape(centred, spec.block_n, spec.chunks, spec.chunk)


@triton.jit
def _load_groups(scales: tl.tensor, n: tl.tensor, first_group: tl.tensor, spec: tl.constexpr) -> tuple:
    """The int4 scales and zero points, (channels, groups) each. A bf16 is the high half of an fp32."""
    group = first_group + tl.arange(0, spec.chunks)
    n_groups: tl.constexpr = (spec.in_features + spec.chunk - 1) // spec.chunk
    mask = (n[:, None] < spec.out_features) & (group[None, :] < n_groups)
    bits = tl.load(scales + n[:, None].to(tl.int64) * n_groups + group[None, :], mask=mask, other=0)
    return (bits << 16).to(tl.float32, bitcast=True), (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _load_channels(vector: tl.tensor, n: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(vector + n, mask=n < spec.out_features, other=0).to(tl.float32)


@triton.jit
def quantized_matvec_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, spec: tl.constexpr
) -> None:
    n = tl.program_id(0) * spec.block_n + tl.arange(0, spec.block_n)
    sums = _zeros(spec.block_n, spec.chunks)  # a sum a chunk, so threads add theirs up only after the loop
    for first in range(0, (spec.row_bytes + 15) // 16, spec.chunks):
        k = first * spec.chunk + tl.arange(0, spec.chunks * spec.chunk)
        inputs = tl.load(x + k, mask=k < spec.in_features, other=0).to(tl.float32).reshape(1, spec.chunks, spec.chunk)
        products = tl.sum(_load_codes(codes, n, first, spec) * inputs, 2)
        if spec.int4:  # scaling a group's sum is cheaper than scaling its 32 weights
            scale, zero = _load_groups(scales, n, first, spec)
            products = scale * products + zero * tl.sum(inputs, 2)
        sums += products
    acc = tl.sum(sums, 1)
    if not spec.int4:
        acc *= _load_channels(scales, n, spec)
    if bias is not None:
        acc += _load_channels(bias, n, spec)
    tl.store(y + n, acc, mask=n < spec.out_features)


@triton.jit(do_not_specialize=["rows"])
def quantized_matmul_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,  # (splits, rows, out_features)
    rows: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Computes yᵀ = W xᵀ, because a Hopper tensor core takes only its left operand from registers."""
    m = tl.program_id(0).to(tl.int64) * spec.block_m + tl.arange(0, spec.block_m)
    n = tl.program_id(1) * spec.block_n + tl.arange(0, spec.block_n)
    block_n: tl.constexpr = spec.block_n
    block_k: tl.constexpr = spec.chunks * spec.chunk
    split, steps = tl.program_id(2), tl.cdiv(spec.in_features, block_k)
    share = tl.cdiv(steps, tl.num_programs(2))

    acc = _zeros(spec.block_n, spec.block_m)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        first = step * spec.chunks
        k = (step * block_k + tl.arange(0, block_k))[:, None]
        inputs = tl.load(x + m[None, :] * x_stride + k, mask=(m[None, :] < rows) & (k < spec.in_features), other=0)
        w = _load_codes(codes, n, first, spec)
        if spec.int4:
            scale, zero = _load_groups(scales, n, first, spec)
            w = w * scale[:, :, None] + zero[:, :, None]
        w = tl.reshape(w.to(inputs.dtype), (block_n, block_k))
        acc = tl.dot(w, inputs, acc, input_precision="ieee")
    if not spec.int4:
        acc *= _load_channels(scales, n, spec)[:, None]
    if bias is not None:
        acc += _load_channels(bias, n, spec)[:, None]
    mask = (m[None, :] < rows) & (n[:, None] < spec.out_features)
    tl.store(y + (split * rows + m[None, :]) * spec.out_features + n[:, None], acc, mask=mask)


@triton.jit
def add_splits_kernel(
    partial: tl.tensor, bias: tl.tensor, y: tl.tensor, N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    m, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partial + (split * rows + m) * N + n, mask=n < N, other=0)
    if bias is not None:
        acc += tl.load(bias + n, mask=n < N, other=0).to(tl.float32)
    tl.store(y + m * N + n, acc, mask=n < N)


def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None, *, n_splits: int | None = None
) -> Tensor:
    """x Wᵀ + b, as (rows, out_features). It never syncs, and has no gradient: `quantize.py` adds that.

    Args:
        x: (rows, in_features).
        codes: int8 (out_features, in_features), or uint8 with two int4 codes a byte. Contiguous.
        scales: For int8, bf16 (out_features,). For int4, int32 (out_features, groups), the scale's bits in the low
            half and the zero point's in the high. Contiguous.
        n_splits: How many programs share k, if there are several rows. Default: enough to fill the GPU.
    """
    (rows, in_features), (out_features, row_bytes) = x.shape, codes.shape
    y = x.new_empty(rows, out_features)
    if rows == 0:
        return y
    x = x if x.stride(1) == 1 else x.contiguous()
    bias = None if bias is None else bias.contiguous()
    int4 = codes.dtype == torch.uint8
    shape = (in_features, out_features, int4, row_bytes, chunk := 32 if int4 else 16)

    if rows == 1:
        block_n = 256 if x.is_cpu else 8  # the interpreter pays by the program
        spec = _Spec(*shape, 1, block_n, min(128, triton.next_power_of_2(triton.cdiv(row_bytes, 16))))
        launch(quantized_matvec_kernel, (triton.cdiv(out_features, block_n),), x, codes, scales, bias, y, spec=spec)
        return y

    block_m, block_n, block_k, warps = _choose_tiles(rows, needs_small_tiles(x))
    spec, options = _Spec(*shape, block_m, block_n, block_k // chunk), {"num_warps": warps, "num_stages": 3}
    tiles = triton.cdiv(rows, block_m), triton.cdiv(out_features, block_n)
    if n_splits is None:
        wanted = 4 * hardware(x.device).multiprocessors // (tiles[0] * tiles[1]) if block_m <= 64 else 1
        n_splits = max(1, min(wanted, in_features // (4 * block_k), _MAX_SPLITS))
    operands = (x, x.stride(0), codes, scales)
    if n_splits == 1:
        launch(quantized_matmul_kernel, (*tiles, 1), *operands, bias, y, rows, spec=spec, **options)
        return y
    partial = x.new_empty(n_splits, rows, out_features, dtype=torch.float32)
    launch(quantized_matmul_kernel, (*tiles, n_splits), *operands, None, partial, rows, spec=spec, **options)
    grid = (rows, triton.cdiv(out_features, 512))
    launch(add_splits_kernel, grid, partial, bias, y, N=out_features, SPLITS=n_splits, BLOCK=512)
    return y


def _choose_tiles(rows: int, small: bool) -> tuple[int, int, int, int]:
    """Rows, channels and inputs in a tile, and warps. More rows a tile share the cost of unpacking its codes."""
    if small:  # the operands must fit in registers
        return (16, 64, 32, 4) if rows <= 16 else (64, 64, 32, 8)
    if rows <= 64:
        return (16 if rows <= 16 else 64), 64, 128, 4
    return 128, 128, 64, 8
