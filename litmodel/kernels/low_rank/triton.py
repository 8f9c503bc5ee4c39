"""LoRA's sum in place, with an input that the Triton kernels can make again left out of memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.low_rank import recipe_for, recipes, shrink
from litmodel.lora import add_low_rank


def _takes(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> bool:
    """In a model that is known to be stock, y is what the frozen layer has just made, and nothing else needs it."""
    if not torch.is_grad_enabled() or recipes() is None:
        return False
    return x.dtype == y.dtype and not y._is_view() and not isinstance(scale, Tensor)


@add_low_rank.kernel("triton", when=_takes, shrink=shrink, overwrites="y")
def in_place(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor:
    A, B = A.to(y.dtype), B.to(y.dtype)
    if recipe := recipe_for(x):
        low = _Forgetting.apply(x, A, recipe.kernel, recipe.constants, *recipe.tensors)
    else:
        low = x @ A.T
    return y.addmm_(low, B.T, alpha=scale)


class _Forgetting(torch.autograd.Function):
    """x Aᵀ."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, A: Tensor, kernel: Callable, constants: tuple, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(A, *tensors)
        ctx.kernel, ctx.constants = kernel, constants
        return x @ A.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_low: Tensor) -> tuple[Tensor | None, ...]:
        A, *tensors = ctx.saved_tensors
        dA = d_low.T @ ctx.kernel(*tensors, *ctx.constants) if ctx.needs_input_grad[1] else None
        return d_low @ A, dA, None, None, *(None for _ in tensors)
