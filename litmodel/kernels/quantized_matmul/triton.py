"""A linear layer, straight from the codes of any format in quantize.py. To these kernels, all are

    W[n, k] = scale[n, g] value(code[n, k]) + offset[n, g]        g = k // group_size

W exists only in registers, so a matmul with few rows takes the time to read the codes. They are read in chunks of 16
bytes, the widest load that a thread has: 16 or 32 codes, all of one group.

One row needs no tensor cores, and a program takes just a few channels, so there are enough programs to fill a GPU.
More rows go through `tl.dot`, whose tiles are larger. If that leaves too few programs, k is split among several, and a
last kernel adds their sums in a fixed order: atomics would make the result differ from run to run.

The backward pass has a row for every token of a batch, so arithmetic sets its pace. It writes W out once, for cuBLAS.
So does a prompt on a T4, whose tensor cores cuBLAS uses and Triton does not.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.quantized_matmul import shrink, shrink_gradient, takes, takes_gradient
from litmodel.ops.launch import cdiv, hardware, needs_small_tiles, next_power_of_2
from litmodel.quantize import Layout, Packed, input_gradient, quantized_linear

_MAX_SPLITS = 8
_FEW_ROWS = 64  # on a card that needs small tiles, more rows than this go to cuBLAS
_SLAB = 2**26  # how many weights are written out for cuBLAS at a time
_SHRINK = tl.constexpr(53)  # see `_multiply`


@triton.jit
def _tiny_float(word: tl.tensor, SHIFT: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """The float at bit SHIFT of an int32, with its sign, exponent and fraction moved to where an fp32 has them.

    That needs no FP8 type. The result is too small by the difference of the exponents' biases, `layout.bias_gap`.
    """
    exponent_bits: tl.constexpr = 4 if layout.format == "fp8" else 2
    magnitude: tl.constexpr = (2 ** (layout.bits - 1) - 1) << (24 + exponent_bits - layout.bits)
    sign_first = word << (32 - layout.bits - SHIFT)
    return ((sign_first >> (8 - exponent_bits)) & (magnitude - 2**31)).to(tl.float32, bitcast=True)


@triton.jit
def _decode(byte: tl.tensor, SHIFT: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """The value, in fp32, of the code at bit SHIFT of a byte. Integers are centred on 0."""
    if layout.bias_gap:
        value = _tiny_float(byte, SHIFT, layout) * 2.0**layout.bias_gap
    else:
        code = (byte >> SHIFT) & (2**layout.bits - 1)
        if layout.format == "int8":
            code ^= 128  # flipping the sign bit adds 128
        # A GPU converts integers slowly, but with these exponent bits the code already is 2²³ + code.
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (layout.bits - 1))
    return value


@triton.jit
def _multiply(word: tl.tensor, SHIFT: tl.constexpr, x: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """x times the code at bit SHIFT of an int32, over 2 ** _SHRINK. An integer costs just a mask and the product.

    The lowest 24 bits of an fp32 count in steps of 2⁻¹⁴⁹, and a GPU multiplies such subnormal numbers at full speed.
    So a code is masked where it lies, and x, which many channels share, carries the inverse shift. It cannot carry all
    of it, or it would overflow. With _SHRINK left over, an x from 2⁻⁷³ up to 2³² loses nothing.
    """
    if layout.bias_gap:
        product = _tiny_float(word, SHIFT, layout) * (x * 2.0 ** (layout.bias_gap - _SHRINK))
    else:
        at: tl.constexpr = SHIFT % 24
        code = (word.to(tl.uint32) >> (SHIFT - at)) & ((2**layout.bits - 1) << at)
        product = code.to(tl.float32, bitcast=True) * (x * 2.0 ** (149 - at - _SHRINK))
    return product


@triton.jit
def _load_words(
    words: tl.tensor, n: tl.tensor, n_mask: tl.tensor, first: tl.tensor, ROW_WORDS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """words[n, first : first + COUNT], and 0 past the end of a row."""
    column = (first + tl.arange(0, COUNT))[None, :]
    mask = n_mask[:, None] & (column < ROW_WORDS)
    return tl.load(words + n[:, None].to(tl.int64) * ROW_WORDS + column, mask=mask, other=0)


@triton.jit
def _load_values(
    codes: tl.tensor, n: tl.tensor, n_mask: tl.tensor, step: tl.tensor, layout: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """A tile of W before its scales. Only from bytes can Triton unpack straight into a tensor core's registers."""
    n_bytes: tl.constexpr = BLOCK_K * layout.bits // 8
    as_bytes = _load_words(codes, n, n_mask, step * n_bytes, layout.row_bytes, n_bytes)
    as_bytes = as_bytes.to(tl.uint8).to(tl.int32)
    values = _decode(as_bytes, 0, layout)
    if layout.bits == 4:
        values = tl.interleave(values, _decode(as_bytes, 4, layout))
    return values


