"""The Python side of low_rank.c."""

from torch import Tensor

from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.kernels.low_rank import shrink
from litmodel.lora import add_low_rank


@add_low_rank.kernel("native", shrink=shrink, training=False)
def with_c(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor | None:
    if not are_fp32(y, x, A, B) or isinstance(scale, Tensor) or not y.ndim == x.ndim == A.ndim == 2:
        return None
    (M, K), N, R = x.shape, y.size(1), len(A)
    if (len(y), A.shape, B.shape) != (M, (R, K), (N, R)):
        return None
    low, total = y.new_empty(M, R), y.new_empty(M, N)
    call("add_low_rank", fp32(y), fp32(x), fp32(A), fp32(B.T), low, total, float(scale), M, K, N, R)
    return total
