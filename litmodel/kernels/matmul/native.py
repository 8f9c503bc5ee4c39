"""The Python side of matmul.c."""

from collections.abc import Iterator

import torch
from torch import Tensor

from litmodel.kernels.build import FORMATS, call, fp32
from litmodel.kernels.matmul import shrink
from litmodel.model import linear
from litmodel.quantize import Layout

_QUANTIZED = {"int8": 3, "int4": 4, "uint8": 5, "uint4": 6, "fp8": 7, "mxfp4": 8}  # as in matmul.h

DOT_ROWS = 12  # with more, matmul.c transposes x
FEW_ROWS = 512  # with more, the BLAS is as fast as our register tiles
_SLAB = 2**22  # how many weights are widened for it at a time


@linear.kernel("native", shrink=shrink, training=False)
def with_c(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """x Wᵀ + b, for x of (rows, in_features) and W in fp32, bf16 or fp16."""
    if not (weight.is_floating_point() and weight.is_contiguous() and x.shape[1:] == weight.shape[1:]):
        return None
    if x.size(0) > FEW_ROWS and x.dtype == weight.dtype:  # there is nothing to widen, so this is `F.linear`
        return None
    return linear_any_format(x, weight, None, None, bias)


def linear_any_format(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    layout: Layout | None,
    bias: Tensor | None = None,
    backward: bool = False,
) -> Tensor | None:
    """The same from any format of W, given as by `Packed.operands` in quantize.py. With `backward`, it is x W."""
    if x.ndim != 2 or x.dtype not in FORMATS or (layout is None and codes.dtype not in FORMATS):
        return None
    M, N, K = len(x), len(codes), layout.in_features if layout else codes.size(1)
    if x.size(1) != (N if backward else K) or (bias is not None and bias.shape != (N,)):
        return None
    inputs, bias = fp32(x), None if bias is None else fp32(bias)
    if backward:
        y = inputs.new_zeros(M, K)
        for rows, slab in _widened_slabs(codes, scales, layout, K):
            y.addmm_(inputs[:, rows], slab)
    elif M > FEW_ROWS:
        y = inputs.new_empty(M, N)
        for rows, slab in _widened_slabs(codes, scales, layout, K):
            torch.mm(inputs, slab.T, out=y[:, rows])
        y = y if bias is None else y.add_(bias)
    else:
        y = inputs.new_empty(M, N)
        scratch = y.new_empty(torch.get_num_threads(), 12 * K + 512)
        transposed = y.new_empty(M + -M % 32, K) if M > DOT_ROWS else None
        memory = y, scratch, scratch.size(1), transposed
        call("matmul", inputs, codes, scales, bias, *memory, *describe_matrix(codes, layout), M, N, K)
    return y if x.dtype == y.dtype else y.to(x.dtype)


def describe_matrix(codes: Tensor, layout: Layout | None) -> tuple[int, int]:
    """The format and the group size, as `Weights` in matmul.h has them. With no layout, W is not quantised."""
    if layout is None:
        return FORMATS[codes.dtype], max(1, codes.size(-1))
    return _QUANTIZED[layout.format], layout.group_size


def _widened_slabs(
    codes: Tensor, scales: Tensor | None, layout: Layout | None, K: int
) -> Iterator[tuple[slice, Tensor]]:
    """Some of W's rows at a time, in fp32 for the BLAS. Each slab takes the memory of the one before."""
    N, step = len(codes), max(1, _SLAB // K)
    wide = codes.new_empty(min(step, N), K, dtype=torch.float32)
    for start in range(0, N, step):
        rows, count = slice(start, start + step), min(step, N - start)
        own_scales = None if scales is None else scales[rows]
        call("widen_weights", codes[rows], own_scales, wide, *describe_matrix(codes, layout), count, K)
        yield rows, wide[:count]