@triton.jit
def _load_scales(scales: tl.tensor, n: tl.tensor, n_mask: tl.tensor, k: tl.tensor, layout: tl.constexpr) -> tuple:
    """The scales and the offsets of the inputs k, (channels, len(k)) each."""
    group = (k // layout.group_size)[None, :]
    mask = n_mask[:, None] & (group < layout.n_groups)
    bits = tl.load(scales + n[:, None].to(tl.int64) * layout.n_groups + group, mask=mask, other=0).to(tl.int32)
    offset = tl.zeros(bits.shape, tl.float32)
    if layout.format == "fp8":
        scale = bits.to(tl.float32, bitcast=True)
    elif layout.format == "mxfp4":
        scale = tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True)  # the least, 2 ** -127, is subnormal
    elif layout.format == "uint4" or layout.format == "uint8":
        scale = (bits & -256).to(tl.float32, bitcast=True)
        offset = scale * (2 ** (layout.bits - 1) - (bits & 255)).to(tl.float32)
    else:  # a bf16 is the high half of an fp32
        scale = (bits << 16).to(tl.float32, bitcast=True)
        if layout.format == "int4":
            offset = (bits >> 16 << 16).to(tl.float32, bitcast=True)
    return scale, offset


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    n_mask: tl.tensor,
    first_k: tl.tensor,
    layout: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """W[n, first_k : first_k + BLOCK_K] in fp32, for any kernel that needs a tile of W.

    `codes`, `scales` and `layout` are a matrix's `operands()`. BLOCK_K is at least 32, and divides first_k. Rows
    outside `n_mask` are 0. Columns past the last are finite, but may not be 0, so mask the inputs that meet them.
    """
    w = _load_values(codes, n, n_mask, first_k // BLOCK_K, layout, BLOCK_K)
    one_group: tl.constexpr = layout.group_size % BLOCK_K == 0 or layout.n_groups == 1
    run: tl.constexpr = BLOCK_K if one_group else 32  # so many neighbours are sure to share a scale
    scale, offset = _load_scales(scales, n, n_mask, first_k + run * tl.arange(0, BLOCK_K // run), layout)
    w = tl.reshape(w, (n.shape[0], BLOCK_K // run, run)) * scale[:, :, None]
    if layout.has_offsets:
        w += offset[:, :, None]
    return tl.reshape(w, (n.shape[0], BLOCK_K))


@triton.jit
def _pick(x: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """x[:, :, INDEX], which Triton cannot say. If each thread holds that axis whole, this compiles to nothing."""
    bits = tl.where(tl.arange(0, x.shape[2])[None, None, :] == INDEX, x.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, 2).to(x.dtype, bitcast=True)


@triton.jit
def quantized_matvec_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    layout: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A thread takes one chunk of each of BLOCK_N channels, and works through it a word and a code at a time."""
    word_bits: tl.constexpr = 32 if layout.row_bytes % 4 == 0 else 8  # or a row would start within a word
    n_words: tl.constexpr = 128 // word_bits
    per_word: tl.constexpr = word_bits // layout.bits
    chunk: tl.constexpr = n_words * per_word
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    n_mask = (n < N) | (N % BLOCK_N == 0)  # the second half lets the compiler drop the mask
    codes = codes.to(tl.pointer_type(tl.int32 if word_bits == 32 else tl.uint8))

    sums = tl.zeros((BLOCK_N, CHUNKS), tl.float32)  # a sum a chunk, so threads add theirs up only after the loop
    for first in range(0, (layout.row_bytes + 15) // 16, CHUNKS):
        chunk_k = (first + tl.arange(0, CHUNKS)) * chunk
        scale, offset = _load_scales(scales, n, n_mask, chunk_k, layout)
        # Loaded as whole rows and reshaped after, which makes neighbouring threads read neighbouring chunks.
        words = _load_words(codes, n, n_mask, first * n_words, layout.row_bytes * 8 // word_bits, CHUNKS * n_words)
        words = words.to(tl.int32).reshape(BLOCK_N, CHUNKS, n_words)
        if layout.format == "int8":
            words ^= -0x7F7F7F80  # flipping each byte's sign bit adds 128
        products, input_sums = tl.zeros((BLOCK_N, CHUNKS), tl.float32), tl.zeros((1, CHUNKS), tl.float32)
        for i in tl.static_range(n_words):
            word = _pick(words, i)
            k = chunk_k[:, None] + i * per_word + tl.arange(0, per_word)[None, :]
            inputs = tl.load(x + k, mask=k < layout.in_features, other=0).to(tl.float32).reshape(1, CHUNKS, per_word)
            input_sums += tl.sum(inputs, 2)
            for j in tl.static_range(per_word):
                products += _multiply(word, j * layout.bits, _pick(inputs, j), layout)
        products *= 2.0**_SHRINK
        if not layout.bias_gap:
            products -= 2 ** (layout.bits - 1) * input_sums  # this centres the codes
        sums += scale * products  # scaling a chunk's sum is cheaper than scaling its weights
        if layout.has_offsets:
            sums += offset * input_sums
    acc = tl.sum(sums, 1)
    if bias is not None:
        acc += tl.load(bias + n, mask=n_mask, other=0).to(tl.float32)
    tl.store(y + n, acc, mask=n_mask)


@triton.jit(do_not_specialize=["rows"])
def quantized_matmul_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,  # (splits, rows, N)
    rows: tl.tensor,
    layout: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes yᵀ = W xᵀ, because a Hopper tensor core takes only its left operand from registers."""
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split, steps = tl.program_id(2), tl.cdiv(layout.in_features, BLOCK_K)
    share = tl.cdiv(steps, tl.num_programs(2))
    scale_last: tl.constexpr = layout.n_groups == 1 and not layout.has_offsets  # once an output, not once a weight

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        inputs = tl.load(x + m[None, :] * x_stride + k, mask=(m[None, :] < rows) & (k < layout.in_features), other=0)
        if scale_last:
            w = _load_values(codes, n, n < N, step, layout, BLOCK_K)
        else:
            w = load_weights(codes, scales, n, n < N, step * BLOCK_K, layout, BLOCK_K)
        acc = tl.dot(w.to(inputs.dtype), inputs, acc, input_precision="ieee")
    if scale_last:
        acc *= _load_scales(scales, n, n < N, tl.arange(0, 1), layout)[0]
    if bias is not None:
        acc += tl.load(bias + n, mask=n < N, other=0).to(tl.float32)[:, None]
    mask = (m[None, :] < rows) & (n[:, None] < N)
    tl.store(y + (split * rows + m[None, :]) * N + n[:, None], acc, mask=mask)


@triton.jit
def dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    w: tl.tensor,
    layout: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    first_k = tl.program_id(1) * BLOCK_K
    k = (first_k + tl.arange(0, BLOCK_K))[None, :]
    tile = load_weights(codes, scales, n, n < N, first_k, layout, BLOCK_K)
    tl.store(w + n[:, None] * layout.in_features + k, tile, mask=(n[:, None] < N) & (k < layout.in_features))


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


def dequantize(codes: Tensor, scales: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """W, as (out_features, in_features), with one read of its codes and one write."""
    w = codes.new_empty(len(codes), layout.in_features, dtype=dtype)
    block_n, block_k = 128 if codes.is_cpu else 16, 256  # the interpreter pays by the program
    grid = cdiv(len(w), block_n), cdiv(layout.in_features, block_k)
    dequantize_kernel[grid](codes, scales, w, layout=layout, N=len(w), BLOCK_N=block_n, BLOCK_K=block_k)
    return w


@input_gradient.kernel("triton", when=takes_gradient, shrink=shrink_gradient, training=False)
def gradient_with_triton(dy: Tensor, weight: Packed) -> Tensor:
    return dy @ dequantize(*weight.operands(), dy.dtype)


@quantized_linear.kernel("triton", when=takes, shrink=shrink, training=False)
def with_triton(x: Tensor, weight: Packed, bias: Tensor | None, n_splits: int | None = None) -> Tensor:
    """x Wᵀ + b, as (rows, out_features). It never syncs, and autograd does not see it: quantize.py adds that.

    `n_splits` is how many programs share k, if there are several rows. By default, enough to fill the GPU.
    """
    codes, scales, layout = weight.operands()
    (rows, in_features), out_features = x.shape, len(codes)
    y = x.new_empty(rows, out_features)
    if rows == 0:
        return y
    x = x if x.stride(1) == 1 else x.contiguous()
    bias = None if bias is None else bias.contiguous()
    if rows > _FEW_ROWS and hardware(x.device).small_tiles:
        return _multiply_by_slabs(x, weight, bias, y)
    # A model has only a few shapes of weight, and compiling for each one folds masks away.
    constants: dict[str, Any] = {"layout": layout, "N": out_features}

    if rows == 1:
        block_n = 256 if x.is_cpu else 8  # the interpreter pays by the program
        warps = min(4, next_power_of_2(cdiv(layout.row_bytes, 16 * 32)))
        constants |= {"BLOCK_N": block_n, "CHUNKS": 32 * warps, "num_warps": warps}  # a chunk a thread
        quantized_matvec_kernel[(cdiv(out_features, block_n),)](x, codes, scales, bias, y, **constants)
        return y

    block_m, block_n, block_k, warps = _choose_tiles(rows, needs_small_tiles(x))
    constants |= {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": warps, "num_stages": 3}
    tiles = cdiv(rows, block_m), cdiv(out_features, block_n)
    if n_splits is None:
        wanted = 4 * hardware(x.device).multiprocessors // (tiles[0] * tiles[1]) if block_m <= 64 else 1
        n_splits = max(1, min(wanted, in_features // (4 * block_k), _MAX_SPLITS))
    operands = (x, x.stride(0), codes, scales)
    if n_splits == 1:
        quantized_matmul_kernel[(*tiles, 1)](*operands, bias, y, rows, **constants)
        return y
    partial = x.new_empty(n_splits, rows, out_features, dtype=torch.float32)
    quantized_matmul_kernel[(*tiles, n_splits)](*operands, None, partial, rows, **constants)
    grid = (rows, cdiv(out_features, 512))
    add_splits_kernel[grid](partial, bias, y, N=out_features, SPLITS=n_splits, BLOCK=512)
    return y


def _multiply_by_slabs(x: Tensor, weight: Packed, bias: Tensor | None, y: Tensor) -> Tensor:
    """Dequantise some of W's rows, and let cuBLAS multiply. All of a large head would take gigabytes."""
    codes, scales, layout = weight.operands()
    step = 128 * cdiv(_SLAB, 128 * layout.in_features)  # tensor cores need each slab of y to be aligned
    for start in range(0, len(codes), step):
        own = slice(start, start + step)
        slab = dequantize(codes[own], scales[own], layout, x.dtype)
        if bias is None:
            torch.mm(x, slab.T, out=y[:, own])
        else:
            torch.addmm(bias[own], x, slab.T, out=y[:, own])
    return y


def _choose_tiles(rows: int, small: bool) -> tuple[int, int, int, int]:
    """Rows, channels and inputs in a tile, and warps. More rows a tile share the cost of unpacking its codes."""
    if small:  # the operands must fit in registers
        return (16, 64, 32, 4) if rows <= 16 else (64, 64, 32, 8)
    if rows <= 64:
        return (16 if rows <= 16 else 64), 64, 128, 4
    return 128, 128, 64, 8
