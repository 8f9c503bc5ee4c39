"""RMSNorm, with the residual add that comes before it, in one pass over memory.

    s = x + change        n = s / sqrt(mean(s²) + eps)        y = n w        w is the weight, or 1 + the weight

    ds = (dy w - n mean(dy w n)) / sqrt(mean(s²) + eps)  +  the gradient that s has from later layers
    dw = Σ_rows dy n

The backward pass needs only s. Each of its programs sums dw over its own rows, and PyTorch adds those sums: atomics
would make the result differ from run to run.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.low_rank import remember
from litmodel.kernels.norm import shrink_add, takes, takes_add
from litmodel.model import Batch, Norm, add_and_norm, rms_norm
from litmodel.ops.arguments import needs_grad
from litmodel.ops.launch import cdiv, empty_like, hardware, next_power_of_2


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


@rms_norm.kernel("triton", when=takes)
def with_triton(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
    """x is (N, size) or (N, heads, size). The weight may have another dtype."""
    if not needs_grad(x, weight):
        return _forward(x, None, weight, eps, plus_one)[1]
    return remember(_Norm.apply(x, None, weight, eps, plus_one), with_triton, (x, weight), (eps, plus_one))


@add_and_norm.kernel("triton", when=takes_add, shrink=shrink_add)
def add_with_triton(x: Tensor, delta: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
    weight, settings = norm.weight, (norm.config.norm_eps, norm.config.norm_plus_one)
    if not needs_grad(x, delta, weight):
        return _forward(x, delta, weight, *settings)
    y, residual = _Norm.apply(x, delta, weight, *settings)
    return residual, remember(y, with_triton, (residual, weight), settings)


def _forward(x: Tensor, change: Tensor | None, weight: Tensor, eps: float, plus_one: bool) -> tuple[Tensor, Tensor]:
    """s, and y."""
    shape, residual = x.shape, x
    if change is not None:  # their sum has the wider dtype of the two
        is_alike = x.dtype == change.dtype
        residual = empty_like(x) if is_alike else x.new_empty(shape, dtype=torch.promote_types(x.dtype, change.dtype))
    y, weight = empty_like(residual), weight.contiguous()
    if n_rows := x.numel() // shape[-1]:
        constants = _constants(shape[1:], eps, plus_one)
        grid = (cdiv(n_rows, constants["ROWS"]),)
        added = (None, None, weight, None) if change is None else (*_with_strides(change), weight, residual)
        rms_norm_kernel[grid](*_with_strides(x), *added, y, n_rows, **constants)
    return residual, y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Tensor | None, weight: Tensor, eps: float, plus_one: bool) -> Any:
        residual, y = _forward(x, change, weight, eps, plus_one)
        ctx.constants = _constants(x.shape[1:], eps, plus_one)
        ctx.save_for_backward(residual, weight.contiguous())
        return y if change is None else (y, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None = None) -> tuple[Tensor | None, ...]:
        residual, weight = ctx.saved_tensors
        dx, n_rows = residual.new_empty(residual.shape), residual.shape[:-1].numel()
        programs, d_weights = cdiv(n_rows, ctx.constants["ROWS"]), None
        if ctx.needs_input_grad[2]:
            programs = min(programs, 4 * hardware(dx.device).multiprocessors)
            d_weights = dx.new_empty(programs, len(weight), dtype=torch.float32)
        if n_rows:
            grads = dy.contiguous(), None if d_residual is None else d_residual.contiguous(), dx, d_weights
            rms_norm_backward_kernel[(programs,)](*_with_strides(residual), weight, *grads, n_rows, **ctx.constants)
        return dx, None if d_residual is None else dx, None if d_weights is None else d_weights.sum(0), None, None


def _with_strides(x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """x with its channels side by side, and the strides of its tokens and heads."""
    strides = x.stride()
    if strides[-1] != 1:
        strides = (x := x.contiguous()).stride()
    return x, (strides[0], strides[1] if len(strides) == 3 else 0)


@lru_cache(256)
def _constants(token_shape: torch.Size, eps: float, plus_one: bool) -> dict[str, Any]:
    """A program holds whole rows: one long row, or enough short ones to give each thread a full load."""
    block = next_power_of_2(size := token_shape[-1])
    shape = {"HEADS": token_shape[:-1].numel(), "SIZE": size, "ROWS": max(1, 1024 // block), "BLOCK": block}
    return shape | {"EPS": eps, "PLUS_ONE": plus_one, "num_warps": min(max(4, block // 512), 16)}
