"""matmul.c reads every format, so this only hands it the codes."""

from torch import Tensor

from litmodel.kernels.matmul.native import linear_any_format
from litmodel.kernels.quantized_matmul import shrink, shrink_gradient, takes, takes_gradient
from litmodel.quantize import Packed, input_gradient, quantized_linear


@quantized_linear.kernel("native", when=takes, shrink=shrink, training=False)
def with_c(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    return linear_any_format(x, *weight.operands(), bias)


@input_gradient.kernel("native", when=takes_gradient, shrink=shrink_gradient, training=False)
def gradient_with_c(dy: Tensor, weight: Packed) -> Tensor | None:
    return linear_any_format(dy, *weight.operands(), backward=True)
