"""The Python side of low_rank.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.kernels.low_rank import Recipe, recipe_for, shrink
from litmodel.lora import add_low_rank
from litmodel.ops.arguments import needs_grad


@add_low_rank.kernel("native", shrink=shrink)
def with_c(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor | None:
    if not are_fp32(y, x, A, B) or isinstance(scale, Tensor) or not y.ndim == x.ndim == A.ndim == 2:
        return None
    (M, K), N, R = x.shape, y.size(1), A.size(0)
    if (y.size(0), A.shape, B.shape) != (M, (R, K), (N, R)):
        return None
    if not needs_grad(y, x, A, B):
        return _through(y, x, A, B.T, scale)[1]
    recipe = recipe_for(x)
    return _Differentiable.apply(y, x, A, B, scale, recipe, *(recipe.tensors if recipe else (x,)))


def _through(y: Tensor | None, x: Tensor, first: Tensor, second: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """low = scale x firstᵀ, and y + low second. Both factors have a row for each rank."""
    (M, K), (R, N) = x.shape, second.shape
    low, total = x.new_empty(M, R), x.new_empty(M, N)
    given = None if y is None else fp32(y), fp32(x), fp32(first), fp32(second)
    call("add_low_rank", *given, low, total, float(scale), M, K, N, R)
    return low, total


def _factor_gradient(low: Tensor, rows: Tensor) -> Tensor:
    """lowᵀ rows."""
    gradient = low.new_empty(low.size(1), rows.size(1))
    call("low_rank_gradient", fp32(low.T), fp32(rows), gradient, *gradient.shape, len(rows))
    return gradient


class _Differentiable(torch.autograd.Function):
    """`kept` is x, or with a recipe the tensors from which x is made again."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float, recipe: Recipe | None, *kept: Tensor
    ) -> Tensor:
        low, total = _through(y, x, A, B.T, scale)
        ctx.save_for_backward(low, A, B, *kept)
        ctx.scale, ctx.recipe = scale, recipe and recipe._replace(tensors=())  # only autograd may hold them
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        low, A, B, *kept = ctx.saved_tensors
        _, _, wants_A, wants_B, *_ = ctx.needs_input_grad
        d_low, dx = _through(None, dy, B.T, A, ctx.scale)
        dA, dB = None, _factor_gradient(low, dy).T if wants_B else None
        if wants_A:
            dA = _factor_gradient(d_low, ctx.recipe.kernel(*kept, *ctx.recipe.constants) if ctx.recipe else kept[0])
        return dy, dx, dA, dB, None, None, *(None for _ in kept)
