"""A linear layer straight from the codes of any format in quantize.py, and the gradient of its input."""

from typing import Any

from torch import Tensor

from litmodel import quantize
from litmodel.ops import is_stock
from litmodel.ops.first_use import first_rows

_FEW_OUTPUTS = 67  # the reference makes all of W in fp32, which for a whole layer would take much memory


def is_packed(weight: Any) -> bool:
    """Whether `weight.operands()` means to the kernels what it means to `weight.dequantize`."""
    layout = getattr(weight, "layout", None)
    return layout is not None and is_stock(weight, getattr(quantize, quantize.FORMATS[layout.format].kind).dequantize)


def takes(x: Tensor, weight: quantize.Packed, bias: Tensor | None) -> bool:
    return x.shape[1:] == (weight.in_features,) and is_packed(weight)


def takes_gradient(dy: Tensor, weight: quantize.Packed) -> bool:
    return dy.shape[1:] == (weight.out_features,) and is_packed(weight)


def shrink(x: Tensor, weight: quantize.Packed, bias: Tensor | None) -> tuple:
    return first_rows(x), weight.select_rows(slice(_FEW_OUTPUTS)), None if bias is None else bias[:_FEW_OUTPUTS]


def shrink_gradient(dy: Tensor, weight: quantize.Packed) -> tuple:
    return first_rows(dy)[:, :_FEW_OUTPUTS], weight.select_rows(slice(_FEW_OUTPUTS))
