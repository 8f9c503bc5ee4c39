"""The Python side of norm.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.kernels.low_rank import remember
from litmodel.kernels.norm import shrink_add, takes, takes_add
from litmodel.model import Batch, Norm, add_and_norm, rms_norm
from litmodel.ops.arguments import needs_grad


@rms_norm.kernel("native", when=takes)
def with_c(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor | None:
    if not are_fp32(x):
        return None
    if not needs_grad(x, weight):
        return _normalise(x, weight, eps, plus_one)
    return remember(_Differentiable.apply(x, None, weight, eps, plus_one), _normalise, (x, weight), (eps, plus_one))


@add_and_norm.kernel("native", when=takes_add, shrink=shrink_add)
def add_with_c(x: Tensor, delta: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor] | None:
    if not are_fp32(x, delta):
        return None
    weight, settings = norm.weight, (norm.config.norm_eps, norm.config.norm_plus_one)
    if not needs_grad(x, delta, weight):
        return _add_and_normalise(x, delta, weight, *settings)
    y, residual = _Differentiable.apply(x, delta, weight, *settings)
    return residual, remember(y, _normalise, (residual, weight), settings)


def _normalise(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
    y, size = x.new_empty(x.shape), x.size(-1)
    call("rms_norm", fp32(x), None, fp32(weight), None, y, x.numel() // size, size, float(eps), plus_one)
    return y


def _add_and_normalise(x: Tensor, delta: Tensor, weight: Tensor, eps: float, plus_one: bool) -> tuple[Tensor, Tensor]:
    residual, y = x.new_empty(x.shape), x.new_empty(x.shape)
    call("rms_norm", fp32(x), fp32(delta), fp32(weight), residual, y, *x.shape, float(eps), plus_one)
    return residual, y


class _Differentiable(torch.autograd.Function):
    """It gives y, and with a `delta` the new stream too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, plus_one: bool) -> Any:
        ctx.settings = float(eps), plus_one
        if delta is None:
            ctx.save_for_backward(x, weight)
            return _normalise(x, weight, eps, plus_one)
        residual, y = _add_and_normalise(x, delta, weight, eps, plus_one)
        ctx.save_for_backward(residual, weight)
        return y, residual

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None = None) -> tuple[Tensor | None, ...]:
        s, weight = ctx.saved_tensors
        ds, size, d_weight = s.new_empty(s.shape), s.size(-1), None
        gradients = fp32(dy), None if d_residual is None else fp32(d_residual), ds
        call("rms_norm_backward", fp32(s), fp32(weight), *gradients, s.numel() // size, size, *ctx.settings)
        if ctx.needs_input_grad[2]:
            d_weight = _normalise(s, s.new_ones(size), ctx.settings[0], False).mul_(dy).flatten(0, -2).sum(0)
        return ds, None if d_residual is None else ds, d_weight, None, None
