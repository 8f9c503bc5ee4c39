"""The Python side of conv.c."""

from torch import Tensor

from litmodel.kernels.build import are_fp32, call, fp32, int64
from litmodel.kernels.causal_conv import shrink, takes
from litmodel.layers.short_conv import causal_conv
from litmodel.model import Batch

_LONGEST_CONV = 128  # conv.c keeps some of the weights on its thread's stack


@causal_conv.kernel("native", when=takes, shrink=shrink, training=False)
def with_c(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> Tensor | None:
    (N, channels), size = x.shape, weight.size(2)
    if not are_fp32(x) or size > _LONGEST_CONV:
        return None
    x, y = x if x.stride(1) == 1 else x.contiguous(), x.new_empty(N, channels)
    parameters = fp32(weight), None if bias is None else fp32(bias)
    call("causal_conv", x, x.stride(0), *parameters, y, past, *sequences_of(batch), N, channels, size)
    return y


def sequences_of(batch: Batch) -> tuple[Tensor, Tensor, Tensor | None, int]:
    rows = None if batch.state_rows is None else int64(batch.state_rows)
    return int64(batch.cu_seqlens), int64(batch.input_pos), rows, batch.cu_seqlens.size(0) - 1
