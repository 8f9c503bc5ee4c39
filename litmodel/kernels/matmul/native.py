"""The Python side of matmul.c and transpose.c."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.build import FORMATS, call, fp32
from litmodel.kernels.matmul import shrink
from litmodel.kernels.models import random_weight
from litmodel.model import linear
from litmodel.ops.arguments import needs_grad
from litmodel.ops.backends import current_scope, note_once
from litmodel.quantize import Layout

_QUANTIZED = {"int8": 3, "int4": 4, "uint8": 5, "uint4": 6, "fp8": 7, "mxfp4": 8}  # as in matmul.h
_ROUNDED = torch.bfloat16, "int8", "int4", "uint4", "mxfp4"  # the weights for which x can be rounded

_SLAB = 2**22  # how many weights the backward pass transposes at a time


def _is_frozen(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return not needs_grad(weight)


@linear.kernel("native", when=_is_frozen, shrink=shrink)
def with_c(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """x Wᵀ + b, for x of (rows, in_features) and W in fp32, bf16 or fp16."""
    if not (weight.dtype in FORMATS and weight.is_contiguous() and x.shape[1:] == weight.shape[1:]):
        return None
    if not fits(x, weight.size(-1), bias, len(weight)):
        return None
    if needs_grad(x, bias):
        return _Differentiable.apply(x, weight, bias)
    return multiply(x, weight, None, None, bias, may_round(weight, None))


class _Differentiable(torch.autograd.Function):
    """Autograd would widen W, and keep that copy for the backward pass. This reads W as it is stored, both ways."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.rounds = may_round(weight, None)
        return multiply(x, weight, None, None, bias, ctx.rounds)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, _, wants_bias = ctx.needs_input_grad
        dx = multiply_backward(dy, ctx.saved_tensors[0], None, None, ctx.rounds) if wants_x else None
        return dx, None, dy.sum(0) if wants_bias else None


def fits(x: Tensor, width: int, bias: Tensor | None = None, n_outputs: int = 0) -> bool:
    """Whether the C takes them."""
    if x.ndim != 2 or x.dtype not in FORMATS or x.size(1) != width or not width:
        return False
    return bias is None or bias.shape == (n_outputs,)


def multiply(
    x: Tensor, codes: Tensor, scales: Tensor | None, layout: Layout | None, bias: Tensor | None, rounds: bool
) -> Tensor:
    """x Wᵀ + b from any format of W, given as by `Packed.operands` in quantize.py. With no layout, `codes` is W."""
    (M, K), N = x.shape, codes.size(0)
    inputs, bias = fp32(x), None if bias is None else fp32(bias)
    y = inputs.new_empty(M, N)
    call("matmul", inputs, codes, scales, bias, y, *describe_matrix(codes, layout), M, N, K, rounds)
    return y if x.dtype == y.dtype else y.to(x.dtype)


def multiply_backward(dy: Tensor, codes: Tensor, scales: Tensor | None, layout: Layout | None, rounds: bool) -> Tensor:
    """dy W. Some of W's rows at a time are transposed, and `multiply` takes those. With `rounds`, both become bf16."""
    N, K = len(codes), layout.in_features if layout else codes.size(1)
    is_narrow = rounds or codes.dtype == torch.bfloat16
    step = max(1, _SLAB // K // 1024) * 1024
    memory = codes.new_empty(K * min(step, N), dtype=torch.bfloat16 if is_narrow else torch.float32)
    dx = None
    for start in range(0, N, step):
        rows, count = slice(start, start + step), min(step, N - start)
        slab, own_scales = memory[: K * count].view(K, count), None if scales is None else scales[rows]
        call("transpose_weights", codes[rows], own_scales, slab, is_narrow, *describe_matrix(codes, layout), count, K)
        part = multiply(dy[:, rows].float(), slab, None, None, None, rounds and _rounding_works(torch.bfloat16))
        dx = part if dx is None else dx.add_(part)
    return dy.new_zeros(len(dy), K) if dx is None else dx.to(dy.dtype)


def describe_matrix(codes: Tensor, layout: Layout | None) -> tuple[int, int]:
    """The format and the group size, as `Weights` in matmul.h has them. With no layout, W is not quantised."""
    if layout is None:
        return FORMATS[codes.dtype], max(1, codes.size(-1))
    return _QUANTIZED[layout.format], layout.group_size


def may_round(codes: Tensor, layout: Layout | None) -> bool:
    """Whether x is to be rounded for these weights. The model says so, by its `round_inputs`."""
    kind = layout.format if layout else codes.dtype
    return current_scope().may_round and kind in _ROUNDED and _rounding_works(kind)


@cache
def _rounding_works(kind: torch.dtype | str) -> bool:
    """The check on first use, for the dot product instructions. The usual check, like the reference, rounds nothing.

    The inputs here are all 1 or -1, which lose nothing by rounding. So the two ways must agree closely.
    """
    weight = random_weight(Layout.of(kind if isinstance(kind, str) else "int8", 1100, 64), 37, torch.device("cpu"))
    operands: tuple[Tensor, Any, Any] = (
        weight.operands() if isinstance(kind, str) else (weight.dequantize(kind), None, None)
    )
    x = torch.arange(11 * 1100, dtype=torch.float32, device="cpu").square().sin().sign().view(11, -1)
    for rows in (x[:1], x[:2], x):
        rounded, exact = (multiply(rows, *operands, None, rounds) for rounds in (True, False))
        if not (rounded - exact).abs().max() <= 1e-4 * exact.abs().max():
            name = str(kind).removeprefix("torch.")
            note_once(f"The CPU kernel for {name} weights falls back to fp32: its dot products give another result.")
            return False
    return True
