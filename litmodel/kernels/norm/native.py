"""The Python side of norm.c."""

from torch import Tensor

from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.kernels.norm import shrink_add, takes, takes_add
from litmodel.model import Batch, Norm, add_and_norm, rms_norm


@rms_norm.kernel("native", when=takes, training=False)
def with_c(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor | None:
    if not are_fp32(x):
        return None
    y, size = x.new_empty(x.shape), x.size(-1)
    call("rms_norm", fp32(x), None, fp32(weight), None, y, x.numel() // size, size, float(eps), plus_one)
    return y


@add_and_norm.kernel("native", when=takes_add, shrink=shrink_add, training=False)
def add_with_c(x: Tensor, delta: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor] | None:
    if not are_fp32(x, delta):
        return None
    residual, y = x.new_empty(x.shape), x.new_empty(x.shape)
    settings = float(norm.config.norm_eps), norm.config.norm_plus_one
    call("rms_norm", fp32(x), fp32(delta), fp32(norm.weight), residual, y, *x.shape, *settings)
    return residual, y
