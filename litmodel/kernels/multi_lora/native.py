"""The Python side of multi_lora.c."""

from torch import Tensor

from litmodel.kernels.build import are_fp32, call, fp32, int64
from litmodel.kernels.multi_lora import shrink, takes
from litmodel.layers.multi_lora import add_each_lora


@add_each_lora.kernel("native", when=takes, shrink=shrink, training=False, overwrites="y")
def with_c(
    y: Tensor, x: Tensor, A: Tensor, B: Tensor, owner: Tensor, table: Tensor, adapter_ids: Tensor, max_rank: int
) -> Tensor | None:
    (N, K), size = x.shape, y.size(1)
    if not are_fp32(y, x, A, B) or (y.shape, A.shape, B.shape) != ((N, size), (len(A), K), (len(A), size)):
        return None
    if adapter_ids.shape != (N,) or table.shape[1:] != (2,):
        return None
    y = fp32(y)
    call("add_lora", y, fp32(x), fp32(A), fp32(B), int64(table), int64(adapter_ids), N, K, size, len(table), len(A))
    return y
