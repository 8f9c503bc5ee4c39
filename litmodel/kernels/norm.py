"""RMSNorm, with the residual add that comes before it, in one pass over memory.

    s = x + change        n = s / sqrt(mean(s²) + eps)        y = n w        w is the weight, or 1 + the weight

    ds = (dy w - n mean(dy w n)) / sqrt(mean(s²) + eps)  +  the gradient that s has from later layers
    dw = Σ_rows dy n

The backward pass needs only s. Each of its programs sums dw over its own rows, and PyTorch adds those sums: atomics
would make the result differ from run to run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.launch import hardware, launch


@triton.jit
def _load_rows(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, c: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """A row is one head of one token. Heads are often a slice of a wider tensor, so each level has its stride."""
    token_stride, head_stride = strides
    offset = row // HEADS * token_stride + row % HEADS * head_stride
    return tl.load(x + offset + c, mask=mask, other=0).to(tl.float32)


@triton.jit
def _load_weight(weight: tl.tensor, c: tl.tensor, SIZE: tl.constexpr, PLUS_ONE: tl.constexpr) -> tl.tensor:
    w = tl.load(weight + c, mask=c < SIZE, other=0).to(tl.float32)
    return w + 1 if PLUS_ONE else w


@triton.jit
def _mean(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1)[:, None] / SIZE


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    change: tl.tensor,
    change_strides: tl.tuple,
    weight: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    n_rows: tl.tensor,
    EPS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    c = tl.arange(0, BLOCK)[None, :]
    mask = (row < n_rows) & (c < SIZE)
    s = _load_rows(x, x_strides, row, c, mask, HEADS)
    if change is not None:
        s += _load_rows(change, change_strides, row, c, mask, HEADS)
        s = s.to(residual.dtype.element_ty).to(tl.float32)  # normalise what is stored, as the backward pass will
        tl.store(residual + row * SIZE + c, s, mask=mask)
    normed = s * tl.rsqrt(_mean(s * s, SIZE) + EPS)
    tl.store(y + row * SIZE + c, normed * _load_weight(weight, c, SIZE, PLUS_ONE), mask=mask)


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_backward_kernel(
    residual: tl.tensor,
    residual_strides: tl.tuple,
    weight: tl.tensor,
    dy: tl.tensor,
    d_residual: tl.tensor,
    dx: tl.tensor,
    d_weights: tl.tensor,  # (programs, SIZE)
    n_rows: tl.tensor,
    EPS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    c = tl.arange(0, BLOCK)[None, :]
    w = _load_weight(weight, c, SIZE, PLUS_ONE)
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (row < n_rows) & (c < SIZE)
        s = _load_rows(residual, residual_strides, row, c, mask, HEADS)
        grad = tl.load(dy + row * SIZE + c, mask=mask, other=0).to(tl.float32)
        scale = tl.where(row < n_rows, tl.rsqrt(_mean(s * s, SIZE) + EPS), 0)
        normed = s * scale
        ds = (grad * w - normed * _mean(grad * w * normed, SIZE)) * scale
        if d_residual is not None:
            ds += tl.load(d_residual + row * SIZE + c, mask=mask, other=0).to(tl.float32)
        tl.store(dx + row * SIZE + c, ds, mask=mask)
        dw += grad * normed
    if d_weights is not None:
        tl.store(d_weights + program * SIZE + c, tl.sum(dw, 0)[None, :], mask=c < SIZE)


def rms_norm(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
    """Normalise the last axis of x, which is (N, size) or (N, heads, size). The weight may have another dtype."""
    return _Norm.apply(x, None, weight, eps, plus_one)


def add_rms_norm(x: Tensor, change: Tensor, weight: Tensor, eps: float, plus_one: bool) -> tuple[Tensor, Tensor]:
    """x + change, and `rms_norm` of that."""
    y, residual = _Norm.apply(x, change, weight, eps, plus_one)
    return residual, y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Tensor | None, weight: Tensor, eps: float, plus_one: bool) -> Any:
        residual = x if change is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, change.dtype))
        y, weight = residual.new_empty(x.shape), weight.contiguous()
        n_rows, ctx.constants = x.shape[:-1].numel(), _constants(x, eps, plus_one)
        ctx.save_for_backward(residual, weight)
        if n_rows:
            grid = (triton.cdiv(n_rows, ctx.constants["ROWS"]),)
            added = (None, None, weight, None) if change is None else (*_with_strides(change), weight, residual)
            launch(rms_norm_kernel, grid, *_with_strides(x), *added, y, n_rows, **ctx.constants)
        return y if change is None else (y, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None = None) -> tuple[Tensor | None, ...]:
        residual, weight = ctx.saved_tensors
        dx, n_rows = residual.new_empty(residual.shape), residual.shape[:-1].numel()
        programs, d_weights = triton.cdiv(n_rows, ctx.constants["ROWS"]), None
        if ctx.needs_input_grad[2]:
            programs = min(programs, 4 * hardware(dx.device).multiprocessors)
            d_weights = dx.new_empty(programs, len(weight), dtype=torch.float32)
        if n_rows:
            grads = dy.contiguous(), None if d_residual is None else d_residual.contiguous(), dx, d_weights
            launch(
                rms_norm_backward_kernel, (programs,), *_with_strides(residual), weight, *grads, n_rows, **ctx.constants
            )
        return dx, None if d_residual is None else dx, None if d_weights is None else d_weights.sum(0), None, None


def _with_strides(x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """x with its channels side by side, and the strides of its tokens and heads."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return x, (x.stride(0), x.stride(1) if x.ndim == 3 else 0)


def _constants(x: Tensor, eps: float, plus_one: bool) -> dict[str, Any]:
    """A program holds whole rows: one long row, or enough short ones to give each thread a full load."""
    block = triton.next_power_of_2(x.size(-1))
    shape = {"HEADS": x.shape[1:-1].numel(), "SIZE": x.size(-1), "ROWS": max(1, 1024 // block), "BLOCK": block}
    return shape | {"EPS": eps, "PLUS_ONE": plus_one, "num_warps": min(max(4, block // 512), 16)}
