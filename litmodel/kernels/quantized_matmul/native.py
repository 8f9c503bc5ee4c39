"""matmul.c reads every format, so this only hands it the codes."""

from torch import Tensor

from litmodel.kernels.matmul.native import fits, may_round, multiply, multiply_backward
from litmodel.kernels.quantized_matmul import shrink, shrink_gradient, takes, takes_gradient
from litmodel.quantize import Packed, input_gradient, quantized_linear


@quantized_linear.kernel("native", when=takes, shrink=shrink, training=False)
def with_c(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    codes, scales, layout = weight.operands()
    if not fits(x, layout.in_features, bias, len(codes)):
        return None
    return multiply(x, codes, scales, layout, bias, may_round(codes, layout))


@input_gradient.kernel("native", when=takes_gradient, shrink=shrink_gradient, training=False)
def gradient_with_c(dy: Tensor, weight: Packed) -> Tensor | None:
    codes, scales, layout = weight.operands()
    return multiply_backward(dy, codes, scales, layout, may_round(codes, layout)) if fits(dy, len(codes)) else None
